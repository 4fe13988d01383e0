"""AWQ. mlx-lm converts it only after `sanitize`, too late for a model with experts."""

from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.utils import _transform_awq_weights

from metal_plugin.hooks import Conversion, Weights, hookimpl
from metal_plugin.models.formats.common import affine, by_layer, check_groups, declared, refuse


@hookimpl
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    settings = declared(config)
    if settings.get("quant_method") != "awq":
        return None
    bits, group = settings.get("bits", 4), settings.get("group_size", 128)
    layout = (settings.get("version") or "gemm").lower()
    if (bits, layout) != (4, "gemm"):
        refuse(f"AWQ at {bits} bits in the {layout} layout, only 4-bit gemm")
    check_groups("AWQ", bits, group)
    return by_layer(("qweight",), partial(_convert, group))


def _convert(group: int, layer: Weights) -> Weights:
    layer["scales"] = layer["scales"].astype(mx.float32)
    parts, _ = _transform_awq_weights({f".{name}": layer[name] for name in layer}, {})
    layer = {name.removeprefix("."): tensor for name, tensor in parts.items()}
    return layer | affine(layer["weight"], layer["scales"], layer["biases"], 4, group)
