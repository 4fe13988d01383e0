"""A model's `config.json` as mlx-lm takes it, which is not as transformers has parsed it."""

from vllm.config import ModelConfig

from metal_plugin.models.configs import Config


def saved_config(model_config: ModelConfig) -> Config:
    """Return `config.json` as it was saved. Our config parser keeps it on vLLM's `hf_config`."""
    hf_config = model_config.hf_config
    return getattr(hf_config, "saved_config", None) or hf_config.to_dict()


def checkpoint_config(model_config: ModelConfig) -> Config:
    """Return `config.json` as it was saved, with --hf-overrides applied."""
    return with_overrides(saved_config(model_config), model_config.hf_overrides)


def with_overrides(config: Config, overrides: Config) -> Config:
    """Apply --hf-overrides as vLLM does: a sub-config is updated, and anything else replaced."""
    nested = {
        key: with_overrides(config[key], value)
        for key, value in overrides.items()
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
    }
    return config | overrides | nested
