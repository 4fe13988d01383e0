"""Writes the `config.json` of each family that is served from GGUF.

transformers has the settings that all families share, and all of Qwen3.5's. The rest, and the RoPE
scalings, are completed from the file.
"""

from collections.abc import Callable

import numpy as np
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import get_gguf_config

from metal_plugin.models.configs import Config
from metal_plugin.models.gguf.contents import Contents
from metal_plugin.models.gguf.header import damaged, unsupported
from metal_plugin.models.rope_config import FULL

_SLIDING = "sliding_attention"
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_log_multiplier": "mscale_all_dim",
}
_MAX_SIZE = 2**22  # Only the length of a context can be more.


def model_config(contents: Contents) -> Config:
    """Return the config of the model in the file. A setting that it lacks raises KeyError."""
    settings = contents.settings
    for key, value in settings.items():
        limit = len(contents.tensors) if key == "block_count" else _MAX_SIZE
        if isinstance(value, int) and value > limit and "context_length" not in key:
            raise damaged(contents.file, f"its header claims a {key} of {value:,}")
    # Activations overflow float16 in several of these families, which were all trained in this.
    return _BUILDERS[contents.architecture](contents) | {"dtype": "bfloat16"}


def _shared(contents: Contents, model_type: str, class_name: str) -> Config:
    settings, tensors = contents.settings, contents.tensors
    names = GGUF_CONFIG_MAPPING["qwen2"]
    config = {names[key]: value for key, value in settings.items() if names.get(key)}
    config.pop("rope_theta", None)
    num_heads = settings["attention.head_count"]
    usual_head_dim = settings.get("rope.dimension_count", settings["embedding_length"] // num_heads)
    return (
        {"num_key_value_heads": num_heads}
        | config
        | {
            "model_type": model_type,
            "architectures": [f"{class_name}ForCausalLM"],
            "head_dim": settings.get("attention.key_length", usual_head_dim),
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in tensors,
            "rope_parameters": _rope(contents),
        }
    )


def _rope(contents: Contents) -> Config:
    settings = contents.settings
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 10000.0)}
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear") or 1
    kind = settings.get("rope.scaling.type") or "linear"
    if kind in ("none", "default") or (kind == "linear" and factor == 1):
        return rope
    if kind not in ("linear", "yarn"):
        raise unsupported(contents.file, f"the RoPE scaling {kind!r}")
    rope |= {"rope_type": kind, "factor": float(factor)}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = int(settings["context_length"] / factor)
        stated = {name: settings.get(f"rope.scaling.{key}") for key, name in _YARN.items()}
        rope |= {name: value for name, value in stated.items() if value is not None}
        rope |= {"mscale": 1.0} if "mscale_all_dim" in rope else {}
    return rope


def _llama3_rope(contents: Contents, factors: np.ndarray, theta: float) -> Config:
    """Return the parameters from which Llama 3's scaling gives the file's factors."""
    factor, low, high = float(factors.max()), 1.0, 4.0
    if factor == 1:
        return {}
    wavelengths = 2 * np.pi * theta ** (np.arange(len(factors)) / len(factors))
    # This falls from 1 to 0 between two wavelengths, which are fractions of the original context.
    kept = (1 / factors - 1 / factor) / (1 - 1 / factor)
    lengths = wavelengths * (low + kept * (high - low))
    between = lengths[(kept > 1e-3) & (kept < 1 - 1e-3)]
    length = round(float(between.mean() if len(between) else lengths[kept > 0.5].max(initial=1)))
    if not np.allclose(np.clip((length / wavelengths - low) / (high - low), 0, 1), kept, atol=2e-3):
        raise unsupported(contents.file, "RoPE factors of an unknown kind")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": length,
    }


def _has_bias(contents: Contents, *names: str) -> bool:
    return any(f"blk.0.{name}.bias" in contents.tensors for name in names)


def _experts(contents: Contents, count_key: str, chosen_key: str = "num_experts_per_tok") -> Config:
    settings = contents.settings
    return {count_key: settings["expert_count"], chosen_key: settings["expert_used_count"]}


def _expert_size(contents: Contents) -> int:
    return contents.tensors["blk.0.ffn_down_exps.weight"].shape[-1]


def _llama(contents: Contents) -> Config:
    """Mistral and Mixtral are stored under this architecture too."""
    if contents.settings.get("expert_count"):
        return _shared(contents, "mixtral", "Mixtral") | _experts(contents, "num_local_experts")
    config = _shared(contents, "llama", "Llama")
    if (factors := contents.rope_factors) is not None:
        rope = config["rope_parameters"]
        rope |= _llama3_rope(contents, factors, rope["rope_theta"])
    return config | {
        "attention_bias": _has_bias(contents, "attn_q", "attn_qkv"),
        "mlp_bias": _has_bias(contents, "ffn_up"),
    }


