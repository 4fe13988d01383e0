"""Bounds the query-by-context work of one submission.

macOS kills a process whose command buffer runs too long, and where MLX has no fused kernel
it holds every score. So the attention of a long prefill runs in pieces, two in flight.
"""

from collections.abc import Iterable

import mlx.core as mx

from metal_plugin.batch import Batch, Span
from metal_plugin.kernels.addresses import Addresses
from metal_plugin.kernels.interface import PageFormat, Pages, Scoring, Unwritten
from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS

MAX_MULTIPLIES = 2**38  # about a quarter of a second on the slowest Apple GPU
MAX_SCORES = 2**24
_GATHER_ROWS = 256
_SCORE_COPIES = 6  # float32: scores, masked scores and shares, of two pieces


def attend_in_pieces(
    pages: Pages,
    queries: mx.array,
    at: Addresses,
    scoring: Scoring,
    sinks: mx.array | None,
    unwritten: Unwritten | None = None,
) -> mx.array:
    pieces = at.plan(_pieces, pages.layout, scoring, pages.holds_scores)
    if not pieces:
        return pages.attend(queries, at, scoring, sinks, unwritten)
    if unwritten:
        pages.write(*unwritten, at, None)
    outputs: list[mx.array] = []
    for row, piece in pieces:
        own = queries[row : row + len(piece.batch.positions_np)]
        outputs.append(pages.attend(own, piece, scoring, sinks))
        mx.async_eval(outputs[-1])
        mx.eval(outputs[-2:-1])
    return mx.concatenate(outputs)


def score_bytes(scorings: Iterable[Scoring], context: int) -> int:
    """The memory to allow for scores, on a backend that holds them."""
    heads = max((scoring.num_heads for scoring in scorings), default=0)
    return 4 * _SCORE_COPIES * min(MAX_SCORES, heads * context * context)


def _max_pairs(layout: PageFormat, scoring: Scoring, holds_scores: bool) -> int:
    width = (2 if scoring.latent else 1) * layout.key_size + layout.value_size
    limit = MAX_MULTIPLIES // width
    fused = mx.default_device() == mx.gpu and not (
        holds_scores and (scoring.soft_cap or scoring.latent or layout.key_size > 128)
    )
    return (limit if fused else min(limit, MAX_SCORES)) // scoring.num_heads


def _pieces(
    at: Addresses, layout: PageFormat, scoring: Scoring, holds_scores: bool
) -> list[tuple[int, Addresses]]:
    """Runs of rows with a bounded number of queries times keys, each with its first row.

    Empty if the whole step is within that.
    """
    max_pairs, window = _max_pairs(layout, scoring, holds_scores), scoring.window
    if at.batch.only_decodes and sum(span.position + 1 for span in at.batch.spans) <= max_pairs:
        return []
    runs: list[list[Span]] = [[]]
    room = max_pairs
    for span, table in zip(at.batch.spans, at.tables, strict=True):
        position, stop = span.position, span.position + span.length
        keys = min(stop, window + span.length) if window else stop
        while position < stop:
            length = min(stop - position, max(1, max_pairs // keys))
            # A prefill may gather its keys, so however short, it counts for some memory.
            cost = keys * (length if length <= MAX_DECODE_TOKENS else max(length, _GATHER_ROWS))
            if cost > room and runs[-1]:
                runs.append([])
                room = max_pairs
            # A short remainder after longer spans would break the order of a batch.
            if runs[-1] and length < runs[-1][-1].length:
                runs.append([])
            runs[-1].append(Span(position, length, [table], span.turn))
            room -= cost
            position += length
    if len(runs) == 1:
        return []
    pieces, row = [], 0
    for spans in runs:
        count = sum(span.length for span in spans)
        batch = Batch.pack(spans, mx.zeros(count, mx.int32), [0] * len(spans))
        pieces.append((row, Addresses(batch, 0, at.block_size)))
        row += count
    return pieces
