"""Translates a `config.json` that transformers 5 saved into the keys that mlx-lm's models read."""

from typing import Any

Config = dict[str, Any]  # The parsed JSON, whose keys differ from one model to the next.
# A multimodal model may read these from the top level or from `text_config`, so both get them.
_AT_BOTH_LEVELS = ("vocab_size", "tie_word_embeddings")


def to_mlx_lm_config(config: Config) -> Config:
    """Return a copy of `config`, and of its `text_config`, with the keys that mlx-lm expects."""
    if isinstance(text_config := config.get("text_config"), dict):
        levels = (config, text_config)
        shared = {key: level[key] for level in levels for key in _AT_BOTH_LEVELS if key in level}
        config = shared | config | {"text_config": to_mlx_lm_config(shared | text_config)}
    return config | _rope_keys(config) | _gemma4_head_keys(config) | _qwen_expert_keys(config)


def _rope_keys(config: Config) -> Config:
    """Return the older RoPE keys that `rope_parameters` replaced, which mlx-lm mostly ignores.

    Parameters that are nested by layer type have no older form, and are left as they are.
    """
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        return {}
    legacy = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        legacy["rope_scaling"] = config.get("rope_scaling") or dict(rope)
    return legacy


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
