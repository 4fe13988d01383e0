"""Converts compressed-tensors checkpoints to MLX's affine layout.

mlx-lm cannot read this format's FP8 weights, and assumes that all of its integer weights are
symmetric and 4 bits wide. Only the mxfp4 variant is left to mlx-lm.
"""

from functools import partial
from typing import Any

import mlx.core as mx

from metal_plugin.hooks import Conversion, Weights, hookimpl
from metal_plugin.models.formats import fp8
from metal_plugin.models.formats.common import (
    affine_layer,
    check_bits_and_group_size,
    layer_conversion,
    quantization_config,
    refuse,
    unpack,
)

_NAME = "compressed-tensors"
# Every entry of `config_groups` must agree on these keys of its weight scheme.
_SCHEME_KEYS = ("type", "num_bits", "group_size", "block_structure")


@hookimpl
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    quant_config = quantization_config(config)
    layout = quant_config.get("format")
    if quant_config.get("quant_method") != _NAME or layout == "mxfp4-pack-quantized":
        return None
    if quant_config.get("transform_config"):
        refuse(f"{_NAME} with rotations (transform_config)")
    if (quant_config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        refuse(f"{_NAME} with sparse storage (sparsity_config)")
    groups = (quant_config.get("config_groups") or {}).values()
    schemes = [group["weights"] for group in groups if group.get("weights")]
    if any(scheme.get("actorder") in (True, "group", "dynamic") for scheme in schemes):
        refuse(f"{_NAME} with act-order by group (actorder)")
    if len({repr([scheme.get(key) for key in _SCHEME_KEYS]) for scheme in schemes}) != 1:
        refuse(f"{_NAME} {layout} with {len(schemes)} weight schemes in config_groups, only one")
    number_type, bits, group_size, block_size = (schemes[0].get(key) for key in _SCHEME_KEYS)
    if layout in ("float-quantized", "naive-quantized") and (number_type, bits) == ("float", 8):
        return fp8.conversion(
            block_size or ([1, group_size] if group_size and group_size > 0 else None)
        )
    if layout != "pack-quantized":
        refuse(f"{_NAME} in the {layout} format")
    check_bits_and_group_size(_NAME, bits, group_size)
    return layer_conversion(("weight_packed",), partial(_convert, bits, group_size))


def _convert(bits: int, group_size: int | None, layer: Weights) -> Weights:
    """Convert one layer of packed integers. The packing is already the one that MLX uses."""
    layer.pop("weight_shape", None)
    scales = layer.pop("weight_scale").astype(mx.float32)
    zeros = 2 ** (bits - 1)  # Packing shifts signed values up by this much.
    if (packed := layer.pop("weight_zero_point", None)) is not None:
        zeros = unpack(mx.contiguous(packed.T), bits).T[: len(scales)]
    words = layer.pop("weight_packed")
    return layer | affine_layer(words, scales, -zeros * scales, bits, group_size)
