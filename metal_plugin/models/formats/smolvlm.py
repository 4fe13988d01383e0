"""Presents the text model of a SmolVLM or Idefics3 checkpoint to mlx-lm as a plain Llama."""

import re
from typing import Any

from metal_plugin.hooks import Conversion, Weights, hookimpl

# Matches the name of a text model's weight, and captures the name without the wrapper's prefix.
_TEXT_WEIGHT = re.compile(r"(?:model\.text_model\.|language_model\.(?:model\.)?|(?=lm_head\.))(.*)")


@hookimpl(trylast=True)
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    text_config = config.get("text_config") or {}
    if (
        config.get("model_type") not in ("idefics3", "smolvlm")
        or text_config.get("model_type") != "llama"
    ):
        return None
    from transformers import LlamaConfig

    # The saved config leaves out values that equal transformers' defaults, and mlx-lm needs these.
    defaults = {key: getattr(LlamaConfig, key) for key in ("num_attention_heads", "rms_norm_eps")}
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
    return Conversion(defaults | text_config | tied, _text_weights)


def _text_weights(weights: Weights) -> Weights:
    """Return the text model's weights alone, under the names that they have in a Llama."""
    names = {match[1]: match[0] for match in filter(None, map(_TEXT_WEIGHT.fullmatch, weights))}
    return {
        name if name.startswith("lm_head.") else f"model.{name}": weights[stored]
        for name, stored in names.items()
    }
