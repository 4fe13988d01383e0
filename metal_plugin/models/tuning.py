"""Speed-ups that leave a model's results as they are."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear

from metal_plugin.input_batch import ADAPTERS
from metal_plugin.log import logger
from metal_plugin.models.fusing import fuse_projections
from metal_plugin.models.probe import distance, probe_batch, probe_pool
from metal_plugin.models.seam import ServedModel, Tier, intercept

_MAX_ROWS = 16  # Each shape is traced once and kept, so prefills are left alone.
_ROUNDING = 0.05  # of the logits' spread
_FEED_FORWARD = ("mlp", "feed_forward", "block_sparse_moe", "ffn")  # mlx-lm's names for it


def tune(model: ServedModel) -> None:
    """Applies them, and takes them back if they change what the model makes of a token."""

    def logits() -> mx.array:
        return model.forward(probe_batch([11]), probe_pool(model)).astype(mx.float32)

    expected, classes = logits(), [(module, type(module)) for module in model.module.modules()]
    mx.eval(expected)
    try:
        speed_up(model)
        if not distance(logits(), expected) <= _ROUNDING:
            raise ValueError("they change its logits")
    except Exception as error:  # An unmodified model can trip on being compiled in any way.
        logger.warning("Serving this model without fused and compiled layers: %s", error)
        for module, original in classes:
            object.__setattr__(module, "__class__", original)


def speed_up(model: ServedModel) -> None:
    fuse_projections(model.module)
    if model.tier is not Tier.PAGED:
        return
    for module in model.module.modules():
        if type(module) in (MultiLinear, QuantizedMultiLinear):
            intercept(module, _rows_together)
    for module in _stateless(model.module):
        if not any(module is recurrent for recurrent in model.trace.recurrent):
            intercept(module, _compiled_for_decode(module))


def _stateless(root: nn.Module) -> Iterator[nn.Module]:
    for path, module in root.named_modules():
        # Each of these is one kernel on Metal, and on the CPU a dozen or more unless compiled.
        is_fast_op = type(module) is nn.RoPE or "RMSNorm" in type(module).__name__
        if (is_fast_op and mx.default_device() == mx.cpu) or path.rpartition(".")[
            2
        ] in _FEED_FORWARD:
            yield module


def _compiled_for_decode(module: nn.Module) -> Callable[..., mx.array]:
    # A cycle through a compiled function is never collected, and would keep the weights.
    function, reference = type(module).__call__, weakref.ref(module)
    compiled = mx.compile(lambda *args, **kwargs: function(reference(), *args, **kwargs))

    def call(original: Callable[..., mx.array], x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        usable = x.shape[0] <= _MAX_ROWS and ADAPTERS.get() is None  # A trace has no adapters.
        return (compiled if usable else original)(x, *args, **kwargs)

    return call


def _rows_together(original: Callable[..., mx.array], x: mx.array, **options: Any) -> mx.array:
    """MLA has a matrix for each head, which [rows, heads, 1, size] would read once for each row."""
    if x.ndim != 4 or x.shape[0] == 1 or x.shape[2] != 1:
        return original(x, **options)
    return original(x.swapaxes(0, 2), **options).swapaxes(0, 2)
