"""Splits the attention of a large step into pieces that are submitted to the GPU one by one.

The work of attention grows with the number of (query, key) pairs. macOS kills a process whose
command buffer runs too long, and where MLX has no fused kernel it holds a score for every pair.
Attention that is not paged also copies each context out of the pool, and many requests can share
one long prefix. So a piece has bounded pairs and copies, and at most two pieces are in flight. The
outputs of a span's partitions count as a copy of their size.

A span whose context the shaders gather is left whole here, so that it is gathered only once.
`attend_contiguous` cuts it after that.
"""

from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx

from metal_plugin.input_batch import Span
from metal_plugin.kernels import prefill
from metal_plugin.kernels.interface import AttentionParams, NewKV, PageFormat, Pages
from metal_plugin.kernels.metadata import AttentionMetadata, of_spans
from metal_plugin.kernels.routes import Route, router
from metal_plugin.kernels.tuning import Tuning
from metal_plugin.memory.plan import MIN_GATHER_BYTES

# Each of the two pieces in flight holds its scores, masked scores and probabilities in float32.
_SCORE_COPIES = 6


class _Piece(NamedTuple):
    """Consecutive tokens of a step, described as a batch of their own."""

    query_start: int  # The index in the whole step of the piece's first token.
    attn_metadata: AttentionMetadata


def attend_in_pieces(
    pages: Pages,
    queries: mx.array,
    attn_metadata: AttentionMetadata,
    attn_params: AttentionParams,
    sinks: mx.array | None,
    new_kv: NewKV | None = None,
) -> mx.array:
    """Return what `pages.attend` returns, computed in pieces if the step is too large for one.

    A step that fits in one piece stays lazy. Otherwise this waits for all pieces but the last.
    """
    pieces = attn_metadata.cached(
        _split_step, pages.layout, attn_params, pages.holds_scores, pages.tuning
    )
    if not pieces:
        return pages.attend(queries, attn_metadata, attn_params, sinks, new_kv)
    if new_kv:
        pages.write(*new_kv, attn_metadata, None)
    outputs: list[mx.array] = []
    for query_start, piece_metadata in pieces:
        piece_queries = queries[query_start : query_start + len(piece_metadata.batch.positions_np)]
        outputs.append(pages.attend(piece_queries, piece_metadata, attn_params, sinks))
        # Submit this piece and then wait for the previous one, so that the GPU is never idle.
        mx.async_eval(outputs[-1])
        mx.eval(outputs[-2:-1])
    return mx.concatenate(outputs)


def score_bytes(attn_variants: Iterable[AttentionParams], context: int) -> int:
    """Return the bytes to reserve for attention scores on a backend that materializes them.

    `context` is the length in tokens of the longest sequence.
    """
    num_heads = max((attn_params.num_heads for attn_params in attn_variants), default=0)
    return 4 * _SCORE_COPIES * min(prefill.MAX_SCORES, num_heads * context * context)


def _max_pairs(layout: PageFormat, attn_params: AttentionParams, holds_scores: bool) -> int:
    """Return the largest number of (query token, key token) pairs that one piece may have."""
    multiplies_per_score = (2 if attn_params.latent else 1) * layout.head_size + layout.head_size_v
    max_scores = prefill.MAX_MULTIPLIES // multiplies_per_score
    # The twin calls MLX's attention, which by itself fuses only some heads, and none over 128.
    mlx_fuses = prefill.mlx_has_fused_prefill(layout, attn_params) and layout.head_size <= 128
    is_fused = mx.default_device() == mx.gpu and (mlx_fuses or not holds_scores)
    max_scores = max_scores if is_fused else min(max_scores, prefill.MAX_SCORES)
    return max_scores // attn_params.num_heads


def _num_keys(span: Span, sliding_window: int) -> int:
    """Return about how many keys a span attends to."""
    seq_len = span.num_computed_tokens + span.query_len
    return min(seq_len, sliding_window + span.query_len) if sliding_window else seq_len


def _split_step(
    attn_metadata: AttentionMetadata,
    layout: PageFormat,
    attn_params: AttentionParams,
    holds_scores: bool,
    tuning: Tuning,
) -> list[_Piece]:
    """Return the pieces of a step in order, or an empty list if the whole step fits in one.

    A long span is cut into several shorter ones, and short spans share a piece.
    """
    batch, sliding_window = attn_metadata.batch, attn_params.sliding_window
    max_pairs = _max_pairs(layout, attn_params, holds_scores)
    token_bytes = layout._replace(bits=0).token_bytes
    max_gathered = MIN_GATHER_BYTES // token_bytes
    # The shaders read a decode's keys in place. The twin copies them, with up to as much padding.
    decode_copies = 2 * holds_scores
    if batch.only_decodes:
        num_keys = sum(span.num_computed_tokens + 1 for span in batch.spans)
        if num_keys <= max_pairs and decode_copies * num_keys <= max_gathered:
            return []
    max_gathered = max(max_gathered, *(_num_keys(span, sliding_window) for span in batch.spans))
    routes = router(layout, attn_params, tuning)
    piece_spans: list[list[Span]] = [[]]
    pairs_left, gathered_left = max_pairs, max_gathered
    for span, block_table in zip(batch.spans, attn_metadata.block_tables, strict=True):
        position, seq_len = span.num_computed_tokens, span.num_computed_tokens + span.query_len
        num_keys = _num_keys(span, sliding_window)
        is_gathered = not holds_scores and routes.route(span) is Route.GATHER
        max_len = span.query_len if is_gathered else max(1, max_pairs // num_keys)
        while position < seq_len:
            query_len = min(seq_len - position, max_len)
            copies = decode_copies if query_len == 1 else holds_scores or is_gathered
            pairs, gathered = num_keys * query_len, num_keys * copies
            part = Span(position, query_len, [block_table], span.schedule_order)
            if not holds_scores and query_len > 1:
                gathered += routes.partial_bytes(part) // token_bytes
            # A batch's spans must be sorted by length, so a short remainder starts a new piece.
            if (latest := piece_spans[-1]) and (
                pairs > pairs_left or gathered > gathered_left or query_len < latest[-1].query_len
            ):
                piece_spans.append([])
                pairs_left, gathered_left = max_pairs, max_gathered
            piece_spans[-1].append(part)
            pairs_left, gathered_left = pairs_left - pairs, gathered_left - gathered
            position += query_len
    if len(piece_spans) == 1:
        return []
    pieces, query_start = [], 0
    for spans in piece_spans:
        pieces.append(_Piece(query_start, of_spans(spans, attn_metadata.block_size)))
        query_start += sum(span.query_len for span in spans)
    return pieces
