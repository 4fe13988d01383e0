"""What llama.cpp assumes about vocabularies by their names, which GGUF files do not spell out."""

from typing import Any

# These are the values of `tokenizer.ggml.model`.
BYTE_LEVEL, SENTENCEPIECE = "gpt2", "llama"
KINDS = (BYTE_LEVEL, SENTENCEPIECE, "gemma4")

# These are values of `tokenizer.ggml.pre`. The first split text as GPT-2 does, after taking out
# each digit.
DIGIT_SPLITS = ("smollm", "starcoder", "refact")
PLAIN_SPLITS = ("gpt-2", *DIGIT_SPLITS)
# With these a word of the vocabulary is never merged from parts, and a text starts with BOS.
WHOLE_WORD_SPLITS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "midm-2.0", "tekken")
# For these architectures transformers loads the family's own class, whatever a folder says. That
# class has its own way to split text, and normalizes it to NFC as the model's makers did.
ONLY_SPLITS = {
    "qwen2": ("qwen2", "deepseek-r1-qwen"),
    **dict.fromkeys(("qwen35", "qwen35moe"), ("qwen35",)),
}
_ALIASES = {"pixtral": "tekken"}
# Early files, and Ollama's, name no pre-tokenizer.
_SPLIT_BY_ARCHITECTURE = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    "gpt-oss": "gpt-4o",
    "mistral3": "tekken",
}

# A file has room for only some of the ids that end a reply. A special token with one of these texts
# ends it too.
END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)


def pre_tokenizer_name(metadata: dict[str, Any]) -> str:
    """Return the name of the way in which a byte-level vocabulary splits text."""
    if metadata.get("tokenizer.ggml.model") != BYTE_LEVEL:
        return "default"
    if (name := metadata.get("tokenizer.ggml.pre", "default")) != "default":
        return _ALIASES.get(name, name)
    is_llama3 = "<|eot_id|>" in metadata.get("tokenizer.ggml.tokens", ())
    usual = "llama-bpe" if is_llama3 else name
    return _SPLIT_BY_ARCHITECTURE.get(metadata["general.architecture"], usual)
