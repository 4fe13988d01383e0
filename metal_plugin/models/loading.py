"""Builds mlx-lm's model from a checkpoint folder."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.utils import load_config, load_model
from tqdm import tqdm

from metal_plugin.hooks import Conversion
from metal_plugin.models.checkpoint import check_weights
from metal_plugin.models.configs import as_mlx_reads
from metal_plugin.models.formats.common import refuse
from metal_plugin.models.formats.converting import converting_classes
from metal_plugin.models.plugins import plugin_hooks
from metal_plugin.models.sources import check_architecture, model_classes

_PIECE_BYTES = 2**29  # Weights are read and converted at most this much at a time.
_PIECES = 16  # at least. A slice of a weight is cut from the whole one.


def check_config(config: dict[str, Any], trust_remote_code: bool) -> Conversion | None:
    """Refuse what cannot be loaded. Returns the conversion that the weights need, if any."""
    conversion: Conversion | None = plugin_hooks().metal_checkpoint_format(config=config)
    if not config.get("model_file"):
        check_architecture(config | (conversion.config if conversion else {}))
    elif not trust_remote_code:
        raise ValueError(
            f"The checkpoint defines its model in {config['model_file']}. "
            "Pass --trust-remote-code if you trust that file."
        )
    elif conversion:
        refuse("a model_file together with weights that need converting")
    return conversion


def model_class(config: dict[str, Any]) -> type:
    conversion = plugin_hooks().metal_checkpoint_format(config=config)
    return model_classes(config | (conversion.config if conversion else {}))[0]


def build_module(
    folder: Path,
    dtype: mx.Dtype,
    overrides: dict[str, Any],
    trust_remote_code: bool,
    wrap: Callable[..., Any] | None = None,
) -> nn.Module:
    """The model in `dtype`, with weights that have not been read yet. `wrap` gets its classes."""
    check_weights(folder)
    config = as_mlx_reads(merged(load_config(folder), overrides))
    classes = model_classes
    if conversion := check_config(config, trust_remote_code):
        config |= conversion.config
        classes = partial(converting_classes, conversion, dtype)
    try:
        module, _ = load_model(
            folder,
            lazy=True,
            model_config=config,
            get_model_classes=partial(wrap, classes) if wrap else classes,
            trust_remote_code=trust_remote_code,
        )
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise ValueError(f"mlx-lm cannot load {folder}: {error}") from error
    for path, layer in module.named_modules():
        # MLX reads FP8 as bytes, which have the right shape and would be multiplied as integers.
        if hasattr(layer, "to_quantized") and "weight" in layer and layer.weight.itemsize == 1:
            refuse(f"8-bit weights with no scales that it knows, as in {path}")
    _cast(module, dtype)
    return module


def weight_bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for _, weight in tree_flatten(module.parameters()))


def read_weights(module: nn.Module, progress: bool) -> None:
    """Evaluate the weights in pieces, so that a conversion never holds the model twice."""
    piece: list[mx.array] = []
    options = {"unit": "B", "unit_scale": True, "disable": not progress}
    total = weight_bytes(module)
    with tqdm(desc="Loading weights", total=total, **options) as bar:
        weights = [weight for _, weight in tree_flatten(module.parameters())]
        for weight in weights:
            piece.append(weight)
            size = sum(array.nbytes for array in piece)
            if size >= min(_PIECE_BYTES, total / _PIECES) or weight is weights[-1]:
                mx.eval(piece)
                mx.clear_cache()
                bar.update(size)
                piece.clear()


def merged(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As vLLM applies --hf-overrides: a sub-config is updated, and anything else replaced."""
    nested = {
        key: merged(config[key], value)
        for key, value in overrides.items()
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
    }
    return config | overrides | nested


def _cast(module: nn.Module, dtype: mx.Dtype) -> None:
    """Cast the weights, except those that the checkpoint or the model keeps in float32."""
    sizes: Counter[mx.Dtype] = Counter()
    for _, weight in tree_flatten(module.parameters()):
        if mx.issubdtype(weight.dtype, mx.floating):
            sizes[weight.dtype] += weight.size
    ((usual, _),) = sizes.most_common(1)
    may_cast = getattr(module, "cast_predicate", None) or (lambda path: True)

    def cast(path: str, weight: mx.array) -> mx.array:
        if weight.dtype not in sizes:
            return weight
        kept = weight.dtype == mx.float32 and (usual != mx.float32 or not may_cast(path))
        return weight if kept else weight.astype(dtype)

    module.update(tree_map_with_path(cast, module.parameters()))
