"""compressed-tensors. mlx-lm has no FP8 for it, and takes all integers for symmetric 4-bit."""

from functools import partial
from typing import Any

import mlx.core as mx

from metal_plugin.hooks import Conversion, Weights, hookimpl
from metal_plugin.models.formats import fp8
from metal_plugin.models.formats.common import (
    affine,
    by_layer,
    check_groups,
    declared,
    refuse,
    unpack,
)

_NAME = "compressed-tensors"
_LAYOUT = ("type", "num_bits", "group_size", "block_structure")


@hookimpl
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    settings = declared(config)
    layout = settings.get("format")
    if settings.get("quant_method") != _NAME or layout == "mxfp4-pack-quantized":
        return None
    if settings.get("transform_config"):
        refuse(f"{_NAME} with rotations (transform_config)")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        refuse(f"{_NAME} with sparse storage (sparsity_config)")
    groups = (settings.get("config_groups") or {}).values()
    schemes = [group["weights"] for group in groups if group.get("weights")]
    if any(scheme.get("actorder") in (True, "group", "dynamic") for scheme in schemes):
        refuse(f"{_NAME} with act-order by group (actorder)")
    if len({repr([scheme.get(key) for key in _LAYOUT]) for scheme in schemes}) != 1:
        refuse(f"{_NAME} {layout} with {len(schemes)} weight schemes in config_groups, only one")
    kind, bits, group, block = (schemes[0].get(key) for key in _LAYOUT)
    if layout in ("float-quantized", "naive-quantized") and (kind, bits) == ("float", 8):
        return fp8.conversion(block or ([1, group] if group and group > 0 else None))
    if layout != "pack-quantized":
        refuse(f"{_NAME} in the {layout} format")
    check_groups(_NAME, bits, group)
    return by_layer(("weight_packed",), partial(_convert, bits, group))


def _convert(bits: int, group: int | None, layer: Weights) -> Weights:
    layer.pop("weight_shape", None)
    scales = layer.pop("weight_scale").astype(mx.float32)
    zeros = 2 ** (bits - 1)  # Packing shifts signed values up by this much.
    if (packed := layer.pop("weight_zero_point", None)) is not None:
        zeros = unpack(mx.contiguous(packed.T), bits).T[: len(scales)]
    words = layer.pop("weight_packed")
    return layer | affine(words, scales, -zeros * scales, bits, group)
