"""Runs mlx-vlm's encoders on a packed step, in buckets of about equal length."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.cache.layers import Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.hooks import Weights
from metal_plugin.input_batch import InputBatch
from metal_plugin.models.vlm import import_vlm, load_part

# model_type: mlx-vlm's name for it
ENCODERS = {
    "bert": "bert",
    "roberta": "xlm_roberta",
    "xlm-roberta": "xlm_roberta",
    "modernbert": "modernbert",
}
# Tokens of padding that are taken to cost as much as one more call of the model
_CPU_PADDING, _GPU_PADDING = 16, 256


def is_encoder(config: dict[str, Any]) -> bool:
    return config.get("model_type") in ENCODERS


class Encoder:
    """Takes a ServedModel's place. It sees each sequence whole, so it caches nothing."""

    layers: Sequence[Layer] = ()

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._takes_types = getattr(module.config, "type_vocab_size", 1) > 1
        self._padding = _GPU_PADDING if mx.default_device() == mx.gpu else _CPU_PADDING

    def backbone(self, batch: InputBatch, pool: KVPool) -> mx.array:
        """The last hidden state of every row, as [rows, 1, hidden]."""
        lengths, tokens, pieces = np.diff(batch.query_start_loc), batch.input_ids.flatten(), []
        for bucket in buckets(lengths.tolist(), self._padding):
            columns = np.arange(lengths[bucket][-1])
            is_real = columns < lengths[bucket, None]
            rows = batch.query_start_loc[bucket, None] + columns * is_real
            inputs = [tokens[mx.array(rows)], mx.array(is_real)]
            if self._takes_types and batch.token_types is not None:
                inputs.append(mx.array(batch.token_types[rows]))
            hidden = self.module(*inputs).last_hidden_state.flatten(0, 1)
            pieces.append(hidden[mx.array(np.flatnonzero(is_real))])
        return mx.concatenate(pieces)[:, None]

    forward = backbone


def buckets(lengths: Sequence[int], padding: int) -> Iterator[slice]:
    """Runs of ascending `lengths`, each with at most `padding` tokens of it."""
    start = total = 0
    for index, length in enumerate(lengths):
        if length * (index - start) - total > padding:
            yield slice(start, index)
            start, total = index, 0
        total += length
    yield slice(start, len(lengths))


def encoder_source(config: dict[str, Any]) -> tuple[ModuleType, Any]:
    """The Python module that defines the model, and the config as that takes it."""
    name = ENCODERS[config["model_type"]]
    source = import_vlm(f"models.{name}.{name}")
    if name == "modernbert":
        config = config | _modernbert_settings(config)
    elif (positions := config.get("position_embedding_type") or "absolute") != "absolute":
        raise _unsupported("position_embedding_type", positions)
    if config.get("is_decoder"):
        raise _unsupported("is_decoder", True)
    return source, source.ModelConfig.from_dict(config)


def build_encoder(config: dict[str, Any]) -> nn.Module:
    source, settings = encoder_source(config)
    module = source.Model(settings)
    if config["model_type"] == "modernbert":
        module._masks = partial(_modernbert_masks, settings.local_attention // 2)
        for layer in module.layers:
            layer.mlp.act = nn.GELU()  # mlx-vlm approximates it, and transformers does not.
    return module


def load_encoder(stored: Weights, config: dict[str, Any], dtype: mx.Dtype) -> Encoder:
    """Lazily, and without its head."""
    module = build_encoder(config)
    weights = {
        name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): weight
        for name, weight in module.sanitize(stored).items()
        if not name.startswith("classifier.")
    }
    load_part(module, weights, config, dtype)
    return Encoder(module)


def max_positions(config: dict[str, Any]) -> int:
    """RoBERTa counts from past its padding id, which its config's length includes."""
    skipped = config.get("pad_token_id", 1) + 1 if "roberta" in config["model_type"] else 0
    return config["max_position_embeddings"] - skipped


def _modernbert_settings(config: dict[str, Any]) -> dict[str, Any]:
    """What transformers 5 saves, under the older names that mlx-vlm reads."""
    if (activation := config.get("hidden_activation", "gelu")) != "gelu":
        raise _unsupported("hidden_activation", activation)
    settings = {}
    for kind, name in (("full", "global"), ("sliding", "local")):
        rope = (config.get("rope_parameters") or {}).get(f"{kind}_attention", {})
        if scaling := config.get("rope_scaling") or rope.get("rope_type", "default") != "default":
            raise _unsupported("scaled RoPE", rope or scaling)
        if "rope_theta" in rope:
            settings[f"{name}_rope_theta"] = rope["rope_theta"]
    if kinds := config.get("layer_types"):
        period = [*kinds[1:], "full_attention"].index("full_attention") + 1
        if any((kind == "full_attention") == bool(i % period) for i, kind in enumerate(kinds)):
            raise _unsupported("layer_types", kinds)
        settings["global_attn_every_n_layers"] = period
    return settings


def _modernbert_masks(reach: int, is_real: mx.array, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """Padding sees itself. With mlx-vlm's masks it can see nothing, which in float16 is NaN."""
    keys, columns = is_real[:, None, None], mx.arange(is_real.shape[1])
    distance = mx.abs(columns[:, None] - columns)
    return keys, (keys & (distance <= reach)) | (distance == 0)


def _unsupported(name: str, value: Any) -> ValueError:
    return ValueError(
        f"metal-plugin does not support encoders with {name} {value!r}. Choose another model."
    )
