"""Puts what transformers 5 saves in `config.json` where mlx-lm's models look for it."""

from typing import Any

Config = dict[str, Any]
_AT_BOTH_LEVELS = ("vocab_size", "tie_word_embeddings")


def as_mlx_reads(config: Config) -> Config:
    if isinstance(text := config.get("text_config"), dict):
        shared = {key: own[key] for own in (config, text) for key in _AT_BOTH_LEVELS if key in own}
        config = shared | config | {"text_config": as_mlx_reads(shared | text)}
    return config | _rope(config) | _gemma4_heads(config) | _qwen_experts(config)


def _rope(config: Config) -> Config:
    """Most of mlx-lm's models would ignore `rope_parameters`."""
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        return {}
    legacy = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        legacy["rope_scaling"] = config.get("rope_scaling") or dict(rope)
    return legacy


def _qwen_experts(config: Config) -> Config:
    if not str(config.get("model_type")).startswith("qwen3") or "num_local_experts" not in config:
        return {}
    return {
        "num_experts": config["num_local_experts"],
        "norm_topk_prob": config.get("norm_topk_prob", True),
    }


def _gemma4_heads(config: Config) -> Config:
    """Its full-attention layers all differ from the sliding ones in the same way."""
    if not str(config.get("model_type")).startswith("gemma4"):
        return {}
    own: Config = next(iter((config.get("per_layer_config") or {}).values()), {})
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    return {names[key]: value for key, value in own.items() if key in names}
