"""Recurrent layers: their module runs on whole sequences, with a real mlx-lm cache.

In a decode, the gated delta rule's state stays in its pages. The cache holds a handle in its
place, which the model passes on to the rule, where our hook finds it.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models import gated_delta
from mlx_lm.models.cache import ArraysCache

from metal_plugin.cache.layers import StateLayer
from metal_plugin.input_batch import InputBatch
from metal_plugin.kernels.interface import States
from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS
from metal_plugin.kernels.metadata import AttentionMetadata, StateIndices
from metal_plugin.layers.replay import recorded, replay


class _PagedState:
    def __init__(self, states: States, state_indices: StateIndices) -> None:
        self.update = partial(states.delta_rule, state_indices)


class StateCache:
    def __init__(self, layer: StateLayer, states: States, attn_metadata: AttentionMetadata) -> None:
        self._layer, self._states, self.attn_metadata = layer, states, attn_metadata

    def make_mask(self, length: int) -> None:
        """Nothing is padded."""

    @contextmanager
    def opened(self, spans: range, in_place: bool = False, kept: int = 0) -> Iterator[ArraysCache]:
        """mlx-lm's cache for these spans as one batch. What the model leaves in it is stored."""
        layout, state_indices = (
            self._layer.layout,
            self.attn_metadata.cached(_state_indices, spans, kept),
        )
        cache = (self._layer.kind or ArraysCache)(self._layer.num_entries)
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


def _state_indices(attn_metadata: AttentionMetadata, spans: range, kept: int) -> StateIndices:
    """vLLM keeps a state in the block of its latest token, and leaves earlier ones cached."""
    before, after, tentative = [], [], attn_metadata.batch.tentative
    for index in spans:
        (position, length, _, _), table = (
            attn_metadata.batch.spans[index],
            attn_metadata.block_tables[index],
        )
        before.append(table.item((position - 1) // attn_metadata.block_size) if position else -1)
        dropped = tentative and not kept and index in tentative.spans
        after.append(
            -1
            if dropped
            else table.item((position + (kept or length) - 1) // attn_metadata.block_size)
        )
    return StateIndices(before, after)


def call_by_sequence(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a recurrent module on packed [rows, 1, ...] arguments.

    Spans of equal length go in one call, so all of a step's decodes do.
    """
    caches = [x for x in (*args, *kwargs.values()) if isinstance(x, StateCache)]
    if not caches:
        return call(*args, **kwargs)
    (cache,) = caches
    batch = cache.attn_metadata.batch
    num_rows = len(batch.positions_np)

    def run(spans: range, kept: int = 0) -> Any:
        """On these spans, or with `kept` on that many tokens of a single one."""
        length = kept or batch.spans[spans.start].query_len
        start, count = batch.query_start_loc.item(spans.start), len(spans) * length

        def unpack(x: Any) -> Any:
            if len(spans) < num_rows and isinstance(x, mx.array) and x.shape[:2] == (num_rows, 1):
                return x[start : start + count].reshape(len(spans), length, *x.shape[2:])
            return real if x is cache else x

        with (
            batch.adapting(start, start + count),
            cache.opened(spans, in_place=length <= MAX_DECODE_TOKENS, kept=kept) as real,
        ):
            output = call(*map(unpack, args), **{name: unpack(x) for name, x in kwargs.items()})
        return (
            output if length == 1 else tree_map(lambda x: x.reshape(count, 1, *x.shape[2:]), output)
        )

    outputs = [
        _tentatively(run, spans, batch)
        if batch.tentative and not batch.tentative.spans.isdisjoint(spans)
        else run(spans)
        for spans in cache.attn_metadata.cached(_equal_lengths)
    ]
    return outputs[0] if len(outputs) == 1 else tree_map(lambda *xs: mx.concatenate(xs), *outputs)


def _tentatively(run: Callable[..., Any], spans: range, batch: InputBatch) -> Any:
    output, tape = recorded(partial(run, spans))
    shape = (len(spans), batch.spans[spans.start].query_len)

    def keep(span: int, kept: int) -> None:
        if span in spans:
            part = (slice(span - spans.start, span - spans.start + 1), slice(kept))
            replay(partial(run, range(span, span + 1), kept), tape, shape, part)

    assert batch.tentative is not None
    batch.tentative.keepers.append(keep)
    return output


def _equal_lengths(attn_metadata: AttentionMetadata) -> list[range]:
    counts = [
        len(list(run))
        for _, run in itertools.groupby(s.query_len for s in attn_metadata.batch.spans)
    ]
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


def _paged(rule: Callable[..., Any]) -> Callable[..., Any]:
    def call(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any = None, mask: Any = None) -> Any:
        if isinstance(state, _PagedState) and mask is None:
            return state.update((q, k, v, g, beta)), state
        return rule(q, k, v, g, beta, state, mask)

    return call


DELTA_RULES = {
    name: _paged(getattr(gated_delta, name)) for name in ("gated_delta_ops", "gated_delta_kernel")
}


def install_delta_hook() -> None:
    vars(gated_delta).update(DELTA_RULES)
