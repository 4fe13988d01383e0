"""A model's `config.json` as mlx-lm takes it, which is not as transformers has parsed it."""

from transformers import PreTrainedConfig
from vllm.config import ModelConfig

from metal_plugin.models.configs import Config, text_config
from metal_plugin.models.rope_config import BASE_KEYS, KEYS, overridden_rope, rope_parameters


def saved_config(model_config: ModelConfig) -> Config:
    """Return `config.json` as it was saved. Our config parser keeps it on vLLM's `hf_config`."""
    hf_config = model_config.hf_config
    return getattr(hf_config, "saved_config", None) or hf_config.to_dict()


def checkpoint_config(model_config: ModelConfig) -> Config:
    """Return `config.json` as it was saved, with --hf-overrides applied."""
    return with_overrides(saved_config(model_config), model_config.hf_overrides)


def prepare_for_scaling(hf_config: PreTrainedConfig, saved: Config) -> None:
    """Give vLLM's copy of a multimodal config what it would lack with a RoPE scaling."""
    if (text := hf_config.get_text_config()) is hf_config:
        return
    # transformers drops M-RoPE's keys when `rope_scaling` replaces `rope_parameters`.
    for key, value in rope_parameters(text_config(saved)).items():
        if key.startswith("mrope_") and getattr(text, "rope_parameters", None):
            text.rope_parameters.setdefault(key, value)
    # It reads this from the top level when an override sets `rope_scaling` there.
    if length := getattr(text, "max_position_embeddings", None):
        vars(hf_config).setdefault("max_position_embeddings", length)


def with_overrides(config: Config, overrides: Config) -> Config:
    """Apply --hf-overrides as vLLM does: a sub-config is updated, and anything else replaced.

    Unlike vLLM's, a new RoPE scaling keeps the model's base, and reaches a `text_config` from
    the top level.
    """
    rope = {key: overrides[key] for key in (*KEYS, *BASE_KEYS) if key in overrides}
    if not isinstance(config.get("text_config"), dict):
        return _with_sections(config, overrides) | overridden_rope(config, rope, replace=True)
    text = config["text_config"] | overridden_rope(config["text_config"], rope, replace=True)
    text |= {key: rope[key] for key in BASE_KEYS if key in rope}
    rest = {key: value for key, value in overrides.items() if key not in rope}
    return _with_sections(config | {"text_config": text} | dict.fromkeys(rope), rest)


def _with_sections(config: Config, overrides: Config) -> Config:
    sections = {
        key: _updated(config[key], value) | overridden_rope(config[key], value, replace=False)
        for key, value in overrides.items()
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
    }
    return config | overrides | sections


def _updated(old: Config, new: Config) -> Config:
    inner = {
        key: _updated(old[key], value)
        for key, value in new.items()
        if isinstance(value, dict) and isinstance(old.get(key), dict)
    }
    return old | new | inner
