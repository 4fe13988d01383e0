"""Rewinds recurrent layers past rejected drafts.

Attention can simply overwrite a rejected draft's keys, but a recurrent state has absorbed it. So a
step stores no state that has drafts in it. Fused gated delta layers then fold the accepted ones
into their next launch, as folding.py describes.

Any other recurrent module is replayed: once the step's tokens are known, it runs again on the
accepted ones. That run reads no weights: the module is causal, so each projection's output for
those tokens is what it was the first time, and is taken from a tape.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from vllm.config import VllmConfig

from metal_plugin.cache.layers import Layer, StateLayer
from metal_plugin.cache.pool import KVPool
from metal_plugin.features.interface import OnSettled
from metal_plugin.features.spec_decode.folding import TapeKeeper, check_folding, max_folded_len
from metal_plugin.forward_context import ForwardContext, RecurrentCall, get_feature_input
from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.layers.folding import Folding
from metal_plugin.models.comparison import DummyRun, Reference, dummy_token_ids
from metal_plugin.models.seam import DecoderModel, Tier
from metal_plugin.step import RequestState, Step


@dataclass
class _Tape:
    """The forward context's record while a recurrent module runs on spans with drafts."""

    # By the id of each projection: its output in each call, and in a second run what it returns.
    recorded: dict[int, list[mx.array]] = field(default_factory=dict)
    replayed: dict[int, mx.array] = field(default_factory=dict)


class _RecordedCall(NamedTuple):
    call: RecurrentCall
    spans: range
    query_len: int
    context: ForwardContext
    tape: _Tape


class Rewinder:
    """Holds one step's calls of recurrent modules, until it is known which drafts were accepted."""

    def __init__(self, spans: frozenset[int]) -> None:
        self.spans = spans  # These spans end in drafts.
        self._calls: list[_RecordedCall] = []

    def record(
        self, call: RecurrentCall, spans: range, query_len: int, context: ForwardContext
    ) -> object:
        tape = _Tape()
        self._calls.append(_RecordedCall(call, spans, query_len, context, tape))
        return call(spans, 0, context.with_input(_Tape, tape))

    def store_state(self, span: int, num_tokens: int) -> None:
        """Store, in every recurrent layer, the state after a span's first `num_tokens` tokens."""
        for call, spans, query_len, context, tape in self._calls:
            if span not in spans:
                continue
            row = span - spans.start
            # A module that loops over its tokens calls a projection several times. Such a
            # projection is left off the tape, and runs again.
            replayed = {
                key: output[row : row + 1, :num_tokens]
                for key, (output, *later) in tape.recorded.items()
                if not later and output.shape[:2] == (len(spans), query_len)
            }
            call(range(span, span + 1), num_tokens, context.with_input(_Tape, _Tape({}, replayed)))

    def close(self) -> None:
        """Free the step's activations, which a cycle through the calls' contexts would keep."""
        self._calls.clear()


class RecurrentStates:
    """Keeps the running requests' recurrent states right, whatever becomes of their drafts."""

    def __init__(self, layers: Sequence[Layer], vllm_config: VllmConfig) -> None:
        self._cache_config = vllm_config.cache_config
        self._has_recurrent_layers = any(isinstance(layer, StateLayer) for layer in layers)
        self._max_folded_len = max_folded_len(layers)
        self._tapes = TapeKeeper(self._max_folded_len)

    def remove_request(self, req_id: str, finished: bool) -> None:
        """Forget a request, which may be unknown."""
        if finished:
            self._tapes.discard(req_id)
        else:
            # A streaming session goes on from its stored state. A preempted request's block may
            # have a new owner, but that has yet to write to it.
            self._tapes.flush([req_id])

    def max_drafts(self, request: RequestState, limit: int) -> int:
        """Return how many of `limit` drafts the request's state allows in its next step."""
        if self._max_folded_len:
            limit = min(limit, self._max_folded_len - 1)
        # The prefix cache takes a recurrent state at the end of a block, so drafts stop there.
        if self._has_recurrent_layers and self._cache_config.enable_prefix_caching:
            return min(limit, -(request.num_computed_tokens + 1) % self._cache_config.block_size)
        return limit

    def prepare_inputs(self, step: Step, context: ForwardContext) -> None:
        if not self._has_recurrent_layers:
            return
        num_drafts = {step.requests.index(r): len(ids) for r, ids in step.draft_token_ids.items()}
        if num_drafts:
            context.deferred_states = Rewinder(frozenset(num_drafts))
        if self._max_folded_len:
            req_ids = [request.req_id for request in step.requests]
            if folding := self._tapes.begin_step(step.batch, req_ids, num_drafts):
                context.set_input(Folding, folding)

    def observe(self, step: Step, context: ForwardContext, pool: KVPool) -> OnSettled:
        """Follow a step that was just submitted. Returns what to call once its tokens are read."""
        rewinder, folding = context.deferred_states, context.get_input(Folding)
        if folding and not step.draft_token_ids:
            folding.close()

        def settle(num_accepted: dict[RequestState, int]) -> None:
            if not isinstance(rewinder, Rewinder):
                return
            by_span = {span: num_accepted[step.requests[span]] for span in sorted(rewinder.spans)}
            for span, count in by_span.items():
                rewinder.store_state(span, 1 + count)
            rewinder.close()
            if folding:
                req_ids = [request.req_id for request in step.requests]
                self._tapes.end_step(folding, step.batch, req_ids, by_span, pool)

        return settle


def enable_rewinding(model: DecoderModel) -> None:
    """Make a model's recurrent layers rewindable, and raise if a trial shows that they are not."""
    if not model.trace.recurrent or check_folding(model):
        return
    for recurrent in model.trace.recurrent:
        for inner in recurrent.modules():
            if isinstance(inner, nn.Linear | nn.QuantizedLinear):
                intercept(inner, partial(_taped_projection, id(inner)), Order.FEATURE)
    trial = partial(_rewinds_exactly, model)
    if model.tier is not Tier.PAGED or not model.findings.once("rewinds", trial):
        raise ValueError(
            "metal-plugin cannot rewind this model's recurrent state, which speculation needs. "
            "Start without --speculative-config."
        )


def _taped_projection(key: int, original: ModuleCall, x: mx.array) -> mx.array:
    if (tape := get_feature_input(_Tape)) is None:
        return original(x)
    if key in tape.replayed:
        return tape.replayed[key]
    output = original(x)
    tape.recorded.setdefault(key, []).append(output)
    return output


def _rewinds_exactly(model: DecoderModel) -> bool:
    reference = Reference(model.trace.backbone, partial(_trial, model, num_rejected=0))
    return reference.error(partial(_trial, model, num_rejected=2)) <= reference.tolerance


def _trial(model: DecoderModel, num_rejected: int) -> mx.array:
    """Return the logits after five tokens, with rejected drafts after the fourth."""
    run, rewinder = DummyRun(model), Rewinder(frozenset([0] if num_rejected else []))
    # The comparison intercepts each projection, which it cannot do inside a compiled module.
    context = partial(ForwardContext, skip_compiled=True)
    token_ids = dummy_token_ids(model.module)
    run.step(token_ids[:2], context())
    drafts = token_ids[5 : 5 + num_rejected]
    run.step([*token_ids[2:4], *drafts], context(deferred_states=rewinder))
    rewinder.store_state(0, 2)
    rewinder.close()
    run.num_computed_tokens[0] -= num_rejected
    return run.step(token_ids[4:5], context())
