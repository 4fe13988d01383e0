"""Fused and compiled layers, which make a step faster and leave its result as it is."""

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear

from metal_plugin.cache.layers import StateLayer
from metal_plugin.forward_context import get_forward_context
from metal_plugin.interception import (
    Interceptor,
    ModuleCall,
    Order,
    call_beneath,
    intercept,
    replace_function,
    undo,
)
from metal_plugin.kernels.delta_layer import max_fused_len
from metal_plugin.kernels.tuning import ALL_FUSED, UNTUNED, Tuning
from metal_plugin.layers.latent import enable_expansion
from metal_plugin.log import logger
from metal_plugin.models.comparison import DummyRun, Reference, dummy_token_ids
from metal_plugin.models.fused_layers import fuse_delta_layer, fuse_moe
from metal_plugin.models.fusing import FusedLinear, fuse_projections
from metal_plugin.models.seam import DecoderModel, Tier

# This covers a step with drafts. MLX keeps a graph for each shape, so prefills are left alone.
_MAX_COMPILED_ROWS = 64
_FEED_FORWARD = ("mlp", "feed_forward", "block_sparse_moe", "ffn")  # mlx-lm's names for that block


class _Exact(Enum):
    """Which of the speed-ups have left a model's logits as they were."""

    NONE = auto()
    JOINED_AND_COMPILED = auto()
    ALL = auto()


def speed_up_if_exact(
    model: DecoderModel, has_shaders: bool = False, has_drafts: bool = False
) -> None:
    """Apply the speed-ups, and undo those that fail or change the logits.

    With `has_shaders`, also prepare the layers that have fused kernels, for the tuner to choose.
    With `has_drafts`, prepare the gated delta layers on any backend, since they fold drafts.
    """
    if "speed-ups" not in model.findings:
        model.findings["speed-ups"] = _try_speed_ups(model, has_shaders, has_drafts)
    elif (exact := model.findings["speed-ups"]) is not _Exact.NONE:
        joined = speed_up(model)
        if exact is _Exact.ALL:
            _prepare_layers(model, joined, has_shaders, has_drafts)


def _try_speed_ups(model: DecoderModel, has_shaders: bool, has_drafts: bool) -> _Exact:
    token_ids = dummy_token_ids(model.module)[:3]

    def decodes() -> mx.array:
        # Each token starts a sequence, so a change of experts for one leaves the others alone.
        return mx.concatenate([DummyRun(model).step([token_id]) for token_id in token_ids])

    reference = Reference(model.trace.backbone, decodes, compiled=_modules_to_compile(model))
    try:
        joined = speed_up(model)
        if reference.error(decodes) > reference.tolerance:
            raise ValueError("they change its logits")
    except Exception as error:  # An unmodified model can trip on being compiled in any way.
        logger.warning("Serving this model without fused and compiled layers: %s", error)
        undo(model.module.modules(), Order.SPEEDUP)
        return _Exact.NONE

    layers = model.layers
    try:
        if tunings := _prepare_layers(model, joined, has_shaders, has_drafts):
            _check_tunings(model, tunings)
    except Exception as error:
        logger.warning("Serving this model's layers with only their own code: %s", error)
        for order in (Order.FUSION, Order.FUSED_STATE):
            undo(model.module.modules(), order)
        model.layers, model.fused_moes = layers, []
        return _Exact.JOINED_AND_COMPILED
    return _Exact.ALL


def _prepare_layers(
    model: DecoderModel, joined: Sequence[FusedLinear], has_shaders: bool, has_drafts: bool
) -> list[Tuning]:
    """Install the plugin's own forms of layers. Return the tunings under which those run."""
    tunings = [Tuning(min_expanded_len=2)] if expand_latents(model) else []
    if has_shaders and fuse_layers(model, joined):
        tunings += [ALL_FUSED, replace(ALL_FUSED, fused_expert_rows=frozenset())]
    elif has_drafts and not has_shaders and _fuse_delta_layers(model, joined):
        tunings.append(ALL_FUSED)
    return tunings


def speed_up(model: DecoderModel) -> list[FusedLinear]:
    """Join projections and compile blocks, without checking them. Return the joined projections."""
    joined = fuse_projections(model.module, model.findings)
    if model.tier is not Tier.PAGED:
        return joined
    replace_function(mx, "gather_qmm", _gather_qmm)
    for module in model.module.modules():
        if type(module) in (MultiLinear, QuantizedMultiLinear):
            intercept(module, _rows_together, Order.SPEEDUP)
    for module in _modules_to_compile(model):
        intercept(module, _compiled_for_decode(module), Order.SPEEDUP)
    return joined


