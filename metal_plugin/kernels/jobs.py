"""Divides a step's attention into the jobs that attend.metal runs."""

import functools
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from metal_plugin.input_batch import cumulative, ranges
from metal_plugin.kernels.metadata import AttentionMetadata, shader_ints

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


def count_decodes(attn_metadata: AttentionMetadata) -> int:
    return sum(span.query_len <= MAX_DECODE_TOKENS for span in attn_metadata.batch.spans)


def decode_jobs(attn_metadata: AttentionMetadata, window: int, num_heads: int) -> Jobs:
    """One job for each partition of each decode's visible keys."""
    size = PARTITION if num_heads > 1 else PARTITION // 2  # Each KV head has its threadgroups.
    extents = tuple(
        (
            len(table),
            length,
            max(position - window + 1, 0) // size if window else 0,
            (position + length - 1) // size,
        )
        for (position, length, _, _), table in zip(
            attn_metadata.batch.spans, attn_metadata.block_tables, strict=True
        )
        if length <= MAX_DECODE_TOKENS
    )
    table, rows, rest = _partitioned(extents, size)
    table[2::8] = attn_metadata.batch.positions_np[rows]
    return Jobs(mx.array(table), *rest)


@functools.lru_cache(maxsize=8)  # From one step to the next, only the positions usually change.
def _partitioned(
    extents: tuple[tuple[int, ...], ...], size: int
) -> tuple[np.ndarray, np.ndarray, tuple[Any, ...]]:
    """The table without positions, each job's first row, and the other fields of `Jobs`."""
    table_lengths, lengths, first, last = np.array(extents).T
    query_start_loc, counts = cumulative(lengths), last - first + 1
    span = np.arange(len(counts)).repeat(counts)
    partition, rows, outputs = (
        ranges(first, counts),
        query_start_loc[span],
        cumulative(lengths[span]),
    )
    columns: tuple[np.ndarray, ...] = (
        rows,
        lengths[span],
        0 * rows,
        cumulative(table_lengths)[span],
    )
    columns += (partition * size, (partition + 1) * size, outputs[:-1], partition == first[span])
    parts = None
    if len(span) > len(counts):
        first_outputs = ranges(outputs[cumulative(counts)[:-1]], lengths)
        parts = _table(first_outputs, lengths.repeat(lengths), counts.repeat(lengths))
    rest = (len(span), int(lengths[-1]), int(query_start_loc[-1]), int(outputs[-1]), parts)
    return np.array(columns, np.int32).T.ravel(), rows, rest


def prefill_jobs(attn_metadata: AttentionMetadata) -> Jobs:
    """Jobs for all the spans after the decodes, each against all the keys that it sees."""
    num_decodes = attn_metadata.cached(count_decodes)
    query_start_loc = attn_metadata.batch.query_start_loc[num_decodes:]
    counts = -(-np.diff(query_start_loc) // PREFILL_TOKENS)
    span = np.repeat(np.arange(len(counts)), counts)
    rows = query_start_loc[span] + ranges(0 * counts, counts) * PREFILL_TOKENS
    lengths = np.minimum(query_start_loc[span + 1] - rows, PREFILL_TOKENS)
    positions = attn_metadata.batch.positions_np[rows]
    table = _table(
        rows,
        lengths,
        positions,
        attn_metadata.block_table_starts[num_decodes + span],
        np.zeros_like(rows),
        positions + lengths,
        rows - query_start_loc[0],
        np.ones_like(rows),
    )
    num_tokens = int(query_start_loc[-1] - query_start_loc[0])
    return Jobs(table, len(span), PREFILL_TOKENS, num_tokens, num_tokens)


def _table(*columns: np.ndarray) -> mx.array:
    return shader_ints(np.array(columns).T)
