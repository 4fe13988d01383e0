"""Runs an unmodified mlx-lm model on a packed step."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from enum import StrEnum
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.pool import KVPool
from metal_plugin.input_batch import InputBatch, InputsEmbeds
from metal_plugin.layers.attention import PagedCache, install_hook
from metal_plugin.layers.gathered import GatheredCache
from metal_plugin.layers.recurrent import StateCache, call_by_sequence, install_delta_hook
from metal_plugin.models.plugins import plugin_hooks
from metal_plugin.models.tracing import Trace


class Tier(StrEnum):
    PAGED = "paged"  # one call for the whole step, and attention reads the pages
    PER_SEQUENCE = "per sequence"  # one call for each sequence, on a copy of its pages


def intercept(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Make `module(...)` run `wrapper(original, ...)`. Its weights and their names stay."""
    subclass = _intercepting(module.__class__)
    vars(module)[subclass.wrapper_name] = wrapper
    object.__setattr__(module, "__class__", subclass)


@functools.cache
def _intercepting(base: Any) -> Any:
    name = f"_wrapper_{len(base.__mro__)}"  # A module can be intercepted more than once.

    def __call__(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return vars(self)[name](base.__call__.__get__(self), *args, **kwargs)

    return type(base.__name__, (base,), {"__call__": __call__, "wrapper_name": name})


class _Taps:
    """Reaches into a call of the model: its first layer's input, and its backbone's output."""

    embeds: InputsEmbeds | None = None  # to put in place of some rows' token embeddings
    hidden: mx.array | None = None  # the backbone's output. If set, the backbone is skipped.

    def first_layer(self, layer: Callable[..., Any], x: mx.array, *args: Any, **kwargs: Any) -> Any:
        if self.embeds is not None:
            rows = x.reshape(-1, x.shape[-1])
            rows[mx.array(self.embeds.rows)] = self.embeds.values.astype(x.dtype)
            x = rows.reshape(x.shape)
        return layer(x, *args, **kwargs)

    def backbone(self, backbone: Callable[..., mx.array], *args: Any, **kwargs: Any) -> mx.array:
        if self.hidden is None:
            self.hidden = backbone(*args, **kwargs)
        return self.hidden


class ServedModel:
    def __init__(self, module: nn.Module, trace: Trace) -> None:
        self.module, self.trace = module, trace
        self.layers = trace.layers
        self.tier = Tier.PAGED
        self._taps: list[_Taps] = []  # those of the call in progress, if it is ours
        install_hook()
        install_delta_hook()
        for inner in module.modules():
            if replacement := plugin_hooks().metal_adapt_module(module=inner):
                intercept(inner, _when_paged(replacement))
        for recurrent in trace.recurrent:
            intercept(recurrent, call_by_sequence)
        intercept(trace.backbone, _tapped(self._taps, _Taps.backbone))

    @property
    def is_stepping(self) -> bool:
        """Whether the call of the module that is in progress is ours, on stand-ins."""
        return bool(self._taps)

    def accept_embeds(self) -> None:
        """From now on, honour a batch's `embeds`."""
        intercept(self.module.layers[0], _tapped(self._taps, _Taps.first_layer))

    def forward(self, batch: InputBatch, pool: KVPool) -> mx.array:
        """Logits for the batch's `logit_rows`."""
        return self.head(self.backbone(batch, pool), batch.logits_indices)

    def backbone(self, batch: InputBatch, pool: KVPool) -> mx.array:
        """The last hidden state of every row, as [rows, 1, hidden]."""
        if self.tier is Tier.PAGED:
            with batch.adapting(0, len(batch.positions_np)):
                return self.run(batch.input_ids, self.stand_ins(batch, pool), batch.inputs_embeds)
        return self._run_per_sequence(batch, pool)

    def head(self, hidden: mx.array, rows: np.ndarray) -> mx.array:
        """Logits for some rows, in ascending order, as [rows, vocabulary]."""
        if not len(rows):
            return mx.zeros((0, 0))
        taps = _Taps()
        taps.hidden = hidden if len(rows) == hidden.shape[0] else hidden[mx.array(rows)]
        return self._call(mx.zeros((len(rows), 1), mx.int32), None, taps).reshape(len(rows), -1)

    def stand_ins(self, batch: InputBatch, pool: KVPool) -> list[Any]:
        return [
            PagedCache(layer, store, attn_metadata)
            if isinstance(layer, AttentionLayer)
            else StateCache(layer, store, attn_metadata)
            for layer, store, attn_metadata in self._placed(batch, pool)
        ]

    def run(self, tokens: mx.array, stand_ins: list[Any], embeds: InputsEmbeds | None) -> mx.array:
        """The backbone's output. Nothing depends on this call's logits, so they are never made."""
        taps = _Taps()
        taps.embeds = embeds
        self._call(tokens, self.trace.caches(stand_ins), taps)
        return taps.hidden

    def _placed(self, batch: InputBatch, pool: KVPool) -> list[tuple[Any, Any, Any]]:
        """The pool may go on with a drafter's layers."""
        return list(zip(self.layers, pool.stores, pool.build_attn_metadata(batch), strict=False))

    def _run_per_sequence(self, batch: InputBatch, pool: KVPool) -> mx.array:
        layers = self._placed(batch, pool)
        hidden = {}
        for span in sorted(
            range(len(batch.spans)), key=lambda span: batch.spans[span].schedule_order
        ):
            start, stop = batch.query_start_loc[span : span + 2].tolist()
            with batch.adapting(start, stop), ExitStack() as stack:
                caches = [
                    GatheredCache(layer, store, attn_metadata, span)
                    if isinstance(layer, AttentionLayer)
                    else stack.enter_context(
                        StateCache(layer, store, attn_metadata).opened(range(span, span + 1))
                    )
                    for layer, store, attn_metadata in layers
                ]
                embeds = batch.inputs_embeds and batch.inputs_embeds.within(start, stop)
                hidden[span] = self.run(batch.input_ids[start:stop].T, caches, embeds).swapaxes(
                    0, 1
                )
        return mx.concatenate([hidden[span] for span in sorted(hidden)])

    def _call(self, tokens: mx.array, caches: list[Any] | None, taps: _Taps) -> mx.array:
        self._taps.append(taps)
        try:
            return self.module(tokens, cache=caches)
        finally:
            self._taps.clear()


def _tapped(taps: list[_Taps], tap: Callable[..., Any]) -> Callable[..., Any]:
    """Holds the list and not its owner, so that no cycle keeps the weights alive."""

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return tap(taps[0], original, *args, **kwargs) if taps else original(*args, **kwargs)

    return call


def _when_paged(replacement: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """With any other cache the module runs as it was, so that the probe has its reference."""

    def call(original: Any, *args: Any, **kwargs: Any) -> mx.array:
        if any(isinstance(value, PagedCache) for value in (*args, *kwargs.values())):
            return replacement(original.__self__, *args, **kwargs)
        return original(*args, **kwargs)

    return call
