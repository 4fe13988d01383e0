"""Converts GPTQ checkpoints to MLX's affine layout.

mlx-lm would read them as AWQ, which packs along the other axis and in a different order.
"""

from functools import partial
from typing import Any, cast

import mlx.core as mx

from metal_plugin.hooks import Conversion, Weights, hookimpl
from metal_plugin.models.formats.common import (
    affine_layer,
    check_bits_and_group_size,
    layer_conversion,
    quantization_config,
    refuse,
    unpack,
)

_ACT_ORDER = "GPTQ with act-order (desc_act)"
# What to add to a stored zero point. The first version of the format stores each one minus one.
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}


@hookimpl
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    quant_config = quantization_config(config)
    if quant_config.get("quant_method") != "gptq":
        return None
    group_size = quant_config.get("group_size", -1)
    layout = quant_config.get("checkpoint_format") or quant_config.get("format") or "gptq"
    if layout not in _ZERO_OFFSETS:
        refuse(f"GPTQ in the {layout} layout")
    if quant_config.get("desc_act") and group_size != -1 and not quant_config.get("static_groups"):
        refuse(_ACT_ORDER)
    check_bits_and_group_size("GPTQ", quant_config.get("bits", 4), group_size)
    return layer_conversion(("qweight",), partial(_convert, group_size, _ZERO_OFFSETS[layout]))


def _convert(group_size: int, zero_offset: int, layer: Weights) -> Weights:
    """Convert one layer, whose `qweight` is [inputs, outputs] and packed along its inputs.

    The bit width, and the group size if the layer has `g_idx`, are read from the tensors. The
    config's values may not apply, because its `dynamic` key can override them layer by layer.
    """
    scales, zeros = layer.pop("scales").T.astype(mx.float32), layer.pop("qzeros")
    bits = 8 * zeros.nbytes // scales.size
    if (g_idx := layer.pop("g_idx", None)) is not None:
        # `g_idx` gives the group of each input. MLX needs each group's inputs to be adjacent.
        group_size = cast(int, (g_idx == 0).sum().item())
        if not group_size or not mx.array_equal(g_idx, mx.arange(g_idx.size) // group_size):
            refuse(_ACT_ORDER)
    if "bias" in layer and not layer["bias"].any():
        del layer["bias"]  # AutoGPTQ writes zeros for a layer that has no bias.
    zeros = (unpack(zeros, bits).T + zero_offset) % 2**bits
    words = mx.contiguous(layer.pop("qweight").T)
    return layer | affine_layer(words, scales, -zeros * scales, bits, group_size)
