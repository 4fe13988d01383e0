"""Fused and compiled layers, which make a decode faster and leave its result as it is."""

import weakref
from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear

from metal_plugin.forward_context import get_forward_context
from metal_plugin.interception import Interceptor, ModuleCall, Order, call_beneath, intercept, undo
from metal_plugin.log import logger
from metal_plugin.models.comparison import DummyRun, Reference, dummy_token_ids
from metal_plugin.models.fusing import fuse_projections
from metal_plugin.models.seam import DecoderModel, Tier

_MAX_COMPILED_ROWS = 16  # MLX traces and keeps a graph for each shape, so prefills are left alone.
_FEED_FORWARD = ("mlp", "feed_forward", "block_sparse_moe", "ffn")  # mlx-lm's names for that block


def speed_up_if_exact(model: DecoderModel) -> None:
    """Apply the speed-ups, and undo them if they fail or change the logits of a decode."""
    token_ids = dummy_token_ids(model.module)[:3]

    def decodes() -> mx.array:
        # Each token starts a sequence, so a change of experts for one leaves the others alone.
        return mx.concatenate([DummyRun(model).step([token_id]) for token_id in token_ids])

    reference = Reference(model.trace.backbone, decodes, compiled=_modules_to_compile(model))
    try:
        speed_up(model)
        if reference.error(decodes) > reference.tolerance:
            raise ValueError("they change its logits")
    except Exception as error:  # An unmodified model can trip on being compiled in any way.
        logger.warning("Serving this model without fused and compiled layers: %s", error)
        undo(model.module.modules(), Order.SPEEDUP)


def speed_up(model: DecoderModel) -> None:
    """Apply the speed-ups without checking them."""
    fuse_projections(model.module)
    if model.tier is not Tier.PAGED:
        return
    for module in model.module.modules():
        if type(module) in (MultiLinear, QuantizedMultiLinear):
            intercept(module, _rows_together, Order.SPEEDUP)
    for module in _modules_to_compile(model):
        intercept(module, _compiled_for_decode(module), Order.SPEEDUP)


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
