"""Converts AWQ checkpoints to MLX's affine layout.

mlx-lm can convert them too, but only after a model's `sanitize`. That is too late for a model
with experts, whose `sanitize` stacks the experts' tensors by their MLX names.
"""

from functools import partial
from typing import Any

import mlx.core as mx

from metal_plugin import upstream
from metal_plugin.hooks import Conversion, Weights, hookimpl
from metal_plugin.models.formats.common import (
    affine_layer,
    check_bits_and_group_size,
    layer_conversion,
    quantization_config,
    refuse,
)


@hookimpl
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    quant_config = quantization_config(config)
    if quant_config.get("quant_method") != "awq":
        return None
    bits, group_size = quant_config.get("bits", 4), quant_config.get("group_size", 128)
    layout = (quant_config.get("version") or "gemm").lower()
    if (bits, layout) != (4, "gemm"):
        refuse(f"AWQ at {bits} bits in the {layout} layout, only 4-bit gemm")
    check_bits_and_group_size("AWQ", bits, group_size)
    return layer_conversion(("qweight",), partial(_convert, group_size))


def _convert(group_size: int, layer: Weights) -> Weights:
    """Repack one layer with mlx-lm's converter, which computes the biases in the scales' type."""
    layer["scales"] = layer["scales"].astype(mx.float32)
    parts = upstream.unpack_awq_weights({f".{name}": layer[name] for name in layer})
    layer = {name.removeprefix("."): tensor for name, tensor in parts.items()}
    return layer | affine_layer(layer["weight"], layer["scales"], layer["biases"], 4, group_size)
