"""What the sources of drafts have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.cache.layers import Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.input_batch import InputBatch
from metal_plugin.sampling.draw import draw
from metal_plugin.sampling.sampler import SamplingState
from metal_plugin.speculate.pacing import Acceptance


@dataclass(slots=True)
class Drafting:
    """One request's state."""

    acceptance: Acceptance = field(default_factory=Acceptance)
    corpus: bytearray = field(default_factory=bytearray)  # its tokens, to search
    seed: tuple[mx.array, int] | None = None  # what `follow` returned, and its row that was kept


class Stream(Protocol):
    """A request that decodes. Its last token is at `num_computed`, and is the next input."""

    tokens: list[int]
    num_computed: int
    block_tables: list[np.ndarray]
    sampling: SamplingState
    drafting: Drafting


class Drafter:
    module: nn.Module | None = None
    layers: Sequence[Layer] = ()  # its own caches, which follow the target's in the pool
    cost = 0.0  # of one draft, in passes of the target
    shares_noise = False  # whether it samples as the target will, or takes its likeliest token

    def may_propose(self, stream: Stream) -> bool:
        """Asked while the stream's last token may still be on the device."""
        return True

    def propose(self, counts: dict[Stream, int], pool: KVPool) -> dict[Stream, mx.array]:
        """At most that many drafts for each stream. The counts descend."""
        raise NotImplementedError

    def follow(
        self,
        batch: InputBatch,
        streams: Sequence[Stream],
        hidden: mx.array,
        sampled: mx.array,
        pool: KVPool,
    ) -> mx.array | None:
        """Sees every step. May return a row to draft from for each of its sampled tokens."""
        return None

    def choose(self, logits: mx.array, streams: Sequence[Stream], index: int) -> mx.array:
        """Each stream's draft number `index`, from 0."""
        if not self.shares_noise:
            return mx.argmax(logits, axis=-1).astype(mx.int32)
        positions = [stream.num_computed + 1 + index for stream in streams]
        return draw(logits, [stream.sampling.draw_params for stream in streams], positions)


def rounds(counts: dict[Stream, int]) -> list[list[Stream]]:
    """Who still drafts in each round. Each list is a prefix of the one before."""
    return [[s for s, count in counts.items() if count > i] for i in range(max(counts.values()))]


def by_stream(counts: dict[Stream, int], drafts: Sequence[mx.array]) -> dict[Stream, mx.array]:
    """From the drafts of each round."""
    return {
        stream: mx.concatenate([tokens[row : row + 1] for tokens in drafts[:count]])
        for row, (stream, count) in enumerate(counts.items())
    }
