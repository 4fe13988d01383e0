"""Adds each row's own adapter to a projection's output.

The step's adapters are joined along their rank, and a mask keeps for each row only its adapter's
columns of `x @ lora_a`. So a layer takes the same three kernels for any number of adapters.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from metal_plugin.features.lora.weights import Adapter, LoRAWeights

NO_ADAPTER = -1
Ranks = tuple[int, ...]  # The rank of each joined adapter in one layer, or 0 if it skips the layer.


class LoRAInput:
    """The forward context's record for the interceptors in `layers`."""

    def within(self, rows: range) -> "LoRAInput | None":
        """Return the record for a module that gets only `rows`, or None if none is adapted."""
        raise NotImplementedError

    def set_routing(self, expert_ids: mx.array) -> None:
        """Note each row's experts in the MoE block that is about to run."""
        raise NotImplementedError

    def linear(self, path: str, x: mx.array, y: mx.array) -> mx.array:
        """Return the adapted output of the projection at `path`, which has turned `x` into `y`."""
        raise NotImplementedError

    def experts(
        self, path: str, x: mx.array, y: mx.array, expert_ids: mx.array, is_sorted: bool
    ) -> mx.array:
        """Do the same for a layer of experts, whose rows mlx-lm may have sorted by expert."""
        raise NotImplementedError


class _JoinedLayer(NamedTuple):
    weights: LoRAWeights
    ranks: Ranks


class JoinedAdapters:
    """Several adapters, with each layer's factors concatenated along the rank."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.adapters = adapters
        self.layers: dict[str, _JoinedLayer] = {}
        for path in {path for adapter in adapters for path in adapter.layers}:
            parts = [adapter.layers.get(path) for adapter in adapters]
            a = mx.concatenate([part.lora_a for part in parts if part], axis=-1)
            b = mx.concatenate([part.lora_b for part in parts if part], axis=-2)
            ranks = tuple(part.lora_a.shape[-1] if part else 0 for part in parts)
            self.layers[path] = _JoinedLayer(LoRAWeights(a, b), ranks)


class LoRAMapping(LoRAInput):
    """Maps each row of a step to one of the joined adapters, or to `NO_ADAPTER`.

    It also does the arithmetic, which in vLLM is the Punica wrapper's job.
    """

    def __init__(
        self,
        joined: JoinedAdapters,
        adapter_indices: np.ndarray,
        sort_by_expert: Callable[[mx.array, mx.array], tuple[mx.array, ...]],
    ) -> None:
        self._joined, self._indices_np, self._sort_by_expert = (
            joined,
            adapter_indices,
            sort_by_expert,
        )
        self._is_uniform = adapter_indices.min() == adapter_indices.max()
        self._parts: dict[range, LoRAMapping | None] = {}
        self._masks: dict[Ranks, mx.array] = {}
        self._expert_ids: mx.array | None = None
        self._sorted_masks: dict[Ranks, mx.array] = {}

    def within(self, rows: range) -> "LoRAMapping | None":
        if rows not in self._parts:
            indices = self._indices_np[rows.start : rows.stop]
            part = LoRAMapping(self._joined, indices, self._sort_by_expert)
            self._parts[rows] = part if indices.max() > NO_ADAPTER else None
        return self._parts[rows]

    def set_routing(self, expert_ids: mx.array) -> None:
        self._expert_ids, self._sorted_masks = expert_ids, {}

    def linear(self, path: str, x: mx.array, y: mx.array) -> mx.array:
        if path not in self._joined.layers:
            return y
        (a, b), ranks = self._joined.layers[path]
        inner = self._masked(x.astype(a.dtype) @ a, ranks, is_sorted=False)
        return mx.addmm(y, inner, b).astype(y.dtype)

    def experts(
        self, path: str, x: mx.array, y: mx.array, expert_ids: mx.array, is_sorted: bool
    ) -> mx.array:
        if path not in self._joined.layers:
            return y
        (a, b), ranks = self._joined.layers[path]
        inner = mx.gather_mm(x.astype(a.dtype), a, rhs_indices=expert_ids, sorted_indices=is_sorted)
        inner = self._masked(inner, ranks, is_sorted)
        added = mx.gather_mm(inner, b, rhs_indices=expert_ids, sorted_indices=is_sorted)
        return y + added.astype(y.dtype)

    @cached_property
    def _indices(self) -> mx.array:
        """If all rows have one adapter, a single index broadcasts to an input of any shape."""
        return mx.array(self._indices_np[: 1 if self._is_uniform else None])[:, None, None]

    def _masked(self, inner: mx.array, ranks: Ranks, is_sorted: bool) -> mx.array:
        """Zero each row's columns of `x @ lora_a` that belong to other adapters."""
        if self._is_uniform and ranks[self._indices_np[0]] == sum(ranks):
            return inner
        if ranks not in self._masks:
            owners = mx.array(np.arange(len(ranks)).repeat(ranks))
            self._masks[ranks] = mx.equal(self._indices, owners)
        mask = self._masks[ranks]
        if is_sorted and not self._is_uniform:
            if ranks not in self._sorted_masks:
                assert self._expert_ids is not None
                self._sorted_masks[ranks] = self._sort_by_expert(mask, self._expert_ids)[0]
            mask = self._sorted_masks[ranks]
        # Multiplying by the mask would let one adapter's overflow reach the other rows, as NaN.
        return mx.where(mask, inner.reshape(len(mask), -1, sum(ranks)), 0).reshape(inner.shape)
