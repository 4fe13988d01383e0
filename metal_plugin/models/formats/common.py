"""What the formats share: reading the config, refusing, and writing MLX's affine layout."""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any, NoReturn

import mlx.core as mx

from metal_plugin.hooks import Conversion, Weights

WAY_OUT = (
    "Serve an MLX build of the model, or make one from its unquantized checkpoint: "
    "mlx_lm.convert --hf-path SOURCE --mlx-path FOLDER -q"
)
# Scales for activations and the KV cache, both of which stay in the model's float type.
_UNUSED = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


def refuse(what: str) -> NoReturn:
    raise ValueError(f"metal-plugin does not support {what}. {WAY_OUT}")


def declared(config: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's `quantization_config`. It is empty for one that MLX quantized."""
    if config.get("quantization"):
        return {}
    text = config.get("text_config") or {}
    return config.get("quantization_config") or text.get("quantization_config") or {}


def by_layer(marks: tuple[str, ...], convert: Callable[[Weights], Weights]) -> Conversion:
    """Convert each layer that has a tensor named in `marks`. Names are relative to the layer."""
    # mlx-lm takes each layer's own bits and group size from its shapes.
    return Conversion(
        {"quantization": {"group_size": 64, "bits": 8}}, partial(_each_layer, marks, convert)
    )


def _each_layer(
    marks: tuple[str, ...], convert: Callable[[Weights], Weights], weights: Weights
) -> Weights:
    layers: dict[str, Weights] = {}
    for name, tensor in weights.items():
        if not name.endswith(_UNUSED):
            part = name.rpartition(".")[2]
            layers.setdefault(name.removesuffix(part), {})[part] = tensor
    converted: Weights = {}
    for prefix, layer in layers.items():
        if any(mark in layer for mark in marks):
            try:
                layer = convert(layer)
            except ValueError as error:
                raise ValueError(f"in {prefix.rstrip('.')}: {error}") from error
        converted |= {prefix + part: tensor for part, tensor in layer.items()}
    return converted


def check_groups(name: str, bits: int, group: int | None) -> None:
    if bits not in (2, 3, 4, 8):
        refuse(f"{name} at {bits} bits")
    if group and group > 0 and group % 32:
        refuse(f"{name} with a group size of {group}, which is not a multiple of 32")


def unpack(words: mx.array, bits: int) -> mx.array:
    """The values packed along the last axis, lowest bits first. For small tensors."""
    stream = (words.view(mx.uint8)[..., None] >> mx.arange(8)) & 1
    return (stream.reshape(*words.shape[:-1], -1, bits) << mx.arange(bits)).sum(-1)


def affine(
    words: mx.array, scales: mx.array, biases: mx.array, bits: int, group: int | None
) -> Weights:
    """A packed [outputs, inputs] layer, in groups that MLX has kernels for: 32, 64 or 128."""
    words = words.view(mx.uint32)
    inputs = words.shape[-1] * 32 // bits
    group = group if group and group > 0 else inputs
    if scales.shape[-1] != -(-inputs // group):
        raise ValueError(f"{scales.shape[-1]} scales do not fit {inputs} inputs by {group}")
    size = gcd(group, inputs, 128)
    if size < 32:
        refuse(f"{inputs} inputs in groups of {group}: both must be multiples of 32")
    scales, biases = (
        mx.contiguous(mx.repeat(part, group // size, axis=-1)[..., : inputs // size])
        for part in (scales, biases)
    )
    return {"weight": words, "scales": scales, "biases": biases}
