"""Recurrent layers, whose module runs on whole sequences with a real mlx-lm cache.

In a decode, the gated delta rule's state stays in its pages. The cache holds a handle in its
place, which the model passes on to the rule, where our patch finds it.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models import gated_delta
from mlx_lm.models.cache import ArraysCache

from metal_plugin.cache.layers import StateLayer
from metal_plugin.forward_context import ForwardContext, get_forward_context, set_forward_context
from metal_plugin.interception import ModuleCall, replace_function
from metal_plugin.kernels.interface import States
from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS
from metal_plugin.kernels.metadata import AttentionMetadata, StateIndices

_NO_BLOCK = -1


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

    @contextmanager
    def opened(
        self,
        spans: range,
        in_place: bool = False,
        num_tokens: int = 0,
        deferred: frozenset[int] = frozenset(),
    ) -> Iterator[ArraysCache]:
        """Yield mlx-lm's cache for `spans` as one batch, and then store what the model left in it.

        With `in_place`, the gated delta rule gets a handle and not a copy of its state. With
        `num_tokens`, the module takes only that many tokens of each span. The states of the
        `deferred` spans are not stored.
        """
        layout = self._layer.layout
        state_indices = self.attn_metadata.cached(_state_indices, spans, num_tokens, deferred)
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
            if (state.shape, state.dtype) != ((len(spans), *shape), dtype):
                raise TypeError(f"a recurrent state of {shape} {dtype} became {state.shape}")
            if state_indices.any_written:
                self._states.write(state_indices, array, state)


def _state_indices(
    attn_metadata: AttentionMetadata, spans: range, num_tokens: int, deferred: frozenset[int]
) -> StateIndices:
    """Return the blocks that the spans' states are read from and written to.

    vLLM expects a state in the block of the sequence's latest token. A state in an earlier block
    stays as it is, for the prefix cache.
    """
    src, dst, block_size = [], [], attn_metadata.block_size
    for index in spans:
        span, block_table = attn_metadata.batch.spans[index], attn_metadata.block_tables[index]
        start = span.num_computed_tokens
        stop = start + (num_tokens or span.query_len)
        src.append(block_table.item((start - 1) // block_size) if start else _NO_BLOCK)
        dst.append(_NO_BLOCK if index in deferred else block_table.item((stop - 1) // block_size))
    return StateIndices(src, dst)


def call_by_sequence(original: ModuleCall, *args: object, **kwargs: object) -> object:
    """Intercept a recurrent module, and call it on sequences in place of packed rows.

    Arguments of shape [num_tokens, 1, ...] become [num_spans, query_len, ...]. Spans of equal
    length share a call, so all of a step's decodes do.
    """
    caches = [value for value in (*args, *kwargs.values()) if isinstance(value, StateCache)]
    if not caches or (step_context := get_forward_context()) is None:
        return original(*args, **kwargs)
    (stand_in,) = caches
    batch, deferred = stand_in.attn_metadata.batch, step_context.deferred_states
    packed_shape = (batch.num_tokens, 1)

    def call(spans: range, num_tokens: int, context: ForwardContext) -> object:
        query_len = num_tokens or batch.spans[spans.start].query_len
        start, count = batch.query_start_loc.item(spans.start), len(spans) * query_len
        is_packed_already = len(spans) == batch.num_tokens

        def unpack(value: object) -> object:
            if value is stand_in:
                return cache
            if is_packed_already or not isinstance(value, mx.array):
                return value
            if value.shape[:2] != packed_shape:
                return value
            return value[start : start + count].reshape(len(spans), query_len, *value.shape[2:])

        if count < batch.num_tokens:
            context = replace(context, rows=range(start, start + count))
        with (
            set_forward_context(context),
            stand_in.opened(
                spans,
                in_place=query_len <= MAX_DECODE_TOKENS,
                num_tokens=num_tokens,
                deferred=deferred.spans if deferred and not num_tokens else frozenset(),
            ) as cache,
        ):
            output = original(*map(unpack, args), **{k: unpack(v) for k, v in kwargs.items()})
        if query_len == 1:
            return output
        return tree_map(lambda x: x.reshape(count, 1, *x.shape[2:]), output)

    outputs = [
        deferred.record(call, spans, batch.spans[spans.start].query_len, step_context)
        if deferred and not deferred.spans.isdisjoint(spans)
        else call(spans, 0, step_context)
        for spans in stand_in.attn_metadata.cached(_spans_of_equal_length)
    ]
    if len(outputs) == 1:
        return outputs[0]
    return tree_map(lambda *parts: mx.concatenate(list(parts)), *outputs)


def _spans_of_equal_length(attn_metadata: AttentionMetadata) -> list[range]:
    query_lens = (span.query_len for span in attn_metadata.batch.spans)
    counts = [len(list(run)) for _, run in itertools.groupby(query_lens)]
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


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
