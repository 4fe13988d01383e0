"""Paged attention for an unmodified mlx-lm model that is called on a whole packed step.

`update_and_fetch` returns the stand-in itself in place of keys and values. The model passes
that to `mx.fast.scaled_dot_product_attention`, where our patch finds it, writes the pages and
attends. A model that computes on its keys instead raises, and is served on the per-sequence tier.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.forward_context import get_forward_context
from metal_plugin.interception import replace_function
from metal_plugin.kernels.interface import AttentionParams, NewKV, Pages
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.pieces import attend_in_pieces
from metal_plugin.layers.bidirectional import attend_both_ways
from metal_plugin.layers.latent import LatentQueries, attend_expanded


class WindowMask(NamedTuple):
    """Stands for a sliding-window mask, which the kernels apply without an array."""

    size: int


class PagedCache:
    """The stand-in for one attention layer's cache, during one step."""

    def __init__(
        self, layer: AttentionLayer, pages: Pages, attn_metadata: AttentionMetadata
    ) -> None:
        self._layer, self._pages, self._attn_metadata = layer, pages, attn_metadata
        self.offset = attn_metadata.batch.positions
        # The parameters of each call of `attend`, from which the probe learns what to compile.
        self.attn_variants: list[AttentionParams] = []
        self._new_kv: NewKV | None = None

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> WindowMask | None:
        return WindowMask(window_size) if window_size else None

    def update_and_fetch(
        self, keys: "mx.array | PagedCache", values: mx.array
    ) -> "tuple[PagedCache, PagedCache | mx.array]":
        """Hold the step's keys and values until the next `attend`, which stores them."""
        # A layer that shares another's keys hands back the stand-in that the other one fetched.
        if not isinstance(keys, PagedCache):
            self._new_kv = (keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> "tuple[PagedCache, PagedCache | mx.array]":
        if not self._layer.latent:
            return self, self
        # An MLA model takes the second result for its rotary keys. It multiplies its rotary
        # queries by them, and passes the product on as a mask. Against an identity matrix, that
        # mask is the scaled rotary queries, which `attend` needs.
        layout = self._layer.layout
        return self, self._attn_metadata.cached(_identity, layout.head_size_v, layout.dtype)

    def attend(
        self,
        queries: mx.array,
        *,
        scale: float,
        mask: WindowMask | mx.array | str | None = None,
        sinks: mx.array | None = None,
        soft_cap: float = 0.0,
    ) -> mx.array:
        """Attend with `queries`, [num_tokens, num_heads, 1, head_size], over each row's context."""
        layer, pages, attn_metadata = self._layer, self._pages, self._attn_metadata
        window = layer.sliding_window
        context, to_expand, model_scale = get_forward_context(), None, scale
        if layer.latent:
            if context and attn_metadata.batch.spans[-1].query_len >= pages.tuning.min_expanded_len:
                record = context.get_input(LatentQueries)
                to_expand = record if record and record.embedded is queries else None
            if not isinstance(mask, mx.array):
                raise TypeError("the model does not pass its rotary scores as a mask")
            queries = mx.concatenate([queries.astype(mx.float32) * scale, mask], axis=-1)
            scale = 1.0
        elif isinstance(mask, WindowMask):
            layer.check_mask(mask.size)
            window = mask.size
        elif mask is not None:
            raise TypeError("the model builds an attention mask of its own")
        shape = queries.shape
        if shape[0] != len(attn_metadata.batch.positions_np) or shape[2] != 1:
            raise TypeError(f"the model attends with queries of shape {shape}")
        attn_params = AttentionParams(
            shape[1], scale, window, soft_cap, sinks is not None, layer.latent
        )
        self.attn_variants.append(attn_params)
        new_kv, self._new_kv = self._new_kv, None
        if context and not (context.needs_hidden_states or context.progress.has_writes_after(self)):
            # Laziness would not spare this work, since a long prefill is submitted as it is built.
            if new_kv:
                pages.write(*new_kv, attn_metadata, None)
            size = layer.layout.head_size if layer.latent else layer.layout.head_size_v
            output = mx.zeros((*shape[:3], size), layer.layout.dtype)
        elif to_expand and not window and sinks is None:
            output = attend_expanded(
                to_expand, queries, model_scale, pages, attn_metadata, attn_params, new_kv
            )
        else:
            output = attend_in_pieces(pages, queries, attn_metadata, attn_params, sinks, new_kv)
        if attn_metadata.batch.mm_prefix_ranges:
            output = attend_both_ways(output, queries, pages, attn_metadata, attn_params)
        if context is not None:
            context.progress.end_layer(self)
        return output


def _identity(attn_metadata: AttentionMetadata, size: int, dtype: mx.Dtype) -> mx.array:
    return mx.eye(size, dtype=dtype)


_mlx_attention = mx.fast.scaled_dot_product_attention


def _attention(q: mx.array, k: mx.array | PagedCache, v: mx.array, **options: Any) -> mx.array:
    if not isinstance(k, PagedCache):
        return _mlx_attention(q, k, v, **options)
    if v is not k:
        raise TypeError("the model attends to values that are not those of its keys")
    return k.attend(q, **options)


def patch_attention() -> None:
    """Route attention over stand-ins to their pages. Real arrays still go to MLX."""
    replace_function(mx.fast, "scaled_dot_product_attention", _attention)
