"""Recurrent layers, whose module runs on whole sequences with a real mlx-lm cache.

In a decode, the gated delta rule's state stays in its pages. The cache holds a handle in its
place, which the model passes on to the rule, where our patch finds it. A module that has a fused
kernel gets a handle in place of its whole cache.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models import gated_delta
from mlx_lm.models.cache import ArraysCache

from metal_plugin.cache.layers import StateLayer
from metal_plugin.forward_context import ForwardContext, get_forward_context, set_forward_context
from metal_plugin.interception import ModuleCall, replace_function
from metal_plugin.kernels.delta_layer import MAX_IN_PLACE_LEN
from metal_plugin.kernels.interface import DeltaWeights, States
from metal_plugin.kernels.metadata import AttentionMetadata, DeltaSpan, DeltaSpans, StateIndices
from metal_plugin.layers.folding import Folding

_NO_BLOCK = -1
_NULL_BLOCK = 0  # vLLM puts this in a block table wherever a request has no block.


class Part(NamedTuple):
    """The tokens that one call of a recurrent module takes from each of some spans."""

    spans: range
    start: int = 0
    stop: int | None = None  # With None, the call takes them up to the span's end.
    deferred: frozenset[int] = frozenset()  # The states of these spans are not stored.


class PagedLayer(NamedTuple):
    """The handle that stands for a layer's whole cache, while a fused kernel updates its pages."""

    states: States
    state_indices: StateIndices
    spans: DeltaSpans
    folding: Folding | None = None

    def run(self, projected: mx.array, weights: DeltaWeights) -> mx.array:
        """Run all of the layer between its projections, on packed rows."""
        if self.folding:
            return self.folding.run(self.states, self.state_indices, self.spans, projected, weights)
        return self.states.delta_layer(
            self.state_indices, self.spans, projected, projected, weights
        )


class _PagedState:
    """The handle that stands for a gated delta rule's state while that stays in its pages."""

    def __init__(self, states: States, state_indices: StateIndices) -> None:
        self.update = partial(states.delta_rule, state_indices)


class StateCache:
    """The stand-in for one recurrent layer's cache, during one step."""

    def __init__(self, layer: StateLayer, states: States, attn_metadata: AttentionMetadata) -> None:
        self._layer, self._states, self.attn_metadata = layer, states, attn_metadata

    def make_mask(self, length: int) -> None:
        """Return no mask, since a packed step has no padding."""

    def fused(self, part: Part, rows: range, context: ForwardContext) -> PagedLayer | None:
        """Return the handle for the call on a part, which has these rows, if it is to run fused."""
        if not self._layer.max_fused_len:
            return None
        folding = context.get_input(Folding)
        if folding is None or (spans := folding.launches.get(part.spans)) is None:
            query_len = len(rows) // len(part.spans)
            is_chosen = len(rows) in self._states.tuning.fused_delta_rows
            if not is_chosen or query_len > self._layer.max_fused_len or context.skip_compiled:
                return None
            folding, spans = None, _equal_spans(len(part.spans), query_len)
        state_indices = self.attn_metadata.cached(_state_indices, part)
        return PagedLayer(self._states, state_indices, spans, folding)

    def parts(self, folding: Folding | None) -> list[Part]:
        """Return the calls that the step needs, in the order of its rows."""
        ragged = tuple(folding.launches) if folding else ()
        return self.attn_metadata.cached(_parts, self._layer.saves_checkpoints, ragged)

    @contextmanager
    def opened(self, part: Part, in_place: bool = False) -> Iterator[ArraysCache]:
        """Yield mlx-lm's cache for a call, and then store what the model left in it.

        With `in_place`, the gated delta rule gets a handle and not a copy of its state.
        """
        layout = self._layer.layout
        state_indices = self.attn_metadata.cached(_state_indices, part)
        cache = (self._layer.cache_cls or ArraysCache)(self._layer.num_entries)
        for array, entry in enumerate(self._layer.entries if state_indices.any_read else ()):
            if in_place and layout.delta and layout.delta.array == array:
                cache[entry] = _PagedState(self._states, state_indices)
            else:
                cache[entry] = self._states.read(state_indices, array)
        yield cache
        for array, entry in enumerate(self._layer.entries):
            if isinstance(state := cache[entry], _PagedState):
                continue
            shape, dtype = layout.shapes[array], layout.dtypes[array]
            if (state.shape, state.dtype) != ((len(part.spans), *shape), dtype):
                raise TypeError(f"a recurrent state of {shape} {dtype} became {state.shape}")
            if state_indices.any_written:
                self._states.write(state_indices, array, state)


@lru_cache
def _equal_spans(num_spans: int, query_len: int) -> DeltaSpans:
    return DeltaSpans([DeltaSpan(index * query_len, query_len) for index in range(num_spans)])


