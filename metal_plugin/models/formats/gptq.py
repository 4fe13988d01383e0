"""GPTQ. mlx-lm reads it as AWQ, which packs another axis in another order."""

from functools import partial
from typing import Any

import mlx.core as mx

from metal_plugin.hooks import Conversion, Weights, hookimpl
from metal_plugin.models.formats.common import (
    affine,
    by_layer,
    check_groups,
    declared,
    refuse,
    unpack,
)

_ACT_ORDER = "GPTQ with act-order (desc_act)"
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # The first version stores each zero point minus one.


@hookimpl
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    settings = declared(config)
    if settings.get("quant_method") != "gptq":
        return None
    group = settings.get("group_size", -1)
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if layout not in _ZERO_OFFSETS:
        refuse(f"GPTQ in the {layout} layout")
    if settings.get("desc_act") and group != -1 and not settings.get("static_groups"):
        refuse(_ACT_ORDER)
    check_groups("GPTQ", settings.get("bits", 4), group)
    return by_layer(("qweight",), partial(_convert, group, _ZERO_OFFSETS[layout]))


def _convert(group: int, zero_offset: int, layer: Weights) -> Weights:
    """Bits and group size come from the tensors, since `dynamic` sets them layer by layer."""
    scales, zeros = layer.pop("scales").T.astype(mx.float32), layer.pop("qzeros")
    bits = 8 * zeros.nbytes // scales.size
    if (groups := layer.pop("g_idx", None)) is not None:
        group = (groups == 0).sum().item()
        if not group or not mx.array_equal(groups, mx.arange(groups.size) // group):
            refuse(_ACT_ORDER)
    if "bias" in layer and not layer["bias"].any():
        del layer["bias"]  # AutoGPTQ writes zeros for a layer that has none.
    zeros = (unpack(zeros, bits).T + zero_offset) % 2**bits
    words = mx.contiguous(layer.pop("qweight").T)
    return layer | affine(words, scales, -zeros * scales, bits, group)
