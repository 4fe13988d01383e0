"""A model built from its config alone, to learn its size before any weights download."""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.models.configs import as_mlx_reads
from metal_plugin.models.loading import check_config
from metal_plugin.models.sources import model_classes


def sketch_module(config: dict[str, Any], dtype: mx.Dtype) -> nn.Module:
    """Its weights are lazy, and take no memory as long as nothing evaluates them.

    Every layer that can be quantized is taken to be, so its size errs on the small side.
    """
    config = as_mlx_reads(config)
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
    if stored:
        # Where mlx-lm works out the format itself, it has at least 4 bits.
        usual = {"group_size": stored.get("group_size", 64), "bits": stored.get("bits", 4)}
        usual["mode"] = stored.get("mode", "affine")

        def choose(path: str, layer: nn.Module) -> Any:
            if path in stored:
                return stored[path]
            return (
                hasattr(layer, "to_quantized") and not layer.weight.shape[-1] % usual["group_size"]
            )

        nn.quantize(module, **usual, class_predicate=choose)
    return module
