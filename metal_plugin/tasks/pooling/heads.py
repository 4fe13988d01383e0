"""What lies between a model's hidden state and its answer: a classifier, or Dense modules."""

from enum import Enum
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from vllm.config import ModelConfig
from vllm.tokenizers.registry import cached_tokenizer_from_config

import shim_torch
from metal_plugin.hooks import Weights
from metal_plugin.models.vlm import load_part
from metal_plugin.tasks.pooling.decoders import vocabulary_rows
from metal_plugin.tasks.pooling.encoders import encoder_source, is_encoder
from metal_plugin.tasks.pooling.sentences import dense_layers

REWARD_LABELS = {"Qwen2ForRewardModel": 1, "Qwen2ForProcessRewardModel": 2}


class Kind(Enum):
    """With the tasks that vLLM may ask of it."""

    EMBEDDING = ("embed", "token_embed")
    POOLED_CLASSES = ("classify",)  # An encoder's head is trained on one vector for a text.
    CLASSES = ("classify", "token_classify")
    TOKEN_CLASSES = ("token_classify",)


def kind_of(model: ModelConfig) -> Kind:
    name = model.architecture
    if name in REWARD_LABELS:
        return Kind.TOKEN_CLASSES
    if model.convert_type == "embed":
        return Kind.EMBEDDING
    if name.endswith("ForTokenClassification"):
        return Kind.TOKEN_CLASSES
    if name.endswith("ForSequenceClassification") or model.convert_type == "classify":
        return Kind.POOLED_CLASSES if is_encoder(model.hf_config.checkpoint) else Kind.CLASSES
    return Kind.EMBEDDING


class Head(nn.Module):
    """Runs its parts in order. They are named as in the checkpoint."""

    def __init__(self, **parts: nn.Module | list[nn.Module]) -> None:
        super().__init__()
        dict.update(self, parts)

    def __call__(self, x: mx.array) -> mx.array:
        for part in self.values():
            for layer in part if isinstance(part, list) else [part]:
                x = layer(x[:, None]).flatten(1)  # Some take the first token of a sequence.
        return x


def load_head(stored: Weights, config: dict[str, Any], model: ModelConfig) -> Head:
    kind, width = kind_of(model), model.get_hidden_size()
    labels = REWARD_LABELS.get(model.architecture, model.hf_config.num_labels)
    if kind is Kind.EMBEDDING:
        layers, weights = dense_layers(model)
        head, stored = Head(dense=layers), {f"dense.{k}": v for k, v in weights.items()}
    elif is_encoder(config):
        head = _encoder_head(config, kind, labels)
    elif model.architecture in REWARD_LABELS:
        head = Head(score=[nn.Linear(width, width), nn.ReLU(), nn.Linear(width, labels)])
    else:
        if tokens := label_tokens(model):
            rows = vocabulary_rows(stored, config, tokens)
            stored = {"score.weight": rows if labels == len(tokens) else rows[1:] - rows[:1]}
        head = Head(score=nn.Linear(width, labels, bias="score.bias" in stored))
    renamed = {name.removeprefix("bert."): weight for name, weight in stored.items()}
    own = {name: weight for name, weight in renamed.items() if name.partition(".")[0] in head}
    try:
        load_part(head, own, config, shim_torch.mlx_dtype(model.head_dtype))
    except ValueError as error:
        raise ValueError(
            f"{model.model} lacks the head that {model.architecture} needs for "
            f"{kind.value[0]}: {error} Check its architectures and labels, or --convert."
        ) from None
    return head


def label_tokens(model: ModelConfig) -> list[int]:
    """The tokens whose logits --hf-overrides makes a language model's classes."""
    if not (words := getattr(model.hf_config, "classifier_from_token", None)):
        return []
    tokenizer = cached_tokenizer_from_config(model)
    vocabulary = tokenizer.get_vocab() if tokenizer else {}
    if unknown := [word for word in words if word not in vocabulary]:
        raise ValueError(
            f"classifier_from_token names {unknown}, which the tokenizer lacks. Name single "
            "tokens as its vocabulary spells them, and leave out --skip-tokenizer-init."
        )
    return [vocabulary[word] for word in words]


def _encoder_head(config: dict[str, Any], kind: Kind, labels: int) -> Head:
    source, settings = encoder_source(config | {"num_labels": labels})
    classifier = nn.Linear(settings.hidden_size, labels)
    if config["model_type"] == "modernbert":
        head = source.ModernBertPredictionHead(settings)
        head.act = nn.GELU()  # mlx-vlm approximates it, and transformers does not.
        return Head(head=head, classifier=classifier)
    if kind is Kind.TOKEN_CLASSES:
        return Head(classifier=classifier)
    if config["model_type"] == "bert":
        return Head(pooler=source.BertPooler(settings), classifier=classifier)
    return Head(classifier=source.RobertaClassificationHead(settings))
