"""Refuses the settings that transformers follows and mlx-lm's models have no code for."""

from dataclasses import fields

from mlx_lm.utils import MODEL_REMAPPING
from transformers.activations import ACT2CLS

from metal_plugin.models.configs import Config, as_transformers_reads, text_config
from metal_plugin.models.rope_config import rope_parameters, rope_type
from metal_plugin.models.tracing import UnsupportedModel

# For each model type, the keys that mlx-lm ignores, and the value that its code amounts to.
_ASSUMED: dict[str, Config] = {
    "deepseek_v3": {"rope_interleave": True},
    "gemma": {"use_bidirectional_attention": False},
    "gemma2": {"use_bidirectional_attention": False},
    "gemma3_text": {"use_bidirectional_attention": False, "final_logit_softcapping": None},
    "glm4_moe_lite": {"rope_interleave": True},
    "gpt2": {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    "gpt_bigcode": {"scale_attn_weights": True},
    "gpt_oss": {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    "laguna": {"moe_apply_router_weight_on_input": False},
    "mamba": {"layer_norm_epsilon": 1e-5},
    "minicpm3": {"mscale_all_dim": None},
    "olmoe": {"clip_qkv": None},
    "qwen2_moe": {"norm_topk_prob": False},
}
# These rotate neighbouring features together, which mlx-lm forgets when it builds a LongRoPE.
_NO_LONGROPE = (
    *("bailing_hybrid", "bailing_moe_v3", "deepseek_v3", "deepseek_v32", "glm4_moe_lite"),
    *("glm_moe_dsa", "llama4_text", "longcat_flash", "longcat_flash_ngram", "mistral4"),
)
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")


def check_settings(config: Config) -> None:
    """Refuse a config that asks one of mlx-lm's models for something that it would ignore."""
    text = text_config(config)
    name, rope = text.get("model_type", ""), rope_parameters(text)
    name, stated = MODEL_REMAPPING.get(name, name), text | rope
    if name in _NO_LONGROPE and rope_type(rope) == "longrope":
        raise UnsupportedModel(
            f"Cannot serve {config['model_type']} with LongRoPE, which mlx-lm applies to the wrong "
            "pairs of its features. Choose another rope_type, such as yarn."
        )
    for key, value in (_ASSUMED.get(name, {}) | _other_activations(text)).items():
        if stated.get(key) not in (None, value):
            raise UnsupportedModel(
                f"Cannot serve {config['model_type']}: its config sets {key} to {stated[key]!r}, "
                f"and mlx-lm's model only computes {value!r}. Choose another model, or change "
                f"{key} with --hf-overrides if the weights were not trained with it."
            )


def _other_activations(text: Config) -> Config:
    """Return the architecture's usual activation, under each key that names a different one."""
    if (parsed := as_transformers_reads(text)) is None:
        return {}
    return {
        field.name: field.default
        for field in fields(parsed)
        if field.name in _ACTIVATION_KEYS
        and isinstance(field.default, str)
        and (name := getattr(parsed, field.name)) in ACT2CLS
        and _curve(name) != _curve(field.default)
    }


def _curve(activation: str) -> str:
    """Return one name for an activation's aliases and close approximations."""
    return "gelu" if activation.startswith("gelu") else activation.replace("swish", "silu")
