"""Tells from its config what a checkpoint is for, without importing any model's library."""

import re
from enum import StrEnum
from typing import Any

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta", "modernbert")
GGUF_ARCHITECTURES = (
    *("llama", "mistral3", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe"),
    *("gemma3", "gemma4", "gpt-oss"),
)
_DRAFTER_NAME = re.compile(r"dflash|dspark|eagle3|_(mtp|assistant)\b", re.IGNORECASE)
_DRAFTER_KEYS = {"dflash_config", "draft_vocab_size", "markov_rank", "speculators_model_type"}
# vLLM takes an architecture with one of these endings for a text generator.
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "ChatModel", "LMHeadModel", "GLMModel")


class Kind(StrEnum):
    CHAT = "chat"
    EMBEDDING = "embedding"
    RERANKING = "reranking"
    CLASSIFICATION = "classification"
    SPEECH = "speech"


def is_drafter(config: dict[str, Any]) -> bool:
    names = f"{config.get('model_type')} {config.get('architectures')}"
    return bool(_DRAFTER_NAME.search(names) or _DRAFTER_KEYS & config.keys())


def kind_of(config: dict[str, Any], pools: bool) -> Kind | None:
    """Return what vLLM would serve a checkpoint as, or None if it is no model of these kinds.

    `pools` says that its sentence-transformers files or its flags ask for pooling.
    """
    model_type = config.get("model_type")
    architecture = (config.get("architectures") or ["ForCausalLM"])[0]
    if model_type == "whisper":
        return Kind.SPEECH
    if config.get("is_encoder_decoder"):
        return None
    if architecture.endswith("ForSequenceClassification"):
        num_labels = config.get("num_labels") or len(config.get("id2label") or ())
        has_one_score = num_labels == 1 or config.get("method") == "from_2_way_softmax"
        return Kind.RERANKING if has_one_score else Kind.CLASSIFICATION
    if architecture.endswith(("ForTokenClassification", "RewardModel")):
        return Kind.CLASSIFICATION
    if pools or model_type in ENCODER_TYPES:
        return None if "QuestionAnswering" in architecture else Kind.EMBEDDING
    if architecture.endswith(_GENERATORS):
        return Kind.CHAT
    # A model of images or sounds has no vocabulary of its own.
    return Kind.EMBEDDING if architecture.endswith("Model") and "vocab_size" in config else None


def why_not_served(metadata: dict[str, Any]) -> str | None:
    """Return why a GGUF file with this metadata is refused, to follow its name, or None."""
    architecture = metadata.get("general.architecture")
    if architecture == "clip" or metadata.get("general.type") == "mmproj":
        return "is a vision projector. Serve the model's own file, which runs without images."
    if (kind := metadata.get("general.type", "model")) != "model":
        return f"is of the type {kind!r}, and only models are read from GGUF."
    fix = "Serve the model's MLX or safetensors release."
    if architecture not in (*GGUF_ARCHITECTURES, "gptoss"):  # The last is Ollama's spelling.
        return (
            f"has the architecture {architecture!r}, and from GGUF metal-plugin serves only "
            f"{', '.join(GGUF_ARCHITECTURES)}. {fix}"
        )
    is_causal = metadata.get(f"{architecture}.attention.causal", True)
    if metadata.get(f"{architecture}.pooling_type") or not is_causal:
        return f"is a model for embedding or reranking, which are not read from GGUF. {fix}"
    if any(key.startswith("prism.hadamard.") for key in metadata):
        return f"has weights that were rotated for a Hadamard transform. {fix}"
    return None
