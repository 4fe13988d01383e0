"""Writes transformers' models as GGUF files, in the layout that llama.cpp gives them.

tests/gguf/test_llama_cpp.py checks the reader against files from that program's own converter.
"""

import re
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from tests.gguf.families import FULL, SLIDING, original

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "gemma4_moe": "gemma4",
    "gpt_oss": "gpt-oss",
}
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
_NAMES = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"(\.sinks|\.layer_scalar)$": r"\1.weight",
    r"^model\.layers(\.\d+)\.router\.scale$": r"blk\1.ffn_gate_inp.scale",
    r"^model\.layers(\.\d+)\.router\.per_expert_scale$": r"blk\1.ffn_down_exps.scale",
    r"^model\.layers(\.\d+).*\.experts\.(\w+)_proj$": r"blk\1.ffn_\2_exps.weight",
    r"^model\.layers(\.\d+).*\.experts\.(\w+)_proj_bias$": r"blk\1.ffn_\2_exps.bias",
}


@dataclass
class File:
    """What a GGUF file is to hold. Matrices are written in `kind`, unless `kinds` has another."""

    metadata: dict
    tensors: dict
    kind: Type = Type.F32
    kinds: dict = field(default_factory=dict)

    def kind_of(self, name):
        shape = self.tensors[name].shape
        is_matrix = len(shape) > 1 and name.endswith("weight") and not shape[-1] % 32
        is_rounded = is_matrix and "ffn_gate_inp" not in name
        return self.kinds.get(name, self.kind if is_rounded else Type.F32)

    def write(self, path, max_tensors=0):
        """Return the path of the file, or with `max_tensors` in each, that of the first part."""
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = dict(self.metadata)
        writer = gguf.GGUFWriter(
            path, metadata.pop("general.architecture"), split_max_tensors=max_tensors
        )
        for key, value in metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            kind = self.kinds.get(name) if values.dtype == np.uint8 else self.kind_of(name)
            data = values if values.dtype == np.uint8 else gguf.quantize(values, kind)
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def tiny(family, kind=Type.F32, **changes):
    """Return a file's contents, and transformers' model with its weights rounded as they are."""
    model, architecture = original(family, **changes), ARCHITECTURES.get(family, family)
    config, weights = model.config.to_dict(), model.state_dict()
    if config["tie_word_embeddings"]:
        del weights["lm_head.weight"]
    settings, extra = settings_of(architecture, config)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": architecture} | vocabulary(config["vocab_size"])
    metadata["tokenizer.ggml.pre"] = "qwen35" if architecture.startswith("qwen35") else "qwen2"
    file = File(metadata, extra, kind)
    by_name = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
    name_map = gguf.get_tensor_name_map(by_name[architecture], config["num_hidden_layers"])
    for path, weight in weights.items():
        name = path
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        name = name_map.get_name(name, (".weight", ".bias")) or name
        if architecture == "gpt-oss" and name.endswith("_exps.weight"):
            weight = weight.mT  # This is a view, so the model is rounded through it.
        file.tensors[name] = _stored(architecture, config, path, weight).numpy().copy()
        if (rounding := file.kind_of(name)) != Type.F32:
            rounded = gguf.dequantize(gguf.quantize(weight.numpy(), rounding), rounding)
            weight.copy_(torch.from_numpy(rounded))
    for name in [name for name in file.tensors if "gate_up" in name and architecture != "gemma4"]:
        both = file.tensors.pop(name)
        halves = (both[:, ::2], both[:, 1::2]) if family == "gpt_oss" else np.split(both, 2, 1)
        for part, half in zip(("gate", "up"), halves, strict=True):
            file.tensors[name.replace("gate_up", part)] = half.copy()
    return file, model


def vocabulary(size):
    """One token for each byte, a merge, two control tokens, and padding."""
    tokens = [*sorted(ByteLevel.alphabet()), "hi", "<|im_start|>", "<|im_end|>"]
    kinds = [1] * 257 + [3, 3] + [5] * (size - len(tokens))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{i}]" for i in range(len(tokens), size)],
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": ["h i"],
        "tokenizer.ggml.eos_token_id": 258,
        "tokenizer.chat_template": TEMPLATE,
    }


def settings_of(architecture, config):
    """Return the architecture's metadata, and any tensor of RoPE factors."""
    settings = {
        key: config[name]
        for key, names in _SETTINGS.items()
        for name in names.split()
        if config.get(name) is not None
    }
    ropes, head_dim, factors = config["rope_parameters"], config.get("head_dim"), None
    rope = ropes.get(FULL, ropes)
    if SLIDING in ropes:
        settings["rope.freq_base_swa"] = ropes[SLIDING]["rope_theta"]
    if rope["rope_type"] in ("linear", "yarn"):
        settings["rope.scaling.type"] = rope["rope_type"]
    elif rope["rope_type"] == "llama3":
        wavelengths = 2 * np.pi * rope["rope_theta"] ** np.linspace(0, 1, head_dim // 2, False)
        kept = np.clip((rope["original_max_position_embeddings"] / wavelengths - 1) / 3, 0, 1)
        factors, rope = 1 / (kept + (1 - kept) / rope["factor"]), {"rope_theta": rope["rope_theta"]}
    settings |= {key: rope[name] for key, name in _ROPE.items() if name in rope}
    if architecture.startswith("qwen35"):
        settings["ssm.inner_size"] = (
            config["linear_value_head_dim"] * settings["ssm.time_step_rank"]
        )
        settings["rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
        settings["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if architecture == "gemma4":
        slides, width = [kind == SLIDING for kind in config["layer_types"]], config["hidden_size"]
        full_heads = 1 if config["attention_k_eq_v"] else 2
        settings["attention.sliding_window_pattern"] = slides
        settings["attention.head_count_kv"] = [2 if each else full_heads for each in slides]
        settings |= {"attention.key_length": 64, "attention.key_length_swa": 32}
        if config["use_double_wide_mlp"]:
            settings["feed_forward_length"] = [width] * 4 + [2 * width] * 2
        factors = np.repeat([1, 1e30], [8, 24])
    return settings, {} if factors is None else {"rope_freqs.weight": factors.astype(np.float32)}


def _stored(architecture, config, path, weight):
    if architecture in ("llama", "mistral3") and re.search(r"[qk]_proj", path):
        head_dim = config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]
        return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if "linear_attn" in path:
        return weight if "norm" in path else _tiled(config["linear_num_key_heads"], path, weight)
    is_shifted = architecture.startswith(("gemma3", "qwen35")) and path.endswith("norm.weight")
    return weight + 1 if is_shifted else weight


def _tiled(num_key_heads, path, weight):
    """Take the first value head of each key head, then the second, and so on."""
    axis = int("out_proj" in path)
    rows = (-weight.exp() if "A_log" in path else weight.squeeze()).movedim(axis, 0)
    start = 2 * num_key_heads * 32 if re.search("qkv|conv1d", path) else 0
    values = rows[start:].unflatten(0, (num_key_heads, 4, -1)).transpose(0, 1).flatten(0, 2)
    return torch.cat([rows[:start], values]).movedim(0, axis)
