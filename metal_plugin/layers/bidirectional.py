"""Attention for the tokens of an image that sees all of itself."""

import mlx.core as mx

from metal_plugin.kernels.attention import mlx_fuses
from metal_plugin.kernels.interface import AttentionParams, Pages
from metal_plugin.kernels.metadata import AttentionMetadata


def attend_both_ways(
    output: mx.array,
    queries: mx.array,
    pages: Pages,
    attn_metadata: AttentionMetadata,
    attn_params: AttentionParams,
) -> mx.array:
    """Replaces those rows of the causal `output`. The scheduler keeps an image in one step."""
    for span, start, stop, windows_only in attn_metadata.batch.bidirectional:
        if windows_only and not attn_params.sliding_window:
            continue
        row = (
            attn_metadata.batch.query_start_loc.item(span)
            + start
            - attn_metadata.batch.spans[span].num_computed_tokens
        )
        rows, first, mask = slice(row, row + stop - start), attn_params.first_visible(start), None
        if attn_params.sliding_window:
            mask = (
                mx.arange(first, stop)
                > mx.arange(start, stop)[:, None] - attn_params.sliding_window
            )
        output[rows] = mx.fast.scaled_dot_product_attention(
            queries[rows].swapaxes(0, 2),
            *pages.gather(attn_metadata, span, first, stop),
            scale=attn_params.scale,
            mask=mask,
            force_fused=stop - start > 8
            and mx.default_device() == mx.gpu
            and mlx_fuses(pages.layout, attn_params),
        ).swapaxes(0, 2)
    return output
