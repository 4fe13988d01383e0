"""Applies --kv-cache-dtype to a model's layers."""

from collections.abc import Sequence
from dataclasses import replace

from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.options import KV_BITS


def with_cache_dtype(layers: Sequence[Layer], name: str) -> list[Layer]:
    """Return the layers with their keys and values quantized as `--kv-cache-dtype name` asks.

    A name that is not one of the plugin's quantized formats changes nothing. Recurrent state is
    never quantized, since it does not grow with the context.
    """
    if name not in KV_BITS:
        return list(layers)
    layouts = [layer.layout for layer in layers if isinstance(layer, AttentionLayer)]
    head_sizes = {size for layout in layouts for size in (layout.head_size, layout.head_size_v)}
    if not head_sizes or any(size % 16 or not size for size in head_sizes):
        found = f"has heads of size {sorted(head_sizes)}" if head_sizes else "has no attention"
        raise ValueError(
            f"--kv-cache-dtype {name} needs attention heads whose size is a multiple of 16, and "
            f"this model {found}. Start without it."
        )
    return [
        replace(layer, layout=layer.layout._replace(bits=KV_BITS[name]))
        if isinstance(layer, AttentionLayer)
        else layer
        for layer in layers
    ]
