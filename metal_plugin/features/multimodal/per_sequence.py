"""Images on the per-sequence tier, where a call of the model takes one span of the step.

The model's arrays are then [1, query_len, ...], and not [num_tokens, 1, ...]. These interceptors
fit the step's records, which describe all its rows, to such a call.
"""

from typing import NamedTuple, cast

import mlx.core as mx
import numpy as np

from metal_plugin.features.multimodal.embeddings import ImageEmbeddings
from metal_plugin.features.multimodal.mrope import SpatialPositions
from metal_plugin.forward_context import get_feature_input, get_forward_context
from metal_plugin.input_batch import InputBatch, MmPrefixRange
from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.layers.gathered import GatheredCache
from metal_plugin.models.seam import DecoderModel


class ImageBatch(NamedTuple):
    """The forward context's record of a step, while any request has images."""

    batch: InputBatch


def accept_images_per_sequence(model: DecoderModel, uses_mrope: bool) -> None:
    """Install the interceptors. They must run outside M-RoPE's, so install those first."""
    intercept(model.trace.backbone, _narrow_to_span, Order.FEATURE)
    for path, module in model.module.named_modules():
        if uses_mrope and path.endswith(".rope"):
            intercept(module, _rotate_each_row, Order.FEATURE)


def _narrow_to_span(backbone: ModuleCall, *args: object, **kwargs: object) -> object:
    """Call the backbone with the records and the masks of the span that it is given."""
    context, step = get_forward_context(), get_feature_input(ImageBatch)
    if context is None or context.rows is None or step is None:
        return backbone(*args, **kwargs)
    start, stop = context.rows.start, context.rows.stop
    # Each span has a context of its own, but they all start with the same dict of records.
    context.feature_inputs = dict(context.feature_inputs)
    if spatial := context.get_input(SpatialPositions):
        context.set_input(SpatialPositions, SpatialPositions(*(p[start:stop] for p in spatial)))
    if images := context.get_input(ImageEmbeddings):
        del context.feature_inputs[ImageEmbeddings]
        first, last = np.searchsorted(np.array(images.rows), [start, stop]).tolist()
        if first < last:
            # This index takes [num_image_rows, 1, hidden_size] from the span, as the row numbers
            # alone do from a packed step.
            index = cast(mx.array, (0, images.rows[first:last, None] - start))
            context.set_input(ImageEmbeddings, ImageEmbeddings(index, images.values[first:last]))
    starts = step.batch.query_start_loc
    ranges = [prefix for prefix in step.batch.mm_prefix_ranges if starts[prefix.span] == start]

    def with_ranges(value: object) -> object:
        if isinstance(value, list):
            return list(map(with_ranges, value))
        return _BothWays(value, ranges) if ranges and isinstance(value, GatheredCache) else value

    return backbone(*map(with_ranges, args), **{k: with_ranges(v) for k, v in kwargs.items()})


def _rotate_each_row(rope: ModuleCall, x: mx.array, offset: mx.array | int = 0) -> mx.array:
    """Rotate `x`, [1, num_heads, query_len, head_size], by M-RoPE's position for each token."""
    context, step = get_forward_context(), get_feature_input(ImageBatch)
    if context is None or context.rows is None or step is None:
        return rope(x, offset=offset)
    positions = step.batch.positions[context.rows.start : context.rows.stop]
    return rope(x.swapaxes(0, 2), offset=positions).swapaxes(0, 2)


class _BothWays:
    """Wraps a stand-in, so that its mask lets the positions of each range see the later ones."""

    def __init__(self, cache: GatheredCache, ranges: list[MmPrefixRange]) -> None:
        self._cache, self._ranges = cache, ranges

    def __getattr__(self, name: str) -> object:
        return getattr(self._cache, name)

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        mask = self._cache.make_mask(length, True, window_size)
        if not isinstance(mask, mx.array):
            return mask
        queries = self._cache.offset + mx.arange(length)[:, None]
        keys = mx.arange(self._cache.start_position, self._cache.offset + length)
        for _, start, stop, sliding_only in self._ranges:
            if window_size or not sliding_only:
                mask = mask | ((start <= queries) & (queries < keys) & (keys < stop))
        return mask