def expand_latents(model: DecoderModel) -> bool:
    """Give MLA layers their cheaper prefill, without checking it. Return whether there are any."""
    modules = model.module.modules() if model.tier is Tier.PAGED else []
    return sum(map(enable_expansion, modules)) > 0


def fuse_layers(model: DecoderModel, joined: Sequence[FusedLinear]) -> bool:
    """Prepare the layers that have fused kernels, unchecked. Return whether there are any."""
    if model.tier is not Tier.PAGED:
        return False
    modules = model.module.modules()
    model.fused_moes = [moe for module in modules if (moe := fuse_moe(module, joined))]
    return _fuse_delta_layers(model, joined) or bool(model.fused_moes)


def _fuse_delta_layers(model: DecoderModel, joined: Sequence[FusedLinear]) -> bool:
    recurrent = model.trace.recurrent if model.tier is Tier.PAGED else []
    if not recurrent or not all(fuse_delta_layer(module, joined) for module in recurrent):
        return False
    model.layers = [
        replace(layer, max_fused_len=max_fused_len(layer.layout))
        if isinstance(layer, StateLayer)
        else layer
        for layer in model.layers
    ]
    return True


def _check_tunings(model: DecoderModel, tunings: Sequence[Tuning]) -> None:
    """Raise unless the twins of each tuning's kernels give the logits of the model's own code."""
    token_ids = dummy_token_ids(model.module)

    def steps(tuning: Tuning) -> mx.array:
        run, chunks = (
            DummyRun(model, tuning=tuning),
            (token_ids[:2], token_ids[2:4], token_ids[4:5]),
        )
        return mx.concatenate([run.logits(run.next_batch(c, all_logits=True)) for c in chunks])

    compiled = _modules_to_compile(model)
    reference = Reference(model.trace.backbone, partial(steps, UNTUNED), compiled)
    if any(reference.error(partial(steps, tuning)) > reference.tolerance for tuning in tunings):
        raise ValueError("the plugin's forms of them change its logits")


def _modules_to_compile(model: DecoderModel) -> Iterator[nn.Module]:
    if model.tier is not Tier.PAGED:
        return
    on_cpu = mx.default_device() == mx.cpu
    for path, module in model.module.named_modules():
        if any(module is recurrent for recurrent in model.trace.recurrent):
            continue
        # RoPE and RMSNorm are one kernel each on Metal, and a dozen on the CPU unless compiled.
        is_fast_op = type(module) is nn.RoPE or "RMSNorm" in type(module).__name__
        if (is_fast_op and on_cpu) or path.rpartition(".")[2] in _FEED_FORWARD:
            yield module


def _compiled_for_decode(module: nn.Module) -> Interceptor:
    reference = weakref.ref(module)

    @mx.compile
    def compiled(*args: object, **kwargs: object) -> mx.array:
        alive = reference()
        assert alive is not None
        return call_beneath(alive, Order.SPEEDUP)(*args, **kwargs)

    def call(original: ModuleCall, x: mx.array, *args: object, **kwargs: object) -> mx.array:
        context = get_forward_context()
        if x.shape[0] > _MAX_COMPILED_ROWS or (context is not None and context.skip_compiled):
            return original(x, *args, **kwargs)
        return compiled(x, *args, **kwargs)

    return call


def _rows_together(original: ModuleCall, x: mx.array, **options: object) -> mx.array:
    """Multiply all the rows of a step by MLA's per-head matrices at once.

    Given [num_tokens, num_heads, 1, size], MLX would read each head's matrix once for each row.
    """
    if x.ndim != 4 or x.shape[0] == 1 or x.shape[2] != 1:
        return original(x, **options)
    return original(x.swapaxes(0, 2), **options).swapaxes(0, 2)


_mlx_gather_qmm = mx.gather_qmm


def _gather_qmm(x: mx.array, *args: Any, **options: Any) -> mx.array:
    """In a step, give `gather_qmm` the indices of `x`, for which it would launch a kernel.

    With sorted indices that would cost MLX its faster kernel, so those calls are left alone.
    """
    is_usual = len(args) <= 3 and options.get("lhs_indices") is None and x.ndim > 2
    if is_usual and not options.get("sorted_indices") and get_forward_context() is not None:
        options["lhs_indices"] = _indices(x.shape[:-2])
    return _mlx_gather_qmm(x, *args, **options)


@lru_cache(maxsize=64)
def _indices(shape: tuple[int, ...]) -> mx.array:
    return mx.array(np.arange(math.prod(shape), dtype=np.uint32).reshape(shape))
