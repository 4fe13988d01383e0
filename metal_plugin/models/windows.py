"""Gives a model the sliding windows of its config, which many of mlx-lm's models ignore."""

import inspect
from dataclasses import fields
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.models.configs import Config, as_transformers_reads, text_config
from metal_plugin.models.tracing import MlxCache, UnsupportedModel


def apply_windows(module: nn.Module, config: Config, max_model_len: int | None) -> None:
    """Make the layers slide that do so in transformers, or refuse the model."""
    text = text_config(config)
    wanted, caches = _windows(text), make_prompt_cache(module)
    length = max_model_len or text.get("max_position_embeddings") or 0
    if len(wanted) != len(caches) or {type(c) for c in caches} - {KVCache, RotatingKVCache}:
        return
    actual = [getattr(cache, "max_size", 0) for cache in caches]
    if [min(size or length, length) for size in actual] == [
        min(size or length, length) for size in wanted
    ]:
        return
    if any(actual):
        # The model has a pattern of its own, and only a config that spells one out can differ.
        if text.get("layer_types") and list(map(bool, actual)) != list(map(bool, wanted)):
            raise UnsupportedModel(
                f"Cannot serve {config['model_type']}: mlx-lm ignores its layer_types, and would "
                f"give its layers the windows {actual}. Make sliding_window_pattern agree with "
                "them, in config.json or --hf-overrides."
            )
        return
    for block, window in zip(module.layers, wanted, strict=True):
        names = list(inspect.signature(block.__call__).parameters)
        if not {"mask", "cache"} <= set(names):
            raise UnsupportedModel(
                f"Cannot serve {config['model_type']}: mlx-lm ignores its sliding_window. Pass "
                f"--max-model-len {max(wanted)}, within which that makes no difference."
            )
        intercept(block, partial(_with_own_mask, names, window or None), Order.MODEL)
    module.make_cache = partial(_make_cache, wanted)


def _windows(text: Config) -> list[int]:
    """Return each layer's window in transformers, or 0. It is empty if transformers has none."""
    parsed = as_transformers_reads(text)
    if parsed is None or "sliding_window" not in {field.name for field in fields(parsed)}:
        return []
    window = parsed.sliding_window or 0
    kinds = getattr(parsed, "layer_types", None) or ["sliding_attention"] * parsed.num_hidden_layers
    return [window if kind == "sliding_attention" else 0 for kind in kinds]


def _make_cache(windows: list[int]) -> list[MlxCache]:
    return [RotatingKVCache(window) if window else KVCache() for window in windows]


def _with_own_mask(
    names: list[str],
    window: int | None,
    block: ModuleCall,
    x: mx.array,
    *args: object,
    **kw: object,
) -> object:
    """Call a block with a mask from its own cache. The model made one for all its blocks."""
    kw |= dict(zip(names[1:], args, strict=False))
    needs_array = isinstance(kw.get("mask"), mx.array)
    return block(x, **kw | {"mask": create_attention_mask(x, kw.get("cache"), window, needs_array)})
