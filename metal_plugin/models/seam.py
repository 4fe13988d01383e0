"""The seam: it runs an unmodified mlx-lm model on a packed step, with stand-ins for its caches."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.forward_context import ForwardContext, get_forward_context, set_forward_context
from metal_plugin.input_batch import InputBatch
from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.kernels.interface import Pages, States
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.layers.attention import PagedCache, patch_attention
from metal_plugin.layers.gathered import GatheredCache
from metal_plugin.layers.recurrent import Part, StateCache, call_by_sequence, patch_delta_rule
from metal_plugin.layers.submission import Submitter
from metal_plugin.models.findings import Findings
from metal_plugin.models.fused_layers import FusedMoe
from metal_plugin.models.interface import Model, StepKernels
from metal_plugin.models.plugins import plugin_hooks
from metal_plugin.models.tracing import Trace


class Tier(StrEnum):
    """How a model is run on a step. The probe picks the first that reproduces the model."""

    PAGED = "paged"  # One call takes the whole step, and attention reads the pages.
    PER_SEQUENCE = "per sequence"  # Each sequence has a call, on a copy of its pages.


class DecoderModel(Model):
    """A causal model that is called as mlx-lm's are: `module(token_ids, cache=caches)`."""

    def __init__(self, module: nn.Module, trace: Trace) -> None:
        self.module, self.trace = module, trace
        self.layers = trace.layers
        self.tier = Tier.PAGED
        self.fused_moes: list[FusedMoe] = []  # The speed-ups fill this in.
        self.findings = Findings()  # The probe puts in those of any earlier load.
        patch_attention()
        patch_delta_rule()
        for inner in module.modules():
            if override := plugin_hooks().metal_adapt_module(module=inner):
                intercept(inner, partial(_override, override, weakref.ref(inner)), Order.OVERRIDE)
        for recurrent in trace.recurrent:
            intercept(recurrent, call_by_sequence, Order.SEAM)
        intercept(trace.backbone, _keep_hidden_states, Order.SEAM)

    def set_aux_hidden_state_layers(self, indices: Iterable[int]) -> None:
        """From now on, put the outputs of these layers in each context's `aux_hidden_states`."""
        for index in indices:
            intercept(self.module.layers[index], partial(_keep_aux_output, index), Order.FEATURE)

    def forward(
        self, batch: InputBatch, pool: KVPool, context: ForwardContext | None = None
    ) -> mx.array:
        context = context or ForwardContext()
        context.inputs_embeds = batch.inputs_embeds
        storage, layer_bytes = pool.storage, batch.num_tokens * self.trace.block_token_bytes
        context.progress = Submitter(storage, len(self.layers), layer_bytes)
        if self.tier is Tier.PAGED:
            if storage.tuning.fused_router_rows:
                context.set_input(StepKernels, StepKernels(storage.tuning, storage.moe))
            return self.run_backbone(batch.input_ids, self.stand_ins(batch, pool), context)
        return self._forward_per_sequence(batch, pool, context)

    def compute_logits(self, hidden_states: mx.array, logits_indices: np.ndarray) -> mx.array:
        if not (count := len(logits_indices)):
            return mx.zeros((0, 0))
        if count < hidden_states.shape[0]:
            hidden_states = hidden_states[mx.array(logits_indices)]
        # Models differ in what follows the backbone, so call the whole model, and skip that part.
        with set_forward_context(ForwardContext(hidden_states=hidden_states)):
            return self.module(mx.zeros((count, 1), mx.int32), cache=None).reshape(count, -1)

    def stand_ins(self, batch: InputBatch, pool: KVPool) -> list[PagedCache | StateCache]:
        """Return the paged tier's stand-in for each of `layers`."""
        return [
            PagedCache(layer, cast(Pages, store), attn_metadata)
            if isinstance(layer, AttentionLayer)
            else StateCache(layer, cast(States, store), attn_metadata)
            for layer, store, attn_metadata in self._layers_in_pool(batch, pool)
        ]

    def run_backbone(
        self, input_ids: mx.array, caches: Sequence[object], context: ForwardContext
    ) -> mx.array:
        """Call the model with a cache for each of `layers`, and return its backbone's output.

        The call also builds logits for every row, but nothing uses them, so they never run.
        """
        with set_forward_context(context):
            self.module(input_ids, cache=self.trace.caches(caches))
        if context.hidden_states is None:
            raise TypeError("the model did not call its backbone")
        return context.hidden_states

    def _layers_in_pool(
        self, batch: InputBatch, pool: KVPool
    ) -> Iterator[tuple[Layer, Pages | States, AttentionMetadata]]:
        # The pool may have more layers than this model, since a drafter's follow the target's.
        return zip(self.layers, pool.stores, pool.build_attn_metadata(batch), strict=False)

    def _forward_per_sequence(
        self, batch: InputBatch, pool: KVPool, context: ForwardContext
    ) -> mx.array:
        layers, spans = list(self._layers_in_pool(batch, pool)), range(len(batch.spans))
        contexts = [
            replace(context, rows=range(start, stop), aux_hidden_states={})
            for start, stop in zip(batch.query_start_loc, batch.query_start_loc[1:], strict=False)
        ]
        outputs = {}
        # A span may read blocks that one before it in the scheduler's order fills.
        for span in sorted(spans, key=lambda span: batch.spans[span].schedule_order):
            with ExitStack() as stack:
                caches = [
                    GatheredCache(layer, cast(Pages, store), attn_metadata, span)
                    if isinstance(layer, AttentionLayer)
                    else stack.enter_context(
                        StateCache(layer, cast(States, store), attn_metadata).opened(
                            Part(range(span, span + 1))
                        )
                    )
                    for layer, store, attn_metadata in layers
                ]
                start, stop = batch.query_start_loc[span : span + 2].tolist()
                input_ids = batch.input_ids[start:stop].T
                outputs[span] = self.run_backbone(input_ids, caches, contexts[span])
        for index in contexts[0].aux_hidden_states:
            context.aux_hidden_states[index] = _packed(c.aux_hidden_states[index] for c in contexts)
        context.hidden_states = _packed(outputs[span] for span in spans)
        return context.hidden_states


def _packed(sequences: Iterable[mx.array]) -> mx.array:
    """Join arrays of shape [1, query_len, ...] into one of [num_tokens, 1, ...]."""
    return mx.concatenate([sequence.swapaxes(0, 1) for sequence in sequences])


def _keep_hidden_states(backbone: ModuleCall, *args: object, **kwargs: object) -> mx.array:
    """Put the backbone's output in the context, or return the one that is there already."""
    if (context := get_forward_context()) is None:
        return backbone(*args, **kwargs)
    if context.hidden_states is None:
        context.hidden_states = backbone(*args, **kwargs)
    return context.hidden_states


def _keep_aux_output(index: int, layer: ModuleCall, *args: object, **kwargs: object) -> object:
    output = layer(*args, **kwargs)
    if (context := get_forward_context()) is not None:
        context.aux_hidden_states[index] = output[0] if isinstance(output, tuple) else output
    return output


def _override(
    override: Callable[..., mx.array],
    module: weakref.ref[nn.Module],
    original: ModuleCall,
    *args: object,
    **kwargs: object,
) -> mx.array:
    """Call a hook's replacement for a module, but only on the paged tier's stand-ins.

    With any other cache the module runs as it is, which gives the probe its reference.
    """
    if any(isinstance(value, PagedCache) for value in (*args, *kwargs.values())):
        return override(module(), *args, **kwargs)
    return original(*args, **kwargs)
