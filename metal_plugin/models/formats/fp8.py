"""Requantizes FP8 checkpoints to MLX's affine 8 bits.

A checkpoint may have one scale for each tensor, for each output channel or for each block.
"""

from collections.abc import Sequence
from functools import partial
from math import gcd
from typing import Any

import mlx.core as mx

from metal_plugin.hooks import Conversion, Weights, hookimpl
from metal_plugin.models.formats.common import layer_conversion, quantization_config, refuse

# A layer's scale has one of these names. Despite the "_inv", the weight is multiplied by either.
_SCALES = ("weight_scale", "weight_scale_inv")


@hookimpl
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    quant_config = quantization_config(config)
    if quant_config.get("quant_method") != "fp8":
        return None
    if quant_config.get("fmt", "e4m3") != "e4m3":
        refuse(f"FP8 as {quant_config['fmt']}, only e4m3")
    block_size = quant_config.get("weight_block_size")
    if block_size == [32, 32] and quant_config.get("scale_fmt") == "ue8m0":
        return None  # This is mxfp8, which mlx-lm keeps as it is.
    return conversion(block_size)


def conversion(block_size: Sequence[int] | None) -> Conversion:
    """Return the conversion for scales by [rows, columns] blocks, or by tensor or row if None."""
    return layer_conversion(_SCALES, partial(_convert, block_size))


def _convert(block_size: Sequence[int] | None, layer: Weights) -> Weights:
    """Dequantize one layer and quantize it again. It stays float if no MLX group size fits it."""
    scale = next(layer.pop(name) for name in _SCALES if name in layer)
    if scale.dtype == mx.uint8:  # The scale is E8M0, which is an exponent with a bias of 127.
        scale = 2 ** (scale.astype(mx.float32) - 127)
    weight = mx.from_fp8(layer["weight"], dtype=mx.float32)
    rows, columns = weight.shape
    if not block_size or scale.size == 1:
        scale = scale.reshape(-1, 1)
    elif scale.shape == (-(-rows // block_size[0]), -(-columns // block_size[1])):
        scale = mx.repeat(mx.repeat(scale, block_size[0], 0)[:rows], block_size[1], 1)[:, :columns]
    else:
        raise ValueError(
            f"{scale.shape} scales do not fit {weight.shape} in blocks of {block_size}"
        )
    weight = weight * scale
    if (group_size := gcd(columns, 64)) < 32:
        return layer | {"weight": weight}
    words, scales, biases = mx.quantize(weight, group_size, 8)
    return layer | {"weight": words, "scales": scales, "biases": biases}
