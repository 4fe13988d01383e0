"""Attention for the tokens of an image that sees all of itself."""

import mlx.core as mx

from metal_plugin.kernels.addresses import Addresses
from metal_plugin.kernels.attention import mlx_fuses
from metal_plugin.kernels.interface import Pages, Scoring


def attend_both_ways(
    output: mx.array, queries: mx.array, pages: Pages, at: Addresses, scoring: Scoring
) -> mx.array:
    """Replaces those rows of the causal `output`. The scheduler keeps an image in one step."""
    for span, start, stop, windows_only in at.batch.bidirectional:
        if windows_only and not scoring.window:
            continue
        row = at.batch.cu_rows.item(span) + start - at.batch.spans[span].position
        rows, first, mask = slice(row, row + stop - start), scoring.first_visible(start), None
        if scoring.window:
            mask = mx.arange(first, stop) > mx.arange(start, stop)[:, None] - scoring.window
        output[rows] = mx.fast.scaled_dot_product_attention(
            queries[rows].swapaxes(0, 2),
            *pages.gather(at, span, first, stop),
            scale=scoring.scale,
            mask=mask,
            force_fused=stop - start > 8
            and mx.default_device() == mx.gpu
            and mlx_fuses(pages.layout, scoring),
        ).swapaxes(0, 2)
    return output
