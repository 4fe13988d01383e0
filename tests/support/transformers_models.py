"""Compares tiny random models, as transformers saves and runs them, with what the loader builds.

The long check is in tests/test_transformers_census.py.
"""

import copy
import dataclasses
import json
import re
from unittest import mock

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import MODEL_REMAPPING
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.initialization import no_init_weights

from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.loading import build_module
from tests.support.architectures import (
    FULL,
    ROPE,
    SHARED,
    SLIDING,
    WINDOW,
    architectures,
    config_for,
    each,
)
from tests.support.engine import prompt

TOKENS = [prompt(0, 40)]
TOLERANCE = 1e-3
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}

_TOWER = {
    **each(1, "depth num_hidden_layers conf_num_hidden_layers"),
    **each(32, "hidden_size intermediate_size embed_dim"),
    **each(2, "num_heads num_attention_heads num_key_value_heads"),
    "head_dim": 16,
    "out_hidden_size": 64,
}
# What transformers needs besides the config that mlx-lm's census uses. An ellipsis drops a key.
_CHANGES = {}
for names, changes in {
    "cohere cohere2 gemma gemma2 gemma3n gpt2 lfm2 lfm2_moe": {"tie_word_embeddings": True},
    "bailing_hybrid kimi_linear longcat_flash": {"num_key_value_heads": 4},
    "dbrx": {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}},
    "exaone4": {"layer_types": SHARED["layer_types"]},
    "gemma4_unified": {"hidden_size_per_layer_input": 0},
    "gpt2 gptj": {"n_inner": None},
    "gpt_neox": {"intermediate_size": 256},
    "granitemoehybrid": {"position_embedding_type": "rope"},
    "laguna mistral4": {"partial_rotary_factor": ...},
    "longcat_flash": {"head_dim": 8, "norm_topk_prob": False},
    "mimo_v2_flash": {
        "n_shared_experts": None,
        "swa_num_key_value_heads": 4,
        "layer_types": SHARED["layer_types"],
        "rope_parameters": {
            kind: ROPE | {"rope_theta": theta, "partial_rotary_factor": 0.5}
            for kind, theta in ((FULL, 1000.0), (SLIDING, 100.0))
        },
    },
    "mistral4": {"head_dim": ...},
    "olmo3": {"rope_parameters": dict.fromkeys((FULL, SLIDING), ROPE)},
    "solar_open": {"partial_rotary_factor": 1.0, "first_k_dense_replace": 0, "use_qk_norm": False},
    "gemma3n": {"num_kv_shared_layers": 0},  # transformers no longer saves those layers' weights.
    "kimi_linear": {"q_lora_rank": None},
    "olmo_hybrid": {"linear_num_key_heads": 4},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen2_moe": {"norm_topk_prob": False},
    "qwen2_vl qwen2_5_vl": {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
    "qwen2 qwen2_moe qwen3 qwen3_moe smollm3 dots1": {
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 2,
    },
}.items():
    for name in names.split():
        _CHANGES[name] = _CHANGES.get(name, {}) | changes


def _build(config):
    """Return transformers' model. Gemma 3n's towers need another library, so they are left out."""
    if config.model_type == "gemma3n":
        config = config.text_config
    is_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_text and config.get_text_config() is config:
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def shared_architectures():
    """Return the model types that both mlx-lm and transformers can generate text with."""
    mappings = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    known = {*architectures(), *MODEL_REMAPPING} & set(transformers.CONFIG_MAPPING.keys())
    return sorted(n for n in known if any(transformers.CONFIG_MAPPING[n] in m for m in mappings))


def _fields(config_class):
    return {field.name for field in dataclasses.fields(config_class)}


def tiny_config(name, **changes):
    """Return the config of mlx-lm's census, with small values for transformers' other fields."""
    config_class, given = transformers.CONFIG_MAPPING[name], config_for(name)
    usual = config_class()
    usual_text = usual.get_text_config()
    fields = _fields(usual_text)
    text = {key: SHARED[key] for key in fields & set(SHARED) - {"layer_types"}}
    text |= given.get("text_config", given)
    if "layer_types" not in fields:
        text.pop("layer_types", None)
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    text |= _CHANGES.get(name, {}) | changes | {"model_type": ..., "architectures": ...}
    text = {key: value for key, value in text.items() if value is not ...}
    if usual_text is usual:
        return config_class(**copy.deepcopy(text))
    sections = {"text_config": text | {"model_type": usual_text.model_type}}
    for key in set(config_class.sub_configs) - set(sections):
        if tower := getattr(usual, key):
            small = {field: _TOWER[field] for field in _fields(tower) & set(_TOWER)}
            sections[key] = tower.to_dict() | small
            if {"layer_types", "depths"} & set(
                sections[key]
            ):  # These have an entry for each layer.
                sections[key]["num_hidden_layers"] = tower.num_hidden_layers
    tied = text.get("tie_word_embeddings", False)
    return config_class(**copy.deepcopy(sections), tie_word_embeddings=tied)


