"""A tiny random model of each family that is read from GGUF, as transformers runs it."""

import copy

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models.cache import make_prompt_cache
from transformers import AutoConfig, AutoModelForCausalLM

from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.gguf.folder import generated_folder
from metal_plugin.models.gguf.names import complete_parts
from metal_plugin.models.gguf.source import Source
from metal_plugin.models.loading import build_module, read_weights

SLIDING, FULL = "sliding_attention", "full_attention"
_ROPE = {"rope_type": "default", "rope_theta": 1000.0}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LOCAL = _ROPE | {"rope_theta": 100.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_HYBRID = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
_GEMMA = {"sliding_window": 8, "tie_word_embeddings": True, "num_hidden_layers": 6}
_GEMMA4 = _GEMMA | {
    "global_head_dim": 64,
    "layer_types": [SLIDING, FULL] * 3,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        FULL: _ROPE | {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        SLIDING: _LOCAL,
    },
}
# Each has transformers' model_type, and its settings. An ellipsis stands for the model's width.
FAMILIES = {
    "llama": (
        "llama",
        {"rope_parameters": _ROPE | _LLAMA3 | {"original_max_position_embeddings": 64}},
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", _LOCAL_EXPERTS | {"head_dim": None}),
    "ministral3": (
        "ministral3",
        {
            "rope_parameters": _YARN
            | {"factor": 64.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.5}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
        },
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "head_dim": None}),
    "qwen3": ("qwen3", {"rope_parameters": _YARN, "head_dim": 64}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"moe_intermediate_size": ..., "norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", _HYBRID),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _HYBRID
        | _EXPERTS
        | dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), ...),
    ),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "query_pre_attn_scalar": 32,
            "rope_parameters": {
                FULL: _ROPE | {"rope_type": "linear", "factor": 8.0},
                SLIDING: _LOCAL,
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32},
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": ...},
    ),
    "gpt_oss": (
        "gpt_oss",
        _LOCAL_EXPERTS | {"sliding_window": 8, "rope_parameters": _YARN | {"truncate": False}},
    ),
}


def original(family, width=64, vocab_size=288, **changes):
    """Return a model whose weights are large enough for any mix-up to change its logits."""
    model_type, settings = FAMILIES[family]
    settings = {
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        "rope_parameters": _ROPE,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
        **({"vocab_size_per_layer_input": vocab_size} if "gemma4" in family else {}),
        **{key: width if value is ... else value for key, value in settings.items()},
        **changes,
    }
    if settings["head_dim"] is None:
        del settings["head_dim"]
    config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for path, weight in model.requires_grad_(False).state_dict().items():
        if "A_log" in path or "dt_bias" in path:  # A slow decay lets old tokens count.
            weight.normal_(-2, 0.3)
        elif weight.ndim < 2:
            weight.add_(0.2 * torch.randn_like(weight))
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        if "gemma4" in family and "q_norm" in path:  # Nothing else scales its scores down.
            weight.mul_(0.2)
    return model.eval()


def their_logits(model, token_ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0].numpy()


def folder_of(file, needs_tokenizer=False):
    return generated_folder(Source(list(map(str, complete_parts(file)))), needs_tokenizer, {})


def load(file, dtype=mx.float32):
    module = build_module(open_checkpoint(folder_of(file)), dtype)
    read_weights(module, progress=False)
    return module


def our_logits(file, token_ids, dtype=mx.float32):
    module = load(file, dtype)
    logits = module(mx.array([token_ids]), cache=make_prompt_cache(module))
    return np.array(logits[0].astype(mx.float32))


def error(actual, expected):
    """Return the RMS error of the median row, as a share of the logits' spread.

    Rounding can send a few tokens to other experts.
    """
    return float(np.median(np.sqrt(np.mean((actual - expected) ** 2, -1))) / expected.std())


def divergence(actual, expected):
    """Return the mean KL divergence of the distributions that two sets of logits give."""
    ours, theirs = (torch.tensor(each).double().log_softmax(-1) for each in (actual, expected))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())
