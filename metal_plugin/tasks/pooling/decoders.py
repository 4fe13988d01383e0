"""Loads mlx-lm's decoders without a vocabulary head, which pooling checkpoints seldom have."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from metal_plugin.hooks import Weights


class _NoHead(nn.Identity):
    """The model's "logits" are then its hidden state, which the probe compares just as well."""

    def to_quantized(self, **settings: Any) -> nn.Module:
        return self


def headless(classes: Callable[..., Any], config: dict[str, Any]) -> tuple[Any, type]:
    """Wraps `load_model`'s `get_model_classes`."""
    model_class, args_class = classes(config)

    def build(args: Any) -> nn.Module:
        module = model_class(args)
        own = getattr(module, "sanitize", dict)

        def sanitize(stored: Weights) -> Weights:
            # A base model, as sentence-transformers saves it, has no prefix.
            prefix = "model." if any(name.startswith("layers.") for name in stored) else ""
            weights = own({prefix + k: v for k, v in stored.items() if not k.startswith("score.")})
            vars(module).pop("sanitize", None)
            if heads := [path for path, _ in module.named_modules() if path.endswith("lm_head")]:
                module.update_modules(tree_unflatten([(path, _NoHead()) for path in heads]))
            return {name: weight for name, weight in weights.items() if "lm_head." not in name}

        module.sanitize = sanitize
        return module

    return build, args_class


def vocabulary_rows(stored: Weights, config: dict[str, Any], tokens: list[int]) -> mx.array:
    """What the vocabulary head multiplies by for these tokens, as [tokens, hidden]."""
    tied = (config | (config.get("text_config") or {})).get("tie_word_embeddings")
    wanted = {True: ["embed_tokens"], False: ["lm_head"], None: ["lm_head", "embed_tokens"]}[tied]
    names = [name for part in wanted for name in stored if name.endswith(f"{part}.weight")]
    if not names or stored[names[0]].itemsize == 1:
        raise ValueError(
            f"classifier_from_token needs the checkpoint's {wanted[0]}, in floats or as MLX "
            "quantizes it. Serve the model's original release."
        )
    path, rows = names[0].removesuffix(".weight"), mx.array(tokens)
    parts = (f"{path}.{part}" for part in ("weight", "scales", "biases"))
    arrays = [stored[name][rows] for name in parts if name in stored]
    if len(arrays) == 1:
        return arrays[0].astype(mx.float32)
    settings = config["quantization"].get(path, config["quantization"])
    chosen = {key: settings[key] for key in ("group_size", "bits", "mode") if key in settings}
    return mx.dequantize(*arrays, **chosen).astype(mx.float32)