def save(folder, name, **changes):
    """Save a model whose weights are large enough for a wrong position to change its logits.

    Returns its config and its weights.
    """
    torch.manual_seed(0)
    model = _build(config := tiny_config(name, **changes)).requires_grad_(False)
    for path, weight in model.named_parameters():
        if weight.ndim >= 2 and "A_log" not in path:
            weight.normal_(std=0.125)
        else:
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    config.save_pretrained(folder)
    if name in _LAYOUTS:
        stored = mx.load(file := str(folder / "model.safetensors"))
        mx.eval(stored)
        renamed = dict(_LAYOUTS[name](*item) for item in stored.items())
        mx.save_safetensors(file, {key: weight for key, weight in renamed.items() if key})
    saved = json.loads((folder / "config.json").read_text())
    if name == "exaone":
        saved |= {"num_layers": config.num_hidden_layers, "layer_norm_epsilon": config.rms_norm_eps}
    write_config(folder, saved)
    return saved, model.state_dict()


def _renaming(*pairs):
    def rename(name, weight):
        for pattern, replacement in pairs:
            name = re.sub(pattern, replacement, name)
        return name, weight

    return rename


def _gpt_oss_layout(name, weight):
    is_experts = name.endswith(("gate_up_proj", "down_proj"))
    return (f"{name}.weight", weight.swapaxes(1, 2)) if is_experts else (name, weight)


# These give a tensor the name and shape that it has in the architecture's published checkpoints.
_LAYOUTS = {
    "gpt_oss": _gpt_oss_layout,
    "gemma3n": _renaming((r"^model\.", "model.language_model.")),
    "kimi_k25": _renaming((r"model\.blocks", "model.layers"), (r".*mm_projector.*", "")),
    "kimi_linear": _renaming((r"block_sparse_moe(?=\.(gate|up|down)_proj)", "mlp")),
    "muse_glimmer": _renaming((r".*vision.*", "")),
    "olmo_hybrid": _renaming(
        (r"\.attention_layer_norm", ".input_layernorm"),
        (r"\.feedforward_layer_norm", ".post_attention_layernorm"),
    ),
}


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


def with_text(config, **keys):
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | keys}
    return config | keys


def scaled(config, scaling):
    """Return the config with the scaling in `rope_parameters`, where transformers 5 keeps it."""
    rope = config.get("text_config", config).get("rope_parameters") or {}
    kept = ("rope_theta", "partial_rotary_factor", "mrope_")
    if "llama_4_scaling_beta" in rope:
        kept += ("llama_4", "original_max")

    def changed(part):
        return {key: value for key, value in part.items() if key.startswith(kept)} | scaling

    rope = rope | {FULL: changed(rope[FULL])} if FULL in rope else changed(rope)
    return with_text(config, rope_parameters=rope)


def their_logits(folder, weights):
    with no_init_weights():
        model = _build(transformers.AutoConfig.from_pretrained(folder))
    model.load_state_dict(weights)
    with torch.no_grad():
        return model(input_ids=torch.tensor(TOKENS), use_cache=False).logits.numpy()


def our_logits(folder, overrides=None):
    checkpoint, length = open_checkpoint(folder), len(TOKENS[0])
    return _logits(build_module(checkpoint, mx.float32, overrides, max_model_len=length))


def mlx_lm_logits(folder):
    """Return the logits of mlx-lm's own model, given the config's keys under the names it reads."""
    with mock.patch("metal_plugin.models.loading.follow_config"):
        return our_logits(folder)


def _logits(module):
    return np.array(module(mx.array(TOKENS), cache=make_prompt_cache(module)))


def error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


def longrope(config, original):
    """Return a LongRoPE with a factor for each pair of features that the model rotates."""
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or {}
    share = rope.get(FULL, rope).get("partial_rotary_factor", 1)
    count = int(text.get("qk_rope_head_dim") or text.get("head_dim", 16) * share) // 2
    return {
        "rope_type": "longrope",
        "factor": 4.0,
        "original_max_position_embeddings": original,
        "short_factor": np.linspace(1, 2, count).tolist(),
        "long_factor": np.linspace(1, 8, count).tolist(),
    }
