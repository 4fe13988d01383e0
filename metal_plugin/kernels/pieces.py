"""Bounds the query-by-context work of one submission.

macOS kills a process whose command buffer runs too long, and where MLX has no fused kernel
it holds every score. So the attention of a long prefill runs in pieces, two in flight.
"""

from collections.abc import Iterable

import mlx.core as mx

from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.interface import AttentionParams, NewKV, PageFormat, Pages
from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS
from metal_plugin.kernels.metadata import AttentionMetadata

MAX_MULTIPLIES = 2**38  # about a quarter of a second on the slowest Apple GPU
MAX_SCORES = 2**24
_GATHER_ROWS = 256
_SCORE_COPIES = 6  # float32: scores, masked scores and shares, of two pieces


def attend_in_pieces(
    pages: Pages,
    queries: mx.array,
    attn_metadata: AttentionMetadata,
    attn_params: AttentionParams,
    sinks: mx.array | None,
    new_kv: NewKV | None = None,
) -> mx.array:
    pieces = attn_metadata.cached(_pieces, pages.layout, attn_params, pages.holds_scores)
    if not pieces:
        return pages.attend(queries, attn_metadata, attn_params, sinks, new_kv)
    if new_kv:
        pages.write(*new_kv, attn_metadata, None)
    outputs: list[mx.array] = []
    for row, piece in pieces:
        own = queries[row : row + len(piece.batch.positions_np)]
        outputs.append(pages.attend(own, piece, attn_params, sinks))
        mx.async_eval(outputs[-1])
        mx.eval(outputs[-2:-1])
    return mx.concatenate(outputs)


def score_bytes(attn_variants: Iterable[AttentionParams], context: int) -> int:
    """The memory to allow for scores, on a backend that holds them."""
    heads = max((attn_params.num_heads for attn_params in attn_variants), default=0)
    return 4 * _SCORE_COPIES * min(MAX_SCORES, heads * context * context)


def _max_pairs(layout: PageFormat, attn_params: AttentionParams, holds_scores: bool) -> int:
    width = (2 if attn_params.latent else 1) * layout.head_size + layout.head_size_v
    limit = MAX_MULTIPLIES // width
    fused = mx.default_device() == mx.gpu and not (
        holds_scores and (attn_params.soft_cap or attn_params.latent or layout.head_size > 128)
    )
    return (limit if fused else min(limit, MAX_SCORES)) // attn_params.num_heads


def _pieces(
    attn_metadata: AttentionMetadata,
    layout: PageFormat,
    attn_params: AttentionParams,
    holds_scores: bool,
) -> list[tuple[int, AttentionMetadata]]:
    """Runs of rows with a bounded number of queries times keys, each with its first row.

    Empty if the whole step is within that.
    """
    max_pairs, window = _max_pairs(layout, attn_params, holds_scores), attn_params.sliding_window
    if (
        attn_metadata.batch.only_decodes
        and sum(span.num_computed_tokens + 1 for span in attn_metadata.batch.spans) <= max_pairs
    ):
        return []
    runs: list[list[Span]] = [[]]
    room = max_pairs
    for span, table in zip(attn_metadata.batch.spans, attn_metadata.block_tables, strict=True):
        position, stop = span.num_computed_tokens, span.num_computed_tokens + span.query_len
        keys = min(stop, window + span.query_len) if window else stop
        while position < stop:
            length = min(stop - position, max(1, max_pairs // keys))
            # A prefill may gather its keys, so however short, it counts for some memory.
            cost = keys * (length if length <= MAX_DECODE_TOKENS else max(length, _GATHER_ROWS))
            if cost > room and runs[-1]:
                runs.append([])
                room = max_pairs
            # A short remainder after longer spans would break the order of a batch.
            if runs[-1] and length < runs[-1][-1].query_len:
                runs.append([])
            runs[-1].append(Span(position, length, [table], span.schedule_order))
            room -= cost
            position += length
    if len(runs) == 1:
        return []
    pieces, row = [], 0
    for spans in runs:
        count = sum(span.query_len for span in spans)
        batch = InputBatch.pack(spans, mx.zeros(count, mx.int32), [0] * len(spans))
        pieces.append((row, AttentionMetadata(batch, 0, attn_metadata.block_size)))
        row += count
    return pieces
