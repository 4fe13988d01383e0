"""Attention for the tokens of an image, in the models where they also see the later ones."""

import mlx.core as mx

from metal_plugin.kernels.interface import AttentionParams, Pages
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.prefill import mlx_has_fused_prefill


def attend_both_ways(
    output: mx.array,
    queries: mx.array,
    pages: Pages,
    attn_metadata: AttentionMetadata,
    attn_params: AttentionParams,
) -> mx.array:
    """Recompute the rows of the causal `output` that lie in the batch's `mm_prefix_ranges`.

    The scheduler keeps each image within one step, so all of its keys are in the pages already.
    """
    batch, window = attn_metadata.batch, attn_params.sliding_window
    for span, start, stop, sliding_only in batch.mm_prefix_ranges:
        if sliding_only and not window:
            continue
        row = batch.query_start_loc.item(span) + start - batch.spans[span].num_computed_tokens
        rows, first_key = slice(row, row + stop - start), attn_params.first_visible(start)
        mask = None
        if window:
            mask = mx.arange(first_key, stop) > mx.arange(start, stop)[:, None] - window
        output[rows] = mx.fast.scaled_dot_product_attention(
            queries[rows].swapaxes(0, 2),
            *pages.gather(attn_metadata, span, first_key, stop),
            scale=attn_params.scale,
            mask=mask,
            force_fused=stop - start > 8
            and mx.default_device() == mx.gpu
            and mlx_has_fused_prefill(pages.layout, attn_params),
        ).swapaxes(0, 2)
    return output
