"""FP8 with a scale for each tensor, channel or block, requantized to MLX's affine 8 bits."""

from collections.abc import Sequence
from functools import partial
from math import gcd
from typing import Any

import mlx.core as mx

from metal_plugin.hooks import Conversion, Weights, hookimpl
from metal_plugin.models.formats.common import by_layer, declared, refuse

_SCALES = ("weight_scale", "weight_scale_inv")  # Whatever the name says, both multiply.


@hookimpl
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    settings = declared(config)
    if settings.get("quant_method") != "fp8":
        return None
    if settings.get("fmt", "e4m3") != "e4m3":
        refuse(f"FP8 as {settings['fmt']}, only e4m3")
    block = settings.get("weight_block_size")
    if block == [32, 32] and settings.get("scale_fmt") == "ue8m0":
        return None  # This is mxfp8, which mlx-lm keeps as it is.
    return conversion(block)


def conversion(block: Sequence[int] | None) -> Conversion:
    return by_layer(_SCALES, partial(_convert, block))


def _convert(block: Sequence[int] | None, layer: Weights) -> Weights:
    scale = next(layer.pop(name) for name in _SCALES if name in layer)
    if scale.dtype == mx.uint8:  # E8M0: an exponent alone
        scale = 2 ** (scale.astype(mx.float32) - 127)
    weight = mx.from_fp8(layer["weight"], dtype=mx.float32)
    rows, columns = weight.shape
    if not block or scale.size == 1:
        scale = scale.reshape(-1, 1)
    elif scale.shape == (-(-rows // block[0]), -(-columns // block[1])):
        scale = mx.repeat(mx.repeat(scale, block[0], 0)[:rows], block[1], 1)[:, :columns]
    else:
        raise ValueError(f"{scale.shape} scales do not fit {weight.shape} in blocks of {block}")
    weight = weight * scale
    if (group := gcd(columns, 64)) < 32:
        return layer | {"weight": weight}
    words, scales, biases = mx.quantize(weight, group, 8)
    return layer | {"weight": words, "scales": scales, "biases": biases}
