"""Runs a format's conversion inside mlx-lm's loader, around the model's `sanitize`."""

import re
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.hooks import Conversion, Weights
from metal_plugin.models.configs import Config
from metal_plugin.models.sources import model_classes

_FIRST_EXPERT = re.compile(r"(.*)\.experts\.0\.(\w+)\.(\w+)")


def converting_classes(
    conversion: Conversion, dtype: mx.Dtype, config: Config
) -> tuple[Callable[[object], nn.Module], type]:
    """Return model classes for `load_model`, whose `sanitize` first converts the weights.

    The model keeps its own class, and its own `sanitize` from the second call on.
    """
    model_class, args_class = model_classes(config)

    def build(args: object) -> nn.Module:
        module = model_class(args)

        def sanitize(stored: Weights) -> Weights:
            object.__delattr__(module, "sanitize")
            weights = conversion.weights(dict(stored))
            _dequantize_latent_projections(weights, config.get("text_config") or config)
            for name, weight in weights.items():
                if weight is not stored.get(name) and mx.issubdtype(weight.dtype, mx.floating):
                    weights[name] = weight.astype(dtype)
            if hasattr(module, "sanitize"):
                weights = module.sanitize(weights)
            _stack_experts(weights, dict(module.named_modules()))
            return weights

        module.sanitize = sanitize
        return module

    return build, args_class


def _dequantize_latent_projections(weights: Weights, config: Config) -> None:
    """Dequantize MLA's small `kv_b_proj`, which `sanitize` would round again on its other axis."""
    for name in [name for name in weights if name.endswith(".kv_b_proj.biases")]:
        prefix, inputs = name.removesuffix("biases"), config["kv_lora_rank"]
        words, scales, biases = (weights.pop(prefix + p) for p in ("weight", "scales", "biases"))
        group, bits = inputs // scales.shape[-1], words.shape[-1] * 32 // inputs
        weights[prefix + "weight"] = mx.dequantize(words, scales, biases, group, bits)


def _stack_experts(weights: Weights, modules: dict[str, nn.Module]) -> None:
    """Stack the experts' tensors that `sanitize` left apart: in some models the scales, or all."""
    for match in filter(None, map(_FIRST_EXPERT.fullmatch, list(weights))):
        block, projection, part = match.groups()
        if (target := f"{block}.switch_mlp.{projection}") in modules:
            count = len(modules[target].weight)
            names = (f"{block}.experts.{index}.{projection}.{part}" for index in range(count))
            weights[f"{target}.{part}"] = mx.stack([weights.pop(name) for name in names])
