"""What the sources of drafts have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.cache.layers import Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import cumulative
from metal_plugin.sampling.draw import draw
from metal_plugin.step import RequestState, Step


@dataclass(slots=True, eq=False)
class DraftState:
    """What speculation keeps for one running request.

    When the request drafts, its last token is at `num_computed_tokens`, and is the next input.
    """

    request: RequestState
    # What `Drafter.observe` returned for the request's latest step, and the row of that array
    # which belongs to its last accepted token.
    hidden_states: tuple[mx.array, int] | None = None


NumDrafts = dict[DraftState, int]  # The counts are in descending order.
Drafts = dict[DraftState, mx.array]


class Drafter(ABC):
    modules: Sequence[nn.Module] = ()
    layers: Sequence[Layer] = ()  # The drafter's caches, which follow the target's in the pool.
    cost = 0.0  # The time of one draft, as a share of one pass of the target.
    # Unless this is 0, one pass makes all of a request's drafts, and at most this many. `cost` is
    # then the time of that pass.
    block_drafts = 0
    # Whether it reads what follows the target's last write to the cache, which a prompt's early
    # chunks otherwise skip.
    reads_last_layers = False
    step_token = 0  # The bytes of activations that it adds for each token of a step.
    # Whether to sample with the noise that the target will use, or to take the likeliest token.
    shares_noise = False

    def may_propose(self, state: DraftState) -> bool:
        """Return False if `propose` would find nothing. The last token may still be unknown."""
        return True

    @abstractmethod
    def propose(self, num_drafts: NumDrafts, pool: KVPool) -> Drafts:
        """Return at most that many drafts for each request."""

    def observe(
        self, step: Step, context: ForwardContext, sampled_token_ids: mx.array, pool: KVPool
    ) -> mx.array | None:
        """Follow a step of the target, whose `context` holds its hidden states.

        A drafter may return a hidden state to draft from for each of the sampled tokens.
        """
        return None

    def sample(self, logits: mx.array, states: Sequence[DraftState], index: int) -> mx.array:
        """Return each request's draft number `index`, counted from 0, given its row of logits."""
        if not self.shares_noise:
            return mx.argmax(logits, axis=-1).astype(mx.int32)
        requests = [state.request for state in states]
        positions = [request.num_computed_tokens + 1 + index for request in requests]
        return draw(logits, [request.sampling.draw_params for request in requests], positions)


def rounds(num_drafts: NumDrafts) -> list[list[DraftState]]:
    """Return the requests that draft in each round. Each list is a prefix of the one before."""
    return [
        [state for state, count in num_drafts.items() if count > index]
        for index in range(max(num_drafts.values()))
    ]


def aux_hidden_states(context: ForwardContext, layer_ids: Sequence[int]) -> mx.array:
    """Return the outputs of these layers of the target side by side, [num_tokens, 1, width]."""
    return mx.concatenate([context.aux_hidden_states[index] for index in layer_ids], axis=-1)


def last_token_ids(num_drafts: NumDrafts) -> mx.array:
    return mx.array([state.request.token_ids[-1] for state in num_drafts])


def by_request(num_drafts: NumDrafts, by_round: Sequence[mx.array]) -> Drafts:
    """Regroup the tokens that each round gave into the drafts of each request."""
    starts = cumulative(np.array([len(token_ids) for token_ids in by_round]))
    order = [starts[:count] + row for row, count in enumerate(num_drafts.values())]
    token_ids = mx.concatenate(list(by_round))[mx.array(np.concatenate(order))]
    ends = cumulative(np.array(list(num_drafts.values())))[1:].tolist()
    return {
        s: token_ids[end - n : end] for (s, n), end in zip(num_drafts.items(), ends, strict=True)
    }
