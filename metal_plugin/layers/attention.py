"""Paged attention for an unmodified mlx-lm model that is called on a whole packed step.

`update_and_fetch` returns the stand-in itself in place of keys and values. The model passes
that to `mx.fast.scaled_dot_product_attention`, where our hook finds it, writes the pages and
attends. A model that computes on its keys instead raises, and is served another way.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.kernels.interface import AttentionParams, NewKV, Pages
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.pieces import attend_in_pieces
from metal_plugin.layers.bidirectional import attend_both_ways


class Window(NamedTuple):
    """Stands for a sliding-window mask."""

    size: int


class PagedCache:
    def __init__(
        self, layer: AttentionLayer, pages: Pages, attn_metadata: AttentionMetadata
    ) -> None:
        self._layer, self._pages, self._attn_metadata = layer, pages, attn_metadata
        self.offset = attn_metadata.batch.positions
        self.attn_variants: list[AttentionParams] = []  # how the model has attended to this
        self._new_kv: NewKV | None = None

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> Window | None:
        return Window(window_size) if window_size else None

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        # A layer that shares another's keys hands back what that one fetched.
        if not isinstance(keys, PagedCache):
            self._new_kv = (keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        if not self._layer.latent:
            return self, self
        # An MLA model multiplies its rotary queries by these, the rotary keys, and passes
        # the scores on as a mask. Against the identity, that mask is those queries, scaled.
        layout = self._layer.layout
        return self, self._attn_metadata.cached(_identity, layout.head_size_v, layout.dtype)

    def attend(
        self,
        queries: mx.array,
        *,
        scale: float,
        mask: Any = None,
        sinks: mx.array | None = None,
        soft_cap: float = 0.0,
    ) -> mx.array:
        """Attention of `queries`, [rows, heads, 1, size], over each row's own sequence."""
        layer, window = self._layer, self._layer.sliding_window
        if layer.latent:
            queries = mx.concatenate([queries.astype(mx.float32) * scale, mask], axis=-1)
            scale = 1.0
        elif isinstance(mask, Window):
            layer.check_mask(mask.size)
            window = mask.size
        elif mask is not None:
            raise TypeError("the model builds an attention mask of its own")
        if queries.shape[0] != len(self._attn_metadata.batch.positions_np) or queries.shape[2] != 1:
            raise TypeError(f"the model attends with queries of shape {queries.shape}")
        attn_params = AttentionParams(
            queries.shape[1], scale, window, soft_cap, sinks is not None, layer.latent
        )
        self.attn_variants.append(attn_params)
        new_kv, self._new_kv = self._new_kv, None
        output = attend_in_pieces(
            self._pages, queries, self._attn_metadata, attn_params, sinks, new_kv
        )
        if self._attn_metadata.batch.bidirectional:
            return attend_both_ways(output, queries, self._pages, self._attn_metadata, attn_params)
        return output


def _identity(attn_metadata: AttentionMetadata, size: int, dtype: mx.Dtype) -> mx.array:
    return mx.eye(size, dtype=dtype)


_mlx_attention = mx.fast.scaled_dot_product_attention


def _attention(q: mx.array, k: Any, v: Any, **options: Any) -> mx.array:
    if not isinstance(k, PagedCache):
        return _mlx_attention(q, k, v, **options)
    if v is not k:
        raise TypeError("the model attends to values that are not those of its keys")
    return k.attend(q, **options)


def install_hook() -> None:
    """Route attention over stand-ins to their pages. Real arrays still go to MLX."""
    mx.fast.scaled_dot_product_attention = _attention
