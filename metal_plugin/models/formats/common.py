"""Helpers for the checkpoint formats: reading the config, refusing, and MLX's affine layout."""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any, NoReturn

import mlx.core as mx

from metal_plugin.hooks import Conversion, Weights

_ADVICE = (
    "Serve an MLX build of the model, or make one from its unquantized checkpoint: "
    "mlx_lm.convert --hf-path SOURCE --mlx-path FOLDER -q"
)
# A checkpoint's scales for activations and for the KV cache are dropped, because they are not
# used: both stay in the model's float type.
_UNUSED_SUFFIXES = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


def refuse(what: str) -> NoReturn:
    """Raise the error for an unsupported checkpoint. `what` completes "does not support ..."."""
    raise ValueError(f"metal-plugin does not support {what}. {_ADVICE}")


def quantization_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's `quantization_config`, or {} if it has none or MLX quantized it."""
    if config.get("quantization"):
        return {}
    text_config = config.get("text_config") or {}
    return config.get("quantization_config") or text_config.get("quantization_config") or {}


def layer_conversion(markers: tuple[str, ...], convert: Callable[[Weights], Weights]) -> Conversion:
    """Return a conversion that calls `convert` on each layer with a tensor named in `markers`.

    `convert` gets and returns one layer's tensors, under names that are relative to the layer,
    such as "weight" and "scales". The other layers pass through unchanged.
    """
    # These two numbers only tell mlx-lm that the model is quantized. It takes each layer's real
    # bits and group size from the shapes of that layer's tensors.
    return Conversion(
        {"quantization": {"group_size": 64, "bits": 8}}, partial(_convert_layers, markers, convert)
    )


def _convert_layers(
    markers: tuple[str, ...], convert: Callable[[Weights], Weights], weights: Weights
) -> Weights:
    layers: dict[str, Weights] = {}
    for name, tensor in weights.items():
        if not name.endswith(_UNUSED_SUFFIXES):
            suffix = name.rpartition(".")[2]
            layers.setdefault(name.removesuffix(suffix), {})[suffix] = tensor
    converted: Weights = {}
    for prefix, layer in layers.items():
        if any(marker in layer for marker in markers):
            try:
                layer = convert(layer)
            except ValueError as error:
                raise ValueError(f"in {prefix.rstrip('.')}: {error}") from error
        converted |= {prefix + suffix: tensor for suffix, tensor in layer.items()}
    return converted


def check_bits_and_group_size(name: str, bits: int, group_size: int | None) -> None:
    """Refuse a bit width or a group size that MLX cannot hold. `name` names the format."""
    if bits not in (2, 3, 4, 8):
        refuse(f"{name} at {bits} bits")
    if group_size and group_size > 0 and group_size % 32:
        refuse(f"{name} with a group size of {group_size}, which is not a multiple of 32")


def unpack(words: mx.array, bits: int) -> mx.array:
    """Return the `bits`-wide integers that are packed along the last axis, lowest bits first.

    Every bit becomes an element on the way, so this suits only small tensors, such as zero points.
    """
    bit_values = (words.view(mx.uint8)[..., None] >> mx.arange(8)) & 1
    return (bit_values.reshape(*words.shape[:-1], -1, bits) << mx.arange(bits)).sum(-1)


def affine_layer(
    words: mx.array, scales: mx.array, biases: mx.array, bits: int, group_size: int | None
) -> Weights:
    """Return the tensors of a layer in MLX's affine layout, where a weight is q * scale + bias.

    `words` is the [outputs, inputs] weight, packed along its inputs. `scales` and `biases` are
    [outputs, groups]. A `group_size` that is None or not positive means one group for each output.
    MLX has kernels only for groups of 32, 64 or 128, so any other group is split into groups of
    one of those sizes, which repeat its scale and bias.
    """
    words = words.view(mx.uint32)
    inputs = words.shape[-1] * 32 // bits
    group_size = group_size if group_size and group_size > 0 else inputs
    if scales.shape[-1] != -(-inputs // group_size):
        raise ValueError(f"{scales.shape[-1]} scales do not fit {inputs} inputs by {group_size}")
    mlx_group_size = gcd(group_size, inputs, 128)
    if mlx_group_size < 32:
        refuse(f"{inputs} inputs in groups of {group_size}: both must be multiples of 32")
    repeats, num_groups = group_size // mlx_group_size, inputs // mlx_group_size
    scales, biases = (
        mx.contiguous(mx.repeat(tensor, repeats, axis=-1)[..., :num_groups])
        for tensor in (scales, biases)
    )
    return {"weight": words, "scales": scales, "biases": biases}
