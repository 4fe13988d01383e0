"""Divides the attention of a step into the jobs that attend.metal and attend_rows.metal run.

A job is a few consecutive query tokens of one sequence against one range of its keys. A decode
has too few tokens to fill the GPU, so its keys are split into partitions with one job each, and
merge.metal combines their outputs. So has a span with drafts, and a tail, which is a short
prefill. A longer prefill is split by tokens instead, and needs no merge.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from metal_plugin.input_batch import cumulative, ranges
from metal_plugin.kernels.metadata import AttentionMetadata, shader_ints

# A span of up to this many tokens counts as a decode, as it does in MLX's attention.
MAX_DECODE_TOKENS = 8
# A span of one token and its drafts has up to this many tokens.
MAX_VERIFY_TOKENS = 16
# The number of keys in a partition of a decode. Those of a span with more rows are multiples of it.
PARTITION = 256
# A longer span of up to this many tokens is a tail. What follows a hybrid model's last checkpoint
# in a prompt is never longer.
MAX_TAIL_TOKENS = 64
# The number of query tokens in a job of a prefill.
PREFILL_TOKENS = 16


class _JobColumns(NamedTuple):
    """The columns of the job table, in the order in which attend.metal reads them.

    Each is [num_jobs].
    """

    first_token: np.ndarray  # The index in the step of the job's first query token.
    num_tokens: np.ndarray
    first_position: np.ndarray  # The position of the job's first query token in its sequence.
    block_table_start: np.ndarray  # The start of the sequence's table in `flat_block_tables`.
    key_start: np.ndarray  # The job covers the keys at positions [key_start, key_stop).
    key_stop: np.ndarray
    first_output: np.ndarray  # The output row that the job's first query token is written to.
    owns_sink: np.ndarray  # This is set in one job per token, so that a sink is counted once.


_NUM_COLUMNS = len(_JobColumns._fields)
_POSITION_COLUMN = _JobColumns._fields.index("first_position")


class Jobs(NamedTuple):
    """The jobs of one launch of attention."""

    table: mx.array  # The flattened [num_jobs, 8] table whose columns are `_JobColumns`.
    num_jobs: int
    max_tokens: int  # The largest number of query tokens in one job.
    num_tokens: int  # The number of query tokens that the jobs cover together.
    num_outputs: int  # The number of output rows, which is one per token and partition.
    # The flattened [num_tokens, 3] table for merge.metal, or None if each token has one output.
    merge_table: mx.array | None = None


class _DecodeJobs(NamedTuple):
    """The part of a step's decode `Jobs` that does not depend on the tokens' exact positions."""

    table: np.ndarray  # The flattened job table, read-only, with zeros for the positions.
    first_tokens: np.ndarray  # The index in the step of each job's first query token.
    max_tokens: int
    num_tokens: int
    num_outputs: int
    merge_table: mx.array | None


def count_spans(attn_metadata: AttentionMetadata, max_len: int) -> int:
    """Return how many spans have up to `max_len` tokens. Spans are sorted, so these come first."""
    return sum(span.query_len <= max_len for span in attn_metadata.batch.spans)


def keys_per_partition(num_kv_heads: int) -> int:
    """Return the number of keys in a partition of a decode."""
    # A job gets threadgroups for each KV head, so with one head it takes more to fill the GPU.
    return PARTITION if num_kv_heads > 1 else PARTITION // 2


def partition_jobs(
    attn_metadata: AttentionMetadata,
    spans: slice,
    sliding_window: int,
    partition_sizes: Sequence[int],
    always_merges: bool,
) -> Jobs:
    """Return one job for each partition of the keys that each of these spans can see.

    `partition_sizes` has one number of keys for each span. Unless `always_merges`, there is no
    merge table if each span has a single partition.
    """
    # These are plain tuples because they are built and hashed for every request in every step.
    extents = tuple(
        (
            len(block_table),
            span.query_len,
            partition_size,
            max(span.num_computed_tokens - sliding_window + 1, 0) // partition_size
            if sliding_window
            else 0,
            (span.num_computed_tokens + span.query_len - 1) // partition_size,
        )
        for span, block_table, partition_size in zip(
            attn_metadata.batch.spans[spans],
            attn_metadata.block_tables[spans],
            partition_sizes,
            strict=True,
        )
    )
    first_token = attn_metadata.batch.query_start_loc.item(spans.start)
    table_start = sum(map(len, attn_metadata.block_tables[: spans.start]))
    cached = _partitioned(extents, always_merges, first_token, table_start)
    table = cached.table.copy()  # All the engines of a process share the cached table.
    table[_POSITION_COLUMN::_NUM_COLUMNS] = attn_metadata.batch.positions_np[cached.first_tokens]
    return Jobs(
        mx.array(table),
        len(cached.first_tokens),
        cached.max_tokens,
        cached.num_tokens,
        cached.num_outputs,
        cached.merge_table,
    )


@functools.lru_cache(maxsize=16)
def _partitioned(
    extents: tuple[tuple[int, int, int, int, int], ...],
    always_merges: bool,
    first_token: int,
    table_start: int,
) -> _DecodeJobs:
    """Lay out the jobs of some adjacent spans, leaving out the positions of their tokens.

    `extents` has, for each span, the length of its block table, its query length, the size of its
    partitions, and the first and last of them that it sees. These rarely change between steps,
    hence the cache. The last two arguments are the first span's places among the step's tokens and
    in its block tables.
    """
    block_table_lens, query_lens, sizes, first_partitions, last_partitions = np.array(extents).T
    query_start_loc = cumulative(query_lens)
    num_partitions = last_partitions - first_partitions + 1
    job_spans = np.arange(len(extents)).repeat(num_partitions)
    job_partitions = ranges(first_partitions, num_partitions)
    output_start_loc = cumulative(query_lens[job_spans])
    first_tokens = first_token + query_start_loc[job_spans]
    columns = _JobColumns(
        first_token=first_tokens,
        num_tokens=query_lens[job_spans],
        first_position=0 * first_tokens,
        block_table_start=table_start + cumulative(block_table_lens)[job_spans],
        key_start=job_partitions * sizes[job_spans],
        key_stop=(job_partitions + 1) * sizes[job_spans],
        first_output=output_start_loc[:-1],
        owns_sink=job_partitions == first_partitions[job_spans],
    )
    table = np.array(columns, np.int32).T.ravel()
    table.flags.writeable = False
    merge_table = None
    if always_merges or len(job_spans) > len(extents):
        # A span's jobs write consecutive output rows, so a token's rows are `query_len` apart.
        first_outputs = ranges(output_start_loc[cumulative(num_partitions)[:-1]], query_lens)
        strides, counts = query_lens.repeat(query_lens), num_partitions.repeat(query_lens)
        merge_table = _shader_table(first_outputs, strides, counts)
    return _DecodeJobs(
        table,
        first_tokens,
        max_tokens=int(query_lens[-1]),  # Spans are sorted by length.
        num_tokens=int(query_start_loc[-1]),
        num_outputs=int(output_start_loc[-1]),
        merge_table=merge_table,
    )


def prefill_jobs(attn_metadata: AttentionMetadata, first_span: int) -> Jobs:
    """Return the jobs of the spans from `first_span` on. Each covers every key that it can see."""
    query_start_loc = attn_metadata.batch.query_start_loc[first_span:]
    jobs_per_span = -(-np.diff(query_start_loc) // PREFILL_TOKENS)
    job_spans = np.repeat(np.arange(len(jobs_per_span)), jobs_per_span)
    offsets_in_span = ranges(0 * jobs_per_span, jobs_per_span) * PREFILL_TOKENS
    first_tokens = query_start_loc[job_spans] + offsets_in_span
    job_lens = np.minimum(query_start_loc[job_spans + 1] - first_tokens, PREFILL_TOKENS)
    positions = attn_metadata.batch.positions_np[first_tokens]
    columns = _JobColumns(
        first_token=first_tokens,
        num_tokens=job_lens,
        first_position=positions,
        block_table_start=attn_metadata.block_table_starts[first_span + job_spans],
        key_start=np.zeros_like(first_tokens),
        key_stop=positions + job_lens,
        first_output=first_tokens - query_start_loc[0],
        owns_sink=np.ones_like(first_tokens),
    )
    num_tokens = int(query_start_loc[-1] - query_start_loc[0])
    return Jobs(_shader_table(*columns), len(job_spans), PREFILL_TOKENS, num_tokens, num_tokens)


def _shader_table(*columns: np.ndarray) -> mx.array:
    """Return the table that has these columns, flattened row by row as a shader input."""
    return shader_ints(np.array(columns).T)
