"""Translates a `config.json` that transformers 5 saved into the keys that mlx-lm's models read."""

import copy
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from metal_plugin.models.rope_config import (
    BASE_KEYS,
    FULL,
    KEYS,
    is_nested,
    is_scaled,
    rope_parameters,
    rope_type,
)

Config = dict[str, Any]  # The parsed JSON, whose keys differ from one model to the next.
# A multimodal model may read these from the top level or from `text_config`, so both get them.
_AT_BOTH_LEVELS = ("vocab_size", "tie_word_embeddings")
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
# mlx-lm builds these only with a few types of scaling. They get none, and `apply_rope` adds it.
_REJECT_SCALINGS = ("internlm3", "nemotron", "phi3", "phimoe", "qwen2_moe")


def to_mlx_lm_config(config: Config) -> Config:
    """Return a copy of `config`, and of its `text_config`, with the keys that mlx-lm expects."""
    if isinstance(text := config.get("text_config"), dict):
        levels = (config, text)
        shared = {key: level[key] for level in levels for key in _AT_BOTH_LEVELS if key in level}
        config = shared | config | {"text_config": to_mlx_lm_config(shared | text)}
    config = config | _rope_keys(config)
    return config | _gemma4_head_keys(config) | _qwen_expert_keys(config) | _renamed_keys(config)


def text_config(config: Config) -> Config:
    """Return the part of a config that describes its language model."""
    sections = (config.get(key) for key in _TEXT_SECTIONS)
    return next((section for section in sections if section and isinstance(section, dict)), config)


def as_transformers_reads(text: Config) -> PreTrainedConfig | None:
    """Return a language model's config with transformers' defaults, or None if it cannot."""
    rope = rope_parameters(text)
    text = {key: value for key, value in text.items() if key not in KEYS}
    if rope:  # A model with several layer types takes flat parameters only under the older key.
        text["rope_parameters" if is_nested(rope) else "rope_scaling"] = rope
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It gave its warnings when vLLM read the config.
    try:
        # `CONFIG_MAPPING` also has vLLM's own classes, but only in some processes.
        config_class = getattr(transformers, CONFIG_MAPPING_NAMES[text["model_type"]])
        return config_class(**copy.deepcopy(text)).get_text_config()
    except Exception:  # transformers has its own exception types for bad fields.
        return None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _rope_keys(config: Config) -> Config:
    """Return the RoPE settings under both their newer and older keys, since models read either.

    Parameters that are nested by layer type have no older form. `apply_rope` sees to them.
    """
    rope = rope_parameters(config)
    keys: Config = {"rope_parameters": rope} if config.get("rope_parameters") else {}
    if is_nested(rope):
        older = {"rope_theta": FULL, "rope_local_base_freq": "sliding_attention"}
        for key, kind in older.items():
            if key not in config and (theta := (rope.get(kind) or {}).get("rope_theta")):
                keys[key] = theta
        return keys | {"rope_parameters": rope, "rope_scaling": None}
    if is_scaled(rope):
        scaling = rope | dict.fromkeys(("type", "rope_type"), rope_type(rope))
        if isinstance(scaling.get("factor"), int):
            scaling["factor"] = float(scaling["factor"])
        is_rejected = config.get("model_type") in _REJECT_SCALINGS
        keys = {"rope_parameters": scaling} if keys or is_rejected else {}
        keys["rope_scaling"] = None if is_rejected else scaling
    return keys | {key: rope[key] for key in BASE_KEYS if key in rope}


def _renamed_keys(config: Config) -> Config:
    """Return other keys that mlx-lm reads, and that transformers 5 saves in a newer form."""
    name, kinds = config.get("model_type"), config.get("layer_types") or []
    if name == "gpt_neox":
        older = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
        return {older[key]: config[key] for key in older if key in config}
    if name == "granitemoehybrid" and kinds:
        older = {"linear_attention": "mamba", FULL: "attention"}
        return {
            "layer_types": [older.get(kind, kind) for kind in kinds],
            "position_embedding_type": config.get("position_embedding_type", "rope") or "nope",
        }
    if name in ("gemma3_text", "cohere2") and FULL in kinds:
        return {"sliding_window_pattern": kinds.index(FULL) + 1}
    if name == "mellum" and "num_local_experts" in config:
        return {"num_experts": config["num_local_experts"]}
    return {}


def _qwen_expert_keys(config: Config) -> Config:
    """Return the keys that mlx-lm reads for a Qwen3 MoE saved with `num_local_experts`."""
    if not str(config.get("model_type")).startswith("qwen3") or "num_local_experts" not in config:
        return {}
    return {
        "num_experts": config["num_local_experts"],
        "norm_topk_prob": config.get("norm_topk_prob", True),
    }


def _gemma4_head_keys(config: Config) -> Config:
    """Return the head size and KV head count of Gemma 4's full-attention layers, as mlx-lm's keys.

    transformers 5 lists them layer by layer in `per_layer_config`. Every full-attention layer
    differs from the sliding layers in the same way, so the first entry stands for all of them.
    """
    if not str(config.get("model_type")).startswith("gemma4"):
        return {}
    overrides: Config = next(iter((config.get("per_layer_config") or {}).values()), {})
    mlx_keys = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    return {mlx_keys[key]: value for key, value in overrides.items() if key in mlx_keys}
