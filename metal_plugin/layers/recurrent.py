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
from metal_plugin.kernels.addresses import Addresses, Moves
from metal_plugin.kernels.interface import States
from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS


class _PagedState:
    def __init__(self, states: States, moves: Moves) -> None:
        self.update = partial(states.delta_rule, moves)


class StateCache:
    def __init__(self, layer: StateLayer, states: States, at: Addresses) -> None:
        self._layer, self._states, self.at = layer, states, at

    def make_mask(self, length: int) -> None:
        """Nothing is padded."""

    @contextmanager
    def opened(self, spans: range, in_place: bool = False) -> Iterator[ArraysCache]:
        """mlx-lm's cache for these spans as one batch. What the model leaves in it is stored."""
        layout, moves = self._layer.layout, self.at.plan(_moves, spans)
        cache = ArraysCache(self._layer.num_entries)
        for array, entry in enumerate(self._layer.entries if moves.any_read else ()):
            if in_place and layout.delta and layout.delta.array == array:
                cache[entry] = _PagedState(self._states, moves)
            else:
                cache[entry] = self._states.read(moves, array)
        yield cache
        for array, entry in enumerate(self._layer.entries):
            if isinstance(state := cache[entry], _PagedState):
                continue
            shape, dtype = layout.shapes[array], layout.dtypes[array]
            if (state.shape, state.dtype) != ((len(spans), *shape), dtype):
                raise TypeError(f"a recurrent state of {shape} {dtype} became {state.shape}")
            self._states.write(moves, array, state)


def _moves(at: Addresses, spans: range) -> Moves:
    """vLLM keeps a state in the block of its latest token, and leaves earlier ones cached."""
    before, after = [], []
    for index in spans:
        (position, length, _, _), table = at.batch.spans[index], at.tables[index]
        before.append(table.item((position - 1) // at.block_size) if position else -1)
        after.append(table.item((position + length - 1) // at.block_size))
    return Moves(before, after)


def call_by_sequence(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a recurrent module on packed [rows, 1, ...] arguments.

    Spans of equal length go in one call, so all of a step's decodes do.
    """
    caches = [x for x in (*args, *kwargs.values()) if isinstance(x, StateCache)]
    if not caches:
        return call(*args, **kwargs)
    (cache,) = caches
    batch = cache.at.batch
    num_rows = len(batch.positions_np)

    def run(spans: range) -> Any:
        start, stop = batch.cu_rows.item(spans.start), batch.cu_rows.item(spans.stop)
        length = batch.spans[spans.start].length

        def unpack(x: Any) -> Any:
            if len(spans) < num_rows and isinstance(x, mx.array) and x.shape[:2] == (num_rows, 1):
                return x[start:stop].reshape(len(spans), length, *x.shape[2:])
            return real if x is cache else x

        with cache.opened(spans, in_place=length <= MAX_DECODE_TOKENS) as real:
            output = call(*map(unpack, args), **{name: unpack(x) for name, x in kwargs.items()})
        if length == 1:
            return output
        return tree_map(lambda x: x.reshape(stop - start, 1, *x.shape[2:]), output)

    outputs = [run(spans) for spans in cache.at.plan(_equal_lengths)]
    return outputs[0] if len(outputs) == 1 else tree_map(lambda *xs: mx.concatenate(xs), *outputs)


def _equal_lengths(at: Addresses) -> list[range]:
    counts = [len(list(run)) for _, run in itertools.groupby(s.length for s in at.batch.spans)]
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
