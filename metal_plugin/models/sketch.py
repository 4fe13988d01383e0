"""A sketch is a model built from its config alone, to learn its size before any download."""

import copy

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.models.configs import Config, to_mlx_lm_config
from metal_plugin.models.loading import check_config
from metal_plugin.models.sources import model_classes
from metal_plugin.models.windows import apply_windows


def sketch_module(config: Config, dtype: mx.Dtype) -> nn.Module:
    """Return the config's model, with lazy weights that take no memory unless they are evaluated.

    If the checkpoint is quantized, every layer that can be is assumed to be, so the size errs on
    the small side.
    """
    config = to_mlx_lm_config(config)
    stored = config.get("quantization") or config.get("quantization_config")
    if conversion := check_config(config, trust_remote_code=False):
        config |= conversion.config
        if stored:  # A conversion leaves the bits to be read off each layer's weights.
            is_fp8 = stored.get("quant_method") == "fp8" or "float" in stored.get("format", "")
            stored = {"bits": 8 if is_fp8 else stored.get("bits", 4)}
    model_class, args_class = model_classes(config)
    module = model_class(args_class.from_dict(copy.deepcopy(config)))
    module.set_dtype(dtype)
    module.eval()
    apply_windows(module, config, None)
    if stored:
        # Where mlx-lm works out the format itself, it has at least 4 bits.
        usual = {"group_size": stored.get("group_size", 64), "bits": stored.get("bits", 4)}
        usual["mode"] = stored.get("mode", "affine")

        def layer_settings(path: str, layer: nn.Module) -> bool | Config:
            if path in stored:
                return stored[path]
            return (
                hasattr(layer, "to_quantized") and not layer.weight.shape[-1] % usual["group_size"]
            )

        nn.quantize(module, **usual, class_predicate=layer_settings)
    return module
