"""Adds each row's own adapter to a projection's output.

The step's adapters are joined along their rank, and each row keeps only its own adapter's
columns of the inner product. So a layer takes the same three kernels for any number of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.switch_layers import _gather_sort

BASE = -1  # the slot of a row that has no adapter


class Factors(NamedTuple):
    """Experts have one more axis, in front."""

    a: mx.array  # [inputs, rank]
    b: mx.array  # [rank, outputs], scaled


@dataclass(eq=False)
class Adapter:
    factors: dict[str, Factors]  # by the layer's path in the model


class Joined:
    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.adapters = adapters
        self.layers: dict[str, tuple[Factors, tuple[int, ...]]] = {}  # with each one's rank
        for path in {path for adapter in adapters for path in adapter.factors}:
            own = [adapter.factors.get(path) for adapter in adapters]
            a, b = zip(*filter(None, own), strict=True)
            factors = Factors(mx.concatenate(a, -1), mx.concatenate(b, -2))
            self.layers[path] = factors, tuple(x.a.shape[-1] if x else 0 for x in own)


class Rows:
    """The adapters of the rows that a module is being called on."""

    def __init__(self, joined: Joined, slots: np.ndarray) -> None:
        self._joined, self._slots_np = joined, slots
        self._is_uniform = slots.min() == slots.max()
        self._parts: dict[tuple[int, int], Rows | None] = {}
        self._masks: dict[tuple[int, ...], mx.array] = {}
        self._routing: mx.array | None = None
        self._sorted: dict[tuple[int, ...], mx.array] = {}

    def within(self, start: int, stop: int) -> "Rows | None":
        if stop - start == len(self._slots_np):
            return self
        if (start, stop) not in self._parts:
            slots = self._slots_np[start:stop]
            self._parts[start, stop] = Rows(self._joined, slots) if slots.max() > BASE else None
        return self._parts[start, stop]

    def route(self, experts: mx.array) -> None:
        """Hears of each row's experts, by which mlx-lm may then sort the rows."""
        self._routing, self._sorted = experts, {}

    def linear(self, path: str, x: mx.array, y: mx.array) -> mx.array:
        if path not in self._joined.layers:
            return y
        (a, b), ranks = self._joined.layers[path]
        inner = self._own(x.astype(a.dtype) @ a, ranks, is_sorted=False)
        return mx.addmm(y, inner, b).astype(y.dtype)

    def experts(self, path: str, x: mx.array, y: mx.array, **options: Any) -> mx.array:
        if path not in self._joined.layers:
            return y
        (a, b), ranks = self._joined.layers[path]
        inner = mx.gather_mm(x.astype(a.dtype), a, **options)
        inner = self._own(inner, ranks, options["sorted_indices"])
        return y + mx.gather_mm(inner, b, **options).astype(y.dtype)

    @cached_property
    def _slots(self) -> mx.array:
        """One stands for all if they are alike, and then the layer's input may have any shape."""
        return mx.array(self._slots_np[: 1 if self._is_uniform else None])[:, None, None]

    def _own(self, inner: mx.array, ranks: tuple[int, ...], is_sorted: bool) -> mx.array:
        if self._is_uniform and ranks[self._slots_np[0]] == sum(ranks):
            return inner
        if ranks not in self._masks:
            self._masks[ranks] = self._slots == mx.array(np.arange(len(ranks)).repeat(ranks))
        mask = self._masks[ranks]
        if is_sorted and not self._is_uniform:
            if ranks not in self._sorted:
                self._sorted[ranks] = _gather_sort(mask, self._routing)[0]
            mask = self._sorted[ranks]
        # Not a product, through which one adapter's overflow would reach the others' rows.
        return mx.where(mask, inner.reshape(len(mask), -1, sum(ranks)), 0).reshape(inner.shape)