def _mistral3(contents: Contents) -> Config:
    if not (beta := contents.settings.get("attention.temperature_scale")):
        return _llama(contents)
    config = _shared(contents, "ministral3", "Ministral3")
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config


def _qwen3_moe(contents: Contents) -> Config:
    config = _shared(contents, "qwen3_moe", "Qwen3Moe") | _experts(contents, "num_experts")
    size = _expert_size(contents)
    fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    return {"intermediate_size": size, "moe_intermediate_size": size} | config | fixed


def _qwen3_5(contents: Contents) -> Config:
    """Return it with the wrapper that its releases have, for which its drafters are made."""
    settings, name, tensors = contents.settings, contents.architecture, contents.tensors
    completed = {
        f"{name}.full_attention_interval": settings.get("full_attention_interval", 4),
        f"{name}.attention.head_count_kv": int(np.max(settings["attention.head_count_kv"])),
        "tokenizer.ggml.tokens": tensors["token_embd.weight"].shape[0],
    }
    text = get_gguf_config(contents.metadata | completed, tuple(tensors))
    text = {key: value for key, value in text.items() if not key.endswith("_token_id")}
    text["rope_parameters"] |= _rope(contents)
    has_head = f"blk.{text['num_hidden_layers']}.nextn.eh_proj.weight" in tensors
    text |= {"mtp_num_hidden_layers": 1} if has_head else {}
    class_name = text.pop("architectures")[0].removesuffix("ForCausalLM")
    return {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [f"{class_name}ForConditionalGeneration"],
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
    }


def _layer_types(contents: Contents, period: int) -> list[str]:
    """Return each layer's type. Unless the file lists them, the last of each period is full."""
    settings = contents.settings
    pattern = settings.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(index + 1) % pattern for index in range(settings["block_count"])]
    return [_SLIDING if slides else FULL for slides in pattern]


def _gemma(contents: Contents, model_type: str, class_name: str, period: int) -> Config:
    settings, config = contents.settings, _shared(contents, model_type, class_name)
    local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 10000.0)}
    return config | {
        "layer_types": _layer_types(contents, period),
        "sliding_window": settings.get("attention.sliding_window", settings["context_length"]),
        "rope_parameters": {FULL: config["rope_parameters"], _SLIDING: local},
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
    }


def _gemma3(contents: Contents) -> Config:
    period = 6 if "attention.sliding_window" in contents.settings else 1
    config = _gemma(contents, "gemma3_text", "Gemma3", period)
    # No file states this. The 27B, which has 62 layers, alone differs.
    by_width = config["hidden_size"] // config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == 62
    return config | {"query_pre_attn_scalar": by_width if is_27b else config["head_dim"]}


def _gemma4(contents: Contents) -> Config:
    settings, tensors = contents.settings, contents.tensors
    config = _gemma(contents, "gemma4_text", "Gemma4", period=6)
    num_layers, kinds = config["num_hidden_layers"], config["layer_types"]
    kv_heads = np.broadcast_to(config["num_key_value_heads"], num_layers).tolist()
    widths = np.broadcast_to(config["intermediate_size"], num_layers).tolist()
    # The pairs of features that do not rotate have a huge factor.
    rotated = 0.25 if contents.rope_factors is None else np.mean(contents.rope_factors < 1e6)
    partial = {"rope_type": "proportional", "partial_rotary_factor": float(rotated)}
    config["rope_parameters"][FULL] |= partial
    full = kinds.index(FULL)
    if per_layer := tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = per_layer.shape[0]
    if settings.get("expert_count"):
        config |= _experts(contents, "num_experts", "top_k_experts")
        config |= {"enable_moe_block": True, "moe_intermediate_size": _expert_size(contents)}
    return config | {
        "head_dim": settings["attention.key_length_swa"],
        "global_head_dim": settings["attention.key_length"],
        "num_key_value_heads": kv_heads[kinds.index(_SLIDING)],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": not any(f"blk.{full}.attn_{n}.weight" in tensors for n in ("v", "qkv")),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
    }


def _gpt_oss(contents: Contents) -> Config:
    config = _shared(contents, "gpt_oss", "GptOss") | _experts(contents, "num_local_experts")
    if (rope := config["rope_parameters"])["rope_type"] == "yarn":
        rope.setdefault("truncate", False)  # Early files do not state it.
    return config | {
        "intermediate_size": _expert_size(contents),
        "sliding_window": contents.settings["attention.sliding_window"],
        "layer_types": _layer_types(contents, period=2),
    }


_BUILDERS: dict[str, Callable[[Contents], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda contents: _shared(contents, "qwen2", "Qwen2"),
    "qwen3": lambda contents: _shared(contents, "qwen3", "Qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
