"""The encoders that are served, from mlx-vlm: BERT, RoBERTa, XLM-RoBERTa and ModernBERT."""

import re
from functools import partial
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from metal_plugin import upstream
from metal_plugin.hooks import Weights
from metal_plugin.models.configs import Config
from metal_plugin.models.loading import assign_weights
from metal_plugin.models.rope_config import is_scaled, rope_parameters
from metal_plugin.models.vlm import import_vlm

ENCODER_NAMES = "BERT, RoBERTa, XLM-RoBERTa or ModernBERT"
# These are the architectures whose heads are served. Our parser gives the last name to a config
# that names none.
ENCODER_ARCHITECTURES = re.compile(
    r"(Bert|ModernBert|(XLM)?Roberta)(Model|ForMaskedLM|For(Sequence|Token)Classification)"
    r"|MLXForCausalLM"
)
# For each model_type, the name of mlx-vlm's package.
_PACKAGES = {
    "bert": "bert",
    "roberta": "xlm_roberta",
    "xlm-roberta": "xlm_roberta",
    "modernbert": "modernbert",
}
_MASK_BYTES = 16


def is_encoder(config: Config) -> bool:
    return config.get("model_type") in _PACKAGES


def check_encoder(config: Config) -> None:
    """Refuse the settings that mlx-vlm's module would ignore."""
    _source_and_args(config)


def max_positions(config: Config) -> int:
    """Return the longest input. RoBERTa's table also holds the positions up to its padding id."""
    skipped = config.get("pad_token_id", 1) + 1 if "roberta" in config["model_type"] else 0
    return config["max_position_embeddings"] - skipped


def classifier_pooling_type(config: Config) -> str | None:
    """Return how the classifier was trained to pool, in the models whose config says so."""
    if config["model_type"] != "modernbert":
        return None
    return _source_and_args(config)[1].classifier_pooling.upper()


def mask_bytes(config: Config) -> int:
    """Return the bytes that the model's attention masks take for each pair of tokens."""
    return _MASK_BYTES if config["model_type"] == "modernbert" else 0


def sketch_encoder(config: Config) -> nn.Module:
    """Return the encoder without its head, with lazy random weights."""
    source, args = _source_and_args(config)
    module = source.Model(args)
    if config["model_type"] == "modernbert":
        upstream.set_encoder_masks(module, partial(_modernbert_masks, args.local_attention // 2))
        for layer in module.layers:
            layer.mlp.act = nn.GELU()  # mlx-vlm approximates it, and transformers does not.
    return module


def build_encoder(stored: Weights, config: Config, dtype: mx.Dtype) -> nn.Module:
    """Return the encoder without its head, with the stored weights, which are not read yet."""
    module = sketch_encoder(config)
    weights = {
        name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): weight
        for name, weight in module.sanitize(stored).items()
        if not name.startswith("classifier.")
    }
    assign_weights(module, weights, config, dtype)
    return module


def classifier_parts(config: Config, num_labels: int, per_token: bool) -> dict[str, nn.Module]:
    """Return the modules of an encoder's classifier, in order, by their names in a checkpoint."""
    source, args = _source_and_args(config | {"num_labels": num_labels})
    classifier = nn.Linear(args.hidden_size, num_labels)
    if config["model_type"] == "modernbert":
        head = source.ModernBertPredictionHead(args)
        head.act = nn.GELU()  # mlx-vlm approximates it, and transformers does not.
        return {"head": head, "classifier": classifier}
    if per_token:
        return {"classifier": classifier}
    if config["model_type"] == "bert":
        return {"pooler": source.BertPooler(args), "classifier": classifier}
    return {"classifier": source.RobertaClassificationHead(args)}


def without_model_prefix(stored: Weights) -> Weights:
    """Rename BERT's tensors, whose checkpoints keep the classifier's pooler inside the model."""
    return {name.removeprefix("bert."): weight for name, weight in stored.items()}


def _source_and_args(config: Config) -> tuple[ModuleType, Any]:
    """Return the Python module that defines the model, and its config class's instance."""
    name = _PACKAGES[config["model_type"]]
    source = import_vlm(f"models.{name}.{name}")
    if name == "modernbert":
        config = config | _modernbert_settings(config)
    elif (positions := config.get("position_embedding_type") or "absolute") != "absolute":
        raise _unsupported("position_embedding_type", positions)
    if config.get("is_decoder"):
        raise _unsupported("is_decoder", True)
    return source, source.ModelConfig.from_dict(config)


def _modernbert_settings(config: Config) -> Config:
    """Return what transformers 5 saves under the older names that mlx-vlm reads."""
    if (activation := config.get("hidden_activation", "gelu")) != "gelu":
        raise _unsupported("hidden_activation", activation)
    if is_scaled(scaling := rope_parameters(config)):
        raise _unsupported("scaled RoPE", scaling)
    settings = {}
    for kind, name in (("full", "global"), ("sliding", "local")):
        rope = (config.get("rope_parameters") or {}).get(f"{kind}_attention", {})
        if "rope_theta" in rope:
            settings[f"{name}_rope_theta"] = rope["rope_theta"]
    if kinds := config.get("layer_types"):
        period = [*kinds[1:], "full_attention"].index("full_attention") + 1
        if any((kind == "full_attention") == bool(i % period) for i, kind in enumerate(kinds)):
            raise _unsupported("layer_types", kinds)
        settings["global_attn_every_n_layers"] = period
    return settings


def _modernbert_masks(reach: int, is_real: mx.array, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """Return the masks of the full and the sliding layers, in which padding sees itself.

    With mlx-vlm's masks, padding far from any real token sees nothing, which in float16 gives NaN.
    """
    keys, columns = is_real[:, None, None], mx.arange(is_real.shape[1])
    distance = mx.abs(columns[:, None] - columns)
    return keys, (keys & (distance <= reach)) | (distance == 0)


def _unsupported(name: str, value: object) -> ValueError:
    return ValueError(
        f"metal-plugin does not support encoders with {name} {value!r}. Choose another model."
    )