def _state_indices(attn_metadata: AttentionMetadata, part: Part) -> StateIndices:
    """Return the blocks that the spans' states are read from and written to.

    vLLM expects a state in the block of the sequence's latest token. A state in an earlier block
    stays as it is, for the prefix cache.
    """

    def block_after(index: int, num_tokens: int) -> int:
        span = attn_metadata.batch.spans[index]
        if 0 < num_tokens == span.checkpoint:
            return _checkpoint_block(attn_metadata, index)
        if not (position := span.num_computed_tokens + num_tokens):
            return _NO_BLOCK
        return attn_metadata.block_tables[index].item((position - 1) // attn_metadata.block_size)

    def last_block(index: int) -> int:
        return block_after(index, part.stop or attn_metadata.batch.spans[index].query_len)

    return StateIndices(
        [block_after(index, part.start) for index in part.spans],
        [_NO_BLOCK if index in part.deferred else last_block(index) for index in part.spans],
    )


def _checkpoint_block(attn_metadata: AttentionMetadata, index: int) -> int:
    """Return the block for a span's checkpoint. vLLM puts it before that of the span's end."""
    span = attn_metadata.batch.spans[index]
    last = (span.num_computed_tokens + span.query_len - 1) // attn_metadata.block_size
    return attn_metadata.block_tables[index].item(last - 1)


def _parts(
    attn_metadata: AttentionMetadata, saves_checkpoints: bool, ragged: tuple[range, ...]
) -> list[Part]:
    """Return a part for each run of spans of equal length, and two for a span with a checkpoint.

    Each range of spans in `ragged` is one part, whatever their lengths.
    """
    parts: list[Part] = []
    open_len = 0  # A span of this length can join the latest part.
    for index, span in enumerate(attn_metadata.batch.spans):
        alone = range(index, index + 1)
        has_checkpoint = saves_checkpoints and span.checkpoint
        if shared := next((spans for spans in ragged if index in spans), None):
            parts += [Part(shared)] if index == shared.start else []
            open_len = 0
        elif has_checkpoint and _checkpoint_block(attn_metadata, index) != _NULL_BLOCK:
            parts += [Part(alone, stop=span.checkpoint), Part(alone, start=span.checkpoint)]
            open_len = 0
        elif span.query_len == open_len:
            parts[-1] = Part(range(parts[-1].spans.start, index + 1))
        else:
            parts.append(Part(alone))
            open_len = span.query_len
    return parts


def call_by_sequence(original: ModuleCall, *args: object, **kwargs: object) -> object:
    """Intercept a recurrent module, and call it on sequences in place of packed rows.

    Arguments of shape [num_tokens, 1, ...] become [num_spans, query_len, ...]. Spans of equal
    length share a call, so all of a step's decodes do. A fused layer takes its rows packed.
    """
    caches = [value for value in (*args, *kwargs.values()) if isinstance(value, StateCache)]
    if not caches or (context := get_forward_context()) is None:
        return original(*args, **kwargs)
    (stand_in,) = caches
    call = partial(_call_part, original, args, kwargs, stand_in)
    batch, deferred, outputs = stand_in.attn_metadata.batch, context.deferred_states, []
    folding = context.get_input(Folding)
    for part in stand_in.parts(folding):
        if folding or deferred is None or deferred.spans.isdisjoint(part.spans):
            outputs.append(call(part, context))
        else:
            call_spans = partial(_call_deferred, call, deferred.spans)
            query_len = batch.spans[part.spans.start].query_len
            outputs.append(deferred.record(call_spans, part.spans, query_len, context))
    context.progress.end_layer(stand_in)
    if len(outputs) == 1:
        return outputs[0]
    return tree_map(lambda *parts: mx.concatenate(list(parts)), *outputs)


def _call_deferred(
    call: Callable[[Part, ForwardContext], object],
    deferred: frozenset[int],
    spans: range,
    num_tokens: int,
    context: ForwardContext,
) -> object:
    """Given its first two arguments, this is a `RecurrentCall`."""
    part = Part(spans, stop=num_tokens) if num_tokens else Part(spans, deferred=deferred)
    return call(part, context)


def _call_part(
    original: ModuleCall,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    stand_in: StateCache,
    part: Part,
    context: ForwardContext,
) -> object:
    """Call a recurrent module on one part of a step, and return its output as packed rows."""
    batch, num_spans = stand_in.attn_metadata.batch, len(part.spans)
    first_rows, num_tokens = batch.query_start_loc, batch.num_tokens
    first = first_rows.item(part.spans.start)
    stop = first + num_spans * part.stop if part.stop else first_rows.item(part.spans.stop)
    rows = range(first + part.start, stop)
    handle = stand_in.fused(part, rows, context)
    query_len = 1 if handle else len(rows) // num_spans

    def unpack(value: object) -> object:
        if value is stand_in:
            return layer_cache
        if not isinstance(value, mx.array) or value.shape[:2] != (num_tokens, 1):
            return value
        value = value[rows.start : rows.stop] if len(rows) < num_tokens else value
        return value if query_len == 1 else value.reshape(num_spans, query_len, *value.shape[2:])

    if len(rows) < num_tokens:
        context = replace(context, rows=rows)
    opened: AbstractContextManager[object] = (
        nullcontext(handle) if handle else stand_in.opened(part, query_len <= MAX_IN_PLACE_LEN)
    )
    with set_forward_context(context), opened as layer_cache:
        output = original(*map(unpack, args), **{k: unpack(v) for k, v in kwargs.items()})
    if query_len == 1:
        return output
    return tree_map(lambda x: x.reshape(len(rows), 1, *x.shape[2:]), output)


DeltaRuleCall = Callable[..., tuple[mx.array, object]]


def _accepting_handles(rule: DeltaRuleCall) -> DeltaRuleCall:
    def call(
        q: mx.array,
        k: mx.array,
        v: mx.array,
        g: mx.array,
        beta: mx.array,
        state: mx.array | _PagedState | None = None,
        mask: mx.array | None = None,
    ) -> tuple[mx.array, object]:
        if isinstance(state, _PagedState) and mask is None:
            return state.update((q, k, v, g, beta)), state
        return rule(q, k, v, g, beta, state, mask)

    return call


# mlx-lm's two implementations of the gated delta rule, made to accept a `_PagedState`.
DELTA_RULES = {
    name: _accepting_handles(getattr(gated_delta, name))
    for name in ("gated_delta_ops", "gated_delta_kernel")
}


def patch_delta_rule() -> None:
    """Route the gated delta rule on a handle to its pages. Real states still go to mlx-lm."""
    for name, rule in DELTA_RULES.items():
        replace_function(gated_delta, name, rule)
