"""Tells from its `config.json` what a checkpoint is for, without importing any model's library."""

import re
from enum import StrEnum
from typing import Any

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta", "modernbert")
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
