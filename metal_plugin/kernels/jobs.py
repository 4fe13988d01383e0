"""Divides a step's attention into the jobs that attend.metal runs."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from metal_plugin.batch import cumulative, ranges
from metal_plugin.kernels.addresses import Addresses, metadata

# A span up to this long is a decode: one job takes all its tokens, and its keys are partitioned.
MAX_DECODE_TOKENS = 8
# Partitions start at multiples of this, so a row's result does not depend on its batch mates.
PARTITION = 256
# A longer span fills the GPU with its own tokens, in jobs of this many.
PREFILL_TOKENS = 16


class Jobs(NamedTuple):
    table: mx.array  # [jobs, 8], as attend.metal reads it
    num_jobs: int
    max_tokens: int  # of any one job
    num_tokens: int  # that the jobs cover
    num_outputs: int  # rows that the jobs write
    parts: mx.array | None = None  # for merge.metal, if any token has several outputs


def count_decodes(at: Addresses) -> int:
    return sum(span.length <= MAX_DECODE_TOKENS for span in at.batch.spans)


def decode_jobs(at: Addresses, window: int) -> Jobs:
    """One job for each partition of each decode's visible keys."""
    cu_rows = at.batch.cu_rows[: at.plan(count_decodes) + 1]
    rows, lengths = cu_rows[:-1], np.diff(cu_rows)
    positions = at.batch.positions_np[rows]
    first = (np.maximum(positions - window + 1, 0) if window else 0 * positions) // PARTITION
    counts = (positions + lengths - 1) // PARTITION - first + 1

    span = np.repeat(np.arange(len(rows)), counts)
    partition = ranges(first, counts)
    outputs = cumulative(lengths[span])
    table = _table(
        rows[span],
        lengths[span],
        positions[span],
        at.table_starts[span],
        partition * PARTITION,
        (partition + 1) * PARTITION,
        outputs[:-1],
        partition == first[span],
    )
    parts = None
    if len(span) > len(rows):
        first_outputs = ranges(outputs[cumulative(counts)[:-1]], lengths)
        parts = _table(first_outputs, np.repeat(lengths, lengths), np.repeat(counts, lengths))
    return Jobs(table, len(span), int(lengths[-1]), int(cu_rows[-1]), int(outputs[-1]), parts)


def prefill_jobs(at: Addresses) -> Jobs:
    """Jobs for all the spans after the decodes, each against all the keys that it sees."""
    num_decodes = at.plan(count_decodes)
    cu_rows = at.batch.cu_rows[num_decodes:]
    counts = -(-np.diff(cu_rows) // PREFILL_TOKENS)
    span = np.repeat(np.arange(len(counts)), counts)
    rows = cu_rows[span] + ranges(0 * counts, counts) * PREFILL_TOKENS
    lengths = np.minimum(cu_rows[span + 1] - rows, PREFILL_TOKENS)
    positions = at.batch.positions_np[rows]
    table = _table(
        rows,
        lengths,
        positions,
        at.table_starts[num_decodes + span],
        np.zeros_like(rows),
        positions + lengths,
        rows - cu_rows[0],
        np.ones_like(rows),
    )
    num_tokens = int(cu_rows[-1] - cu_rows[0])
    return Jobs(table, len(span), PREFILL_TOKENS, num_tokens, num_tokens)


def _table(*columns: np.ndarray) -> mx.array:
    return metadata(np.array(columns).T)
