"""SmolVLM's text model is a Llama, which mlx-lm loads once it is taken out of its wrapper."""

import re
from typing import Any

from metal_plugin.hooks import Conversion, Weights, hookimpl

_TEXT = re.compile(r"(?:model\.text_model\.|language_model\.(?:model\.)?|(?=lm_head\.))(.*)")


@hookimpl(trylast=True)
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    text = config.get("text_config") or {}
    if config.get("model_type") not in ("idefics3", "smolvlm") or text.get("model_type") != "llama":
        return None
    from transformers import LlamaConfig

    defaults = {key: getattr(LlamaConfig, key) for key in ("num_attention_heads", "rms_norm_eps")}
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
    return Conversion(defaults | text | tied, _text_weights)


def _text_weights(weights: Weights) -> Weights:
    names = {match[1]: match[0] for match in filter(None, map(_TEXT.fullmatch, weights))}
    return {
        name if name.startswith("lm_head.") else f"model.{name}": weights[stored]
        for name, stored in names.items()
    }
