"""Recurrent layers: their module runs on whole sequences, with a real mlx-lm cache."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import ArraysCache

from metal_plugin.cache.layers import StateLayer
from metal_plugin.kernels.addresses import Addresses
from metal_plugin.kernels.interface import States


class StateCache:
    def __init__(self, layer: StateLayer, states: States, at: Addresses) -> None:
        self._layer, self._states, self.at = layer, states, at

    def make_mask(self, length: int) -> None:
        """Nothing is padded."""

    @contextmanager
    def opened(self, spans: range) -> Iterator[ArraysCache]:
        """mlx-lm's cache for these spans as one batch. What the model leaves in it is stored."""
        layer = self._layer
        before, after = self.at.plan(_state_blocks, spans)
        cache = ArraysCache(layer.num_entries)
        if (before >= 0).any():
            for entry, array in zip(layer.entries, self._states.read(before), strict=True):
                cache[entry] = array
        yield cache
        arrays = [cache[entry] for entry in layer.entries]
        for array, shape, dtype in zip(
            arrays, layer.layout.shapes, layer.layout.dtypes, strict=True
        ):
            if (array.shape, array.dtype) != ((len(spans), *shape), dtype):
                raise TypeError(f"a recurrent state of {shape} {dtype} became {array.shape}")
        self._states.write(after, arrays)


def _state_blocks(at: Addresses, spans: range) -> tuple[np.ndarray, np.ndarray]:
    """vLLM keeps a state in the block of its latest token, and leaves earlier ones cached."""
    before, after = [], []
    for index in spans:
        (position, length, *_), table = at.batch.spans[index], at.tables[index]
        before.append(table[(position - 1) // at.block_size] if position else -1)
        after.append(table[(position + length - 1) // at.block_size])
    return np.array(before), np.array(after)


def call_by_sequence(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a recurrent module on packed [rows, 1, ...] arguments.

    Spans of equal length go in one call, so all of a step's decodes do.
    """
    caches = [x for _, x in tree_flatten((args, kwargs)) if isinstance(x, StateCache)]
    if not caches:
        return call(*args, **kwargs)
    (cache,) = caches
    batch = cache.at.batch
    num_rows = len(batch.positions_np)

    def run(spans: range) -> Any:
        start, stop = batch.cu_rows[[spans.start, spans.stop]].tolist()

        def unpack(x: Any) -> Any:
            if isinstance(x, mx.array) and x.shape[:2] == (num_rows, 1):
                rows = x if stop - start == num_rows else x[start:stop]
                return rows.reshape(len(spans), -1, *x.shape[2:])
            return real if x is cache else x

        with cache.opened(spans) as real:
            output = call(*tree_map(unpack, args), **tree_map(unpack, kwargs))
        return tree_map(lambda x: x.reshape(stop - start, 1, *x.shape[2:]), output)

    outputs = [run(spans) for spans in cache.at.plan(_equal_lengths)]
    return outputs[0] if len(outputs) == 1 else tree_map(lambda *xs: mx.concatenate(xs), *outputs)


def _equal_lengths(at: Addresses) -> list[range]:
    counts = [len(list(run)) for _, run in itertools.groupby(s.length for s in at.batch.spans)]
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))
