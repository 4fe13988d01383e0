"""Gives the files that Ollama's own converter wrote the names and settings of llama.cpp's."""

import re

from metal_plugin.models.gguf.header import Metadata, Tensor

_KEYS = {
    r"^gptoss\.": "gpt-oss.",
    r"\.rope\.global\.freq_base$": ".rope.freq_base",
    r"\.rope\.local\.freq_base$": ".rope.freq_base_swa",
    r"\.rope\.scaling\.(beta_fast|beta_slow)$": r".rope.scaling.yarn_\1",
    r"\.rope\.scaling\.mscale_all_dim$": ".rope.scaling.yarn_log_multiplier",
    r"\.rope\.scaling_beta$": ".attention.temperature_scale",
}
_TENSORS = {
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
}
_GPT_OSS_TENSORS = {r"\.ffn_norm\.": ".post_attention_norm."}
_GEMMA3_KEYS = {"tokenizer.ggml.add_padding_token", "gemma3.mm.tokens_per_image"}


def standardize(
    metadata: Metadata, tensors: dict[str, Tensor]
) -> tuple[Metadata, dict[str, Tensor]]:
    """Return a file's metadata and tensors as llama.cpp's converter would have written them."""
    metadata = {_renamed(key, _KEYS): value for key, value in metadata.items()}
    names, architecture = _TENSORS, metadata["general.architecture"]
    if architecture == "gptoss":
        names = names | _GPT_OSS_TENSORS
        metadata = {"gpt-oss.rope.scaling.type": "yarn"} | metadata
        metadata |= {"general.architecture": "gpt-oss", "tokenizer.ggml.pre": "gpt-4o"}
    elif architecture == "gemma4":
        metadata["tokenizer.ggml.model"] = "gemma4"
    elif architecture == "gemma3":
        metadata = _gemma3_defaults(metadata) | metadata
    # It can list tokens for images, which the embeddings lack.
    if embeddings := tensors.get("token_embd.weight"):
        for key in metadata.keys() & {f"tokenizer.ggml.{k}" for k in ("tokens", "scores")}:
            metadata[key] = metadata[key][: embeddings.shape[0]]
    return metadata, {_renamed(name, names): tensor for name, tensor in tensors.items()}


def _gemma3_defaults(metadata: Metadata) -> Metadata:
    defaults: Metadata = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": 1e6,
        "tokenizer.ggml.add_space_prefix": False,
    }
    is_ollamas = _GEMMA3_KEYS & metadata.keys() or defaults.keys() - metadata.keys()
    # Every size with this context was trained with a scaling, which Ollama's files leave out.
    if is_ollamas and metadata.get("gemma3.context_length", 0) >= 131072:
        defaults |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    return defaults


def _renamed(name: str, replacements: dict[str, str]) -> str:
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name
