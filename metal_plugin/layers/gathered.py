"""Attention for a model that is called on one sequence at a time, and gets real keys."""

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.forward_context import get_forward_context
from metal_plugin.kernels.interface import Pages
from metal_plugin.kernels.metadata import AttentionMetadata


class GatheredCache:
    """The per-sequence tier's stand-in, which copies its keys and values out of the pages."""

    keys: mx.array | None = None
    values: mx.array | None = None

    def __init__(
        self, layer: AttentionLayer, pages: Pages, attn_metadata: AttentionMetadata, span: int
    ) -> None:
        self._layer, self._pages, self._attn_metadata, self._span = (
            layer,
            pages,
            attn_metadata,
            span,
        )
        self.offset = attn_metadata.batch.spans[span].num_computed_tokens
        self.start_position = layer.first_needed(self.offset)

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        self._layer.check_mask(window_size)
        window, held = window_size or self._layer.sliding_window, self.offset - self.start_position
        if window and held + length > window:
            return create_causal_mask(length, held, window_size=window)
        if length == 1:
            return None
        return create_causal_mask(length, held) if return_array else "causal"

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self._pages.write(
            keys.swapaxes(0, 2), values.swapaxes(0, 2), self._attn_metadata, self._span
        )
        self.offset += keys.shape[2]
        self.keys, self.values = self._pages.gather(
            self._attn_metadata, self._span, self.start_position, self.offset
        )
        if (context := get_forward_context()) is not None:
            context.progress.end_layer(self)
        return self.keys, self.values

    def keys_and_values(self) -> tuple[mx.array | None, mx.array | None]:
        return self.keys, self.values

    def maybe_trim_front(self) -> None:
        """Do nothing: with chunked attention, only the current chunk is ever gathered."""
