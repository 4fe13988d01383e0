"""Gives the files that Ollama's own converter wrote the names and settings of llama.cpp's."""

import re

from metal_plugin.models.gguf.header import Metadata, Tensor, UnusableFile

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
# These are numbers of layers. The larger sizes have a RoPE scaling, which Ollama's files leave out.
_GEMMA3_1B, _GEMMA3_SCALED = 26, (34, 48, 62)
# Ollama keeps its own template in another language. This format has no turn for a system prompt,
# which goes at the start of the first user's turn.
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}"
    "{{ '<start_of_turn>model\\n' if turn.role == 'assistant' else '<start_of_turn>user\\n' }}"
    "{% endif %}"
    "{{ turn.content | trim }}{{ '\\n\\n' if turn.role == 'system' else '<end_of_turn>\\n' }}"
    "{% endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt }}"
)
_OF_A_TOWER = re.compile(r"[\w-]+\.(vision|audio|mm)\.")


def standardize(
    metadata: Metadata, tensors: dict[str, Tensor]
) -> tuple[Metadata, dict[str, Tensor]]:
    """Return a file's metadata and tensors as llama.cpp's converter would have written them."""
    metadata = {_renamed(key, _KEYS): value for key, value in metadata.items()}
    names, architecture = _TENSORS, metadata["general.architecture"]
    if architecture == "gptoss":
        if joined := tensors.get("blk.0.ffn_gate_up_exps.weight"):  # Its rows are interleaved.
            raise UnusableFile(
                f"{joined.file} is an early build of Ollama's. Pull the model again."
            )
        names = names | _GPT_OSS_TENSORS
        metadata = {"gpt-oss.rope.scaling.type": "yarn"} | metadata
        metadata |= {"general.architecture": "gpt-oss", "tokenizer.ggml.pre": "gpt-4o"}
    elif architecture == "gemma4":
        metadata |= {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.add_bos_token": True}
    elif architecture == "gemma3":
        metadata = _gemma3(metadata)
    metadata = {key: value for key, value in metadata.items() if not _OF_A_TOWER.match(key)}
    # It can list tokens for images, which the embeddings lack.
    if embeddings := tensors.get("token_embd.weight"):
        for key in metadata.keys() & {f"tokenizer.ggml.{k}" for k in ("tokens", "scores")}:
            metadata[key] = metadata[key][: embeddings.shape[0]]
    return metadata, {_renamed(name, names): tensor for name, tensor in tensors.items()}


def _gemma3(metadata: Metadata) -> Metadata:
    defaults: Metadata = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": 1e6,
        "tokenizer.ggml.add_space_prefix": False,
    }
    num_layers = metadata.get("gemma3.block_count")
    if num_layers == _GEMMA3_1B:  # It was trained with no cap, and Ollama's file states one.
        metadata = metadata | {"gemma3.final_logit_softcapping": 0}
    if _GEMMA3_KEYS & metadata.keys() or defaults.keys() - metadata.keys():
        defaults["tokenizer.chat_template"] = _GEMMA3_TEMPLATE
        if num_layers in _GEMMA3_SCALED:
            defaults |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    return defaults | metadata


def _renamed(name: str, replacements: dict[str, str]) -> str:
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name
