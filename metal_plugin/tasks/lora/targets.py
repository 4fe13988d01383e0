"""Wraps a model's projections, and learns by running it which of them can take an adapter."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from metal_plugin.input_batch import ADAPTERS, InputBatch, Span
from metal_plugin.models.probe import probe_pool
from metal_plugin.models.seam import ServedModel, Tier, intercept

_STEPS = ((1, 1, 1), (2, 2, 3))  # the lengths of their spans


class Target(NamedTuple):
    inputs: int
    outputs: int
    experts: tuple[int, ...]  # their number, or empty for a plain projection

    def size(self, rank: int) -> int:
        return max(self.experts, default=1) * rank * (self.inputs + self.outputs)


def accept_adapters(model: ServedModel) -> dict[str, Target]:
    """Follows `tune`, so that an adapter is added to its own part of a fused product."""
    inside = set(map(id, model.trace.backbone.modules()))
    modules = {
        p: x for p, x in model.module.named_modules() if id(x) in inside and "lm_head" not in p
    }
    experts = {}
    for path, module in modules.items():
        if isinstance(module, nn.Linear | nn.QuantizedLinear):
            intercept(module, partial(_linear, path))
        elif isinstance(module, SwitchGLU | SwitchMLP):
            intercept(module, _routed)
        elif hasattr(module, "num_experts") and isinstance(
            modules.get(path.rpartition(".")[0]), SwitchGLU | SwitchMLP
        ):
            intercept(module, partial(_experts, path))
            experts[path] = (module.num_experts,)

    decode, prefill = (_watch(model, lengths) for lengths in _STEPS)
    return {
        path: Target(sizes[0], sizes[1], experts.get(path, ()))
        for path, sizes in decode.items()
        if sizes and sizes == prefill.get(path)
    }


def _linear(path: str, original: Callable[..., mx.array], x: mx.array, *args: Any) -> mx.array:
    y, rows = original(x, *args), ADAPTERS.get()
    return y if rows is None else rows.linear(path, x, y)


def _routed(original: Callable[..., mx.array], x: mx.array, indices: mx.array) -> mx.array:
    if (rows := ADAPTERS.get()) is not None:
        rows.route(indices)
    return original(x, indices)


def _experts(
    path: str, original: Any, x: mx.array, indices: mx.array, sorted_indices: bool = False
) -> mx.array:
    y, rows = original(x, indices, sorted_indices=sorted_indices), ADAPTERS.get()
    if rows is None:
        return y
    return rows.experts(path, x, y, rhs_indices=indices, sorted_indices=sorted_indices)


class _Watcher:
    """Stands for `Rows`. A layer is of no use if the model only reads its weights, or if its
    input does not start with the step's rows."""

    def __init__(self, sizes: dict[str, Any], count: int | None) -> None:
        self._sizes, self._count, self._routed = sizes, count, False

    def within(self, start: int, stop: int) -> "_Watcher":
        return _Watcher(self._sizes, self._count and stop - start)

    def route(self, experts: mx.array) -> None:
        self._routed = self._count in (None, experts.size // experts.shape[-1])

    def linear(self, path: str, x: mx.array, y: mx.array) -> mx.array:
        return self._note(path, x, y, self._count in (None, *accumulate(x.shape[:-1], mul)))

    def experts(self, path: str, x: mx.array, y: mx.array, **options: Any) -> mx.array:
        return self._note(path, x, y, self._routed)

    def _note(self, path: str, x: mx.array, y: mx.array, by_row: bool) -> mx.array:
        usable = by_row and isinstance(y, mx.array) and self._sizes.get(path, True)
        self._sizes[path] = (x.shape[-1], y.shape[-1]) if usable else None
        return y


def _watch(model: ServedModel, lengths: tuple[int, ...]) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    spans = [Span(0, n, [np.array([1 + turn], np.int32)], turn) for turn, n in enumerate(lengths)]
    batch = InputBatch.pack(spans, mx.arange(sum(lengths)) + 11, [0] * len(spans))
    # On the other tier, each call is one sequence's.
    watcher = _Watcher(sizes, sum(lengths) if model.tier is Tier.PAGED else None)
    model.backbone(replace(batch, adapters=watcher), probe_pool(model))
    return sizes
