"""Takes modules from mlx-vlm, an optional extra."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from transformers import AutoProcessor

INSTALL = "Run: pip install 'metal-plugin[vlm]'"


def has_vlm() -> bool:
    return find_spec("mlx_vlm") is not None


def import_vlm(name: str) -> ModuleType:
    """Importing its models replaces transformers' processors, which vLLM needs as they are."""
    with mock.patch.object(
        AutoProcessor, "from_pretrained", vars(AutoProcessor)["from_pretrained"]
    ):
        return import_module(f"mlx_vlm.{name}")


def accept_processor_names() -> None:
    """mlx-vlm's converter names Qwen's image processor by a class that transformers lacks."""
    processor = import_module("transformers").Qwen2VLImageProcessor
    # That may have replaced the lazy module.
    vars(import_module("transformers")).setdefault("Qwen3VLImageProcessor", processor)


def load_part(
    module: nn.Module,
    weights: dict[str, mx.array],
    config: dict[str, Any],
    dtype: mx.Dtype,
    prefixes: tuple[str, ...] = ("",),
) -> None:
    """Lazily. The config may name a layer that is quantized its own way under any of `prefixes`."""
    if settings := config.get("quantization"):

        def choose(path: str, layer: nn.Module) -> Any:
            own = (settings[prefix + path] for prefix in prefixes if prefix + path in settings)
            return f"{path}.scales" in weights and next(own, True)

        usual = {key: settings[key] for key in ("group_size", "bits", "mode") if key in settings}
        nn.quantize(module, **usual, class_predicate=choose)
    module.load_weights(list(weights.items()))
    module.set_dtype(dtype)
    module.eval()
