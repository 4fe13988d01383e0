"""What lies between a model's hidden state and its answer: a classifier, or Dense modules."""

import re
from collections.abc import Mapping
from enum import Enum

import mlx.core as mx
import mlx.nn as nn
from vllm.config import ModelConfig
from vllm.tokenizers.registry import cached_tokenizer_from_config

import shim_torch
from metal_plugin.features.pooling.sentence_transformers import dense_layers
from metal_plugin.hooks import Weights
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.configs import Config
from metal_plugin.models.families.encoders import classifier_parts, is_encoder, without_model_prefix
from metal_plugin.models.families.rewards import REWARD_LABELS, reward_head
from metal_plugin.models.hf_config import checkpoint_config, saved_config
from metal_plugin.models.loading import assign_weights

_DECODER_HEAD = re.compile(r"score\.|lm_head\.|embed_tokens\.")  # A head is made from these.


class HeadKind(Enum):
    """What a model's head gives. Each value lists vLLM's tasks that such a head can serve."""

    EMBEDDING = ("embed", "token_embed")
    POOLED_CLASSES = ("classify",)  # An encoder's classifier is trained on one vector for a text.
    CLASSES = ("classify", "token_classify")
    TOKEN_CLASSES = ("token_classify",)


def head_kind(model_config: ModelConfig) -> HeadKind:
    architecture = model_config.architecture
    if architecture in REWARD_LABELS:
        return HeadKind.TOKEN_CLASSES
    if model_config.convert_type == "embed":
        return HeadKind.EMBEDDING
    if architecture.endswith("ForTokenClassification"):
        return HeadKind.TOKEN_CLASSES
    if (
        architecture.endswith("ForSequenceClassification")
        or model_config.convert_type == "classify"
    ):
        return (
            HeadKind.POOLED_CLASSES if is_encoder(saved_config(model_config)) else HeadKind.CLASSES
        )
    return HeadKind.EMBEDDING


class Head(nn.Module):
    """Runs its parts in order, on [num_vectors, hidden_size]. They have the checkpoint's names."""

    def __init__(self, parts: Mapping[str, nn.Module | list[nn.Module]]) -> None:
        super().__init__()
        dict.update(self, parts)

    def __call__(self, x: mx.array) -> mx.array:
        for part in self.values():
            for layer in part if isinstance(part, list) else [part]:
                # Some parts expect sequences, and take the first token of each.
                x = layer(x[:, None]).flatten(1)
        return x


def load_head(checkpoint: Checkpoint, model_config: ModelConfig) -> Head:
    """Return the model's head, with lazy weights from the checkpoint."""
    config, kind = checkpoint_config(model_config), head_kind(model_config)
    architecture, hidden_size = model_config.architecture, model_config.get_hidden_size()
    num_labels = REWARD_LABELS.get(architecture, model_config.hf_config.num_labels)
    if kind is HeadKind.EMBEDDING:
        layers, weights = dense_layers(model_config)
        head, stored = Head({"dense": layers}), {f"dense.{k}": v for k, v in weights.items()}
    elif is_encoder(config):
        head = Head(classifier_parts(config, num_labels, per_token=kind is HeadKind.TOKEN_CLASSES))
        stored = without_model_prefix(checkpoint.weights())
    elif architecture in REWARD_LABELS:
        head = Head({"score": reward_head(hidden_size, num_labels)})
        stored = checkpoint.weights(_DECODER_HEAD)
    else:
        stored = checkpoint.weights(_DECODER_HEAD)
        if token_ids := label_token_ids(model_config):
            rows = _lm_head_rows(stored, config, token_ids)
            # With one label for two tokens, the score is the difference of their logits.
            stored = {"score.weight": rows if num_labels == len(token_ids) else rows[1:] - rows[:1]}
        head = Head({"score": nn.Linear(hidden_size, num_labels, bias="score.bias" in stored)})
    weights = {name: weight for name, weight in stored.items() if name.partition(".")[0] in head}
    try:
        assign_weights(head, weights, config, shim_torch.mlx_dtype(model_config.head_dtype))
    except ValueError as error:
        raise ValueError(
            f"{model_config.model} lacks the head that {architecture} needs for "
            f"{kind.value[0]}: {error} Check its architectures and labels, or --convert."
        ) from None
    return head


def label_token_ids(model_config: ModelConfig) -> list[int]:
    """Return the tokens that `classifier_from_token` names, whose logits become the classes."""
    if not (words := getattr(model_config.hf_config, "classifier_from_token", None)):
        return []
    tokenizer = cached_tokenizer_from_config(model_config)
    vocabulary = tokenizer.get_vocab() if tokenizer else {}
    if unknown := [word for word in words if word not in vocabulary]:
        raise ValueError(
            f"classifier_from_token names {unknown}, which the tokenizer lacks. Name single "
            "tokens as its vocabulary spells them, and leave out --skip-tokenizer-init."
        )
    return [vocabulary[word] for word in words]


def _lm_head_rows(stored: Weights, config: Config, token_ids: list[int]) -> mx.array:
    """Return the vocabulary head's weights for these tokens, as [num_tokens, hidden_size]."""
    tied = (config | (config.get("text_config") or {})).get("tie_word_embeddings")
    wanted = {True: ["embed_tokens"], False: ["lm_head"], None: ["lm_head", "embed_tokens"]}[tied]
    names = [name for part in wanted for name in stored if name.endswith(f"{part}.weight")]
    if not names or stored[names[0]].itemsize == 1:
        raise ValueError(
            f"classifier_from_token needs the checkpoint's {wanted[0]}, in floats or as MLX "
            "quantizes it. Serve the model's original release."
        )
    path, rows = names[0].removesuffix(".weight"), mx.array(token_ids)
    weight = stored[names[0]][rows]
    if f"{path}.scales" not in stored:
        return weight.astype(mx.float32)
    biases = stored[f"{path}.biases"][rows] if f"{path}.biases" in stored else None
    settings = config["quantization"].get(path, config["quantization"])
    chosen = {key: settings[key] for key in ("group_size", "bits", "mode") if key in settings}
    return mx.dequantize(weight, stored[f"{path}.scales"][rows], biases, **chosen).astype(
        mx.float32
    )
