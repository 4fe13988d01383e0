"""Speed-ups that leave a model's results as they are."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.models.seam import ServedModel, Tier, intercept

_MAX_ROWS = 16  # Each shape is traced once and kept, so prefills are left alone.


def tune(model: ServedModel) -> None:
    if mx.default_device() != mx.cpu or model.tier is not Tier.PAGED:
        return
    # Each of these is one kernel on Metal, and on the CPU a dozen or more unless compiled.
    for module in model.module.modules():
        if type(module) in (nn.RoPE, nn.RMSNorm):
            intercept(module, _compiled_for_decode(type(module).__call__.__get__(module)))


def _compiled_for_decode(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    compiled = mx.compile(function)

    def call(original: Callable[..., mx.array], x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        return (compiled if x.shape[0] <= _MAX_ROWS else original)(x, *args, **kwargs)

    return call
