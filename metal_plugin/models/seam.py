"""Runs an unmodified mlx-lm model on a packed step."""

from collections.abc import Callable
from contextlib import ExitStack
from enum import StrEnum
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.batch import Batch
from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.pool import Pool
from metal_plugin.layers.attention import PagedCache, install_hook
from metal_plugin.layers.gathered import GatheredCache
from metal_plugin.layers.recurrent import StateCache, call_by_sequence
from metal_plugin.models.plugins import plugin_hooks
from metal_plugin.models.tracing import Trace


class Tier(StrEnum):
    PAGED = "paged"  # one call for the whole step, and attention reads the pages
    PER_SEQUENCE = "per sequence"  # one call for each sequence, on a copy of its pages


def intercept(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Make `module(...)` run `wrapper(original, ...)`. Its weights and their names stay."""
    base = type(module)

    def __call__(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(base.__call__.__get__(self), *args, **kwargs)

    object.__setattr__(module, "__class__", type(base.__name__, (base,), {"__call__": __call__}))


class ServedModel:
    def __init__(self, module: nn.Module, trace: Trace) -> None:
        self.module, self.trace = module, trace
        self.layers = trace.layers
        self.tier = Tier.PAGED
        self._selection: list[mx.array] = []
        install_hook()
        for inner in module.modules():
            if replacement := plugin_hooks().metal_adapt_module(module=inner):
                intercept(inner, _when_paged(replacement))
        for recurrent in trace.recurrent:
            intercept(recurrent, call_by_sequence)
        # Through a list and not through self, so that no cycle keeps the weights alive.
        intercept(trace.backbone, _selecting(self._selection))

    def forward(self, batch: Batch, pool: Pool) -> mx.array:
        """Logits for the batch's `logit_rows`, as [rows, vocabulary]."""
        if self.tier is Tier.PAGED:
            return self.forward_paged(batch, self.stand_ins(batch, pool))
        return self._forward_per_sequence(batch, pool)

    def stand_ins(self, batch: Batch, pool: Pool) -> list[Any]:
        return [
            PagedCache(layer, store, at)
            if isinstance(layer, AttentionLayer)
            else StateCache(layer, store, at)
            for layer, store, at in zip(
                self.layers, pool.stores, pool.addresses(batch), strict=True
            )
        ]

    def forward_paged(self, batch: Batch, stand_ins: list[Any]) -> mx.array:
        return self._call(batch.tokens, stand_ins, batch.logit_rows)

    def _forward_per_sequence(self, batch: Batch, pool: Pool) -> mx.array:
        layers = list(zip(self.layers, pool.stores, pool.addresses(batch), strict=True))
        rows, logits = batch.logit_rows, {}
        for span in sorted(range(len(batch.spans)), key=lambda span: batch.spans[span].turn):
            start, stop = batch.cu_rows[span : span + 2].tolist()
            with ExitStack() as stack:
                caches = [
                    GatheredCache(layer, store, at, span)
                    if isinstance(layer, AttentionLayer)
                    else stack.enter_context(
                        StateCache(layer, store, at).opened(range(span, span + 1))
                    )
                    for layer, store, at in layers
                ]
                wanted = rows[(start <= rows) & (rows < stop)] - start
                logits[span] = self._call(batch.tokens[start:stop].T, caches, wanted)
        return mx.concatenate([logits[span] for span in sorted(logits)])

    def _call(self, tokens: mx.array, stand_ins: list[Any], rows: np.ndarray) -> mx.array:
        if len(rows) < tokens.size:
            self._selection.append(mx.array(rows if len(rows) else [0]))
        try:
            logits = self.module(tokens, cache=self.trace.caches(stand_ins))
        finally:
            self._selection.clear()
        if not len(rows):  # Nothing will depend on the head, so it never runs.
            return mx.zeros((0, logits.shape[-1]), logits.dtype)
        return logits.reshape(len(rows), -1)


def _when_paged(replacement: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """With any other cache the module runs as it was, so that the probe has its reference."""

    def call(original: Any, *args: Any, **kwargs: Any) -> mx.array:
        if any(isinstance(value, PagedCache) for value in (*args, *kwargs.values())):
            return replacement(original.__self__, *args, **kwargs)
        return original(*args, **kwargs)

    return call


def _selecting(selection: list[mx.array]) -> Callable[..., mx.array]:
    """Drops the rows that need no logits from the backbone's output, ahead of the head."""

    def call(backbone: Callable[..., mx.array], *args: Any, **kwargs: Any) -> mx.array:
        hidden = backbone(*args, **kwargs)
        return hidden.flatten(0, 1)[selection[0]][:, None] if selection else hidden

    return call
