"""Decides which kernels compute a step's attention, and with which templates and grids.

The decision depends only on the step and on a layer's format, so like layers share it.
"""

import functools
from typing import NamedTuple

import mlx.core as mx

from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.jobs import (
    MAX_DECODE_TOKENS,
    Jobs,
    count_spans,
    decode_jobs,
    prefill_jobs,
    tail_jobs,
)
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.shaders import THREADGROUP_BYTES, Launch, Template, page_template

MAX_HEAD_SIZE = 1024


class AttentionLaunch(NamedTuple):
    """A launch of attend.metal, and the launch of merge.metal that may have to follow it."""

    attend: Launch
    inputs: tuple[mx.array, ...]  # The shader's `block_tables`, `jobs` and `attn_params`.
    placeholder: mx.array  # This is bound to any input that the kernel variant does not read.
    merge: Launch
    merge_table: mx.array | None  # If this is None, `attend` gives the final output.


class _Variant(NamedTuple):
    """The arguments of attend.metal that are the same in every step."""

    template: Template
    attn_params: mx.array  # The shader's input of that name, which is (scale, soft_cap).
    placeholder: mx.array


def shaders_support(layout: PageFormat) -> bool:
    """Return whether attend.metal supports these head sizes. It loads four elements at a time."""
    sizes = (layout.head_size, layout.head_size_v)
    return all(0 < size <= MAX_HEAD_SIZE and size % 4 == 0 for size in sizes)


def can_fuse_write(layout: PageFormat, attn_params: AttentionParams) -> bool:
    """Return whether attend.metal can also store a decode's keys and values, saving a launch.

    The kernel points at new and at cached keys through the same `device` pointer. With a head size
    under 8, MLX could bind the new ones as `constant` memory, which would not compile.
    """
    return (
        not (attn_params.latent or layout.bits) and min(layout.head_size, layout.head_size_v) >= 8
    )


def mlx_takes(attn_params: AttentionParams) -> bool:
    """Return whether MLX's attention can take a prefill of this kind, fused or not."""
    return not (attn_params.soft_cap or attn_params.latent)


def attention_launches(
    attn_metadata: AttentionMetadata,
    layout: PageFormat,
    page_words: int,
    attn_params: AttentionParams,
    fuses_write: bool,
    max_paged_len: int,
) -> list[AttentionLaunch | int]:
    """Return the launches that compute a step's attention, in the order of the step's tokens.

    All decodes share one launch, and so do all tails of up to `max_paged_len` tokens. If MLX can
    take the longer prefills, each of them appears as its span index, for the caller to gather and
    pass to MLX. Otherwise they share a third launch.
    """
    variant = _variant(layout, attn_metadata.block_size, attn_params)
    num_heads, num_kv_heads = attn_params.num_heads, layout.num_kv_heads
    query_size = layout.head_size + attn_params.latent * layout.head_size_v
    output_size = layout.head_size if attn_params.latent else layout.head_size_v

    def launch_for(jobs: Jobs, is_prefill: bool = False) -> AttentionLaunch:
        # A query row is one token in one of the query heads that share a KV head.
        num_rows = jobs.max_tokens * num_heads // num_kv_heads
        # A tail has the tiling of the longest decode, so that it needs no kernel of its own.
        tiled_rows = min(num_rows, MAX_DECODE_TOKENS * num_heads // num_kv_heads)
        num_fragments, num_splits = _tiling(
            max(query_size, output_size), 16 if is_prefill else tiled_rows
        )
        output_dtype = layout.dtype if jobs.merge_table is None else mx.float32
        template: Template = [
            *variant.template,
            ("FRAGMENTS", num_fragments),
            ("SPLITS", num_splits),
            ("Out", output_dtype),
            ("WRITES", fuses_write),
        ]
        grid = (32 * num_splits * jobs.num_jobs, -(-num_rows // (8 * num_fragments)), num_kv_heads)
        outputs = [
            ((jobs.num_outputs, num_heads, 1, output_size), output_dtype),
            # `lse` has at least 8 elements, so that merge.metal never gets it as `constant` memory.
            ((max(jobs.num_outputs, 8), num_heads), mx.float32),
        ]
        attend = Launch("attend", page_words, template, grid, outputs, (32 * num_splits, 1, 1))
        merge = merge_launch(layout.dtype, jobs.num_tokens, num_heads, output_size)
        inputs = (attn_metadata.flat_block_tables, jobs.table, variant.attn_params)
        return AttentionLaunch(attend, inputs, variant.placeholder, merge, jobs.merge_table)

    launches: list[AttentionLaunch | int] = []
    if num_decodes := attn_metadata.cached(count_spans, MAX_DECODE_TOKENS):
        jobs = decode_jobs(attn_metadata, attn_params.sliding_window, num_kv_heads)
        launches.append(launch_for(jobs))
    if (num_paged := attn_metadata.cached(count_spans, max_paged_len)) > num_decodes:
        tails = slice(num_decodes, num_paged)
        launches.append(launch_for(tail_jobs(attn_metadata, attn_params.sliding_window, tails)))
    if prefill_spans := range(num_paged, len(attn_metadata.block_tables)):
        if mlx_takes(attn_params):
            launches += prefill_spans
        else:
            launches.append(launch_for(prefill_jobs(attn_metadata, num_paged), is_prefill=True))
    return launches


def merge_launch(dtype: mx.Dtype, num_tokens: int, num_heads: int, head_size: int) -> Launch:
    """Return the launch of merge.metal whose output is [num_tokens, num_heads, 1, head_size]."""
    # Each SIMD group keeps a float32 sum of `head_size` elements in threadgroup memory.
    num_splits = min(8, THREADGROUP_BYTES // (4 * head_size))
    template: Template = [
        ("T", dtype),
        ("HEADS", num_heads),
        ("SIZE", head_size),
        ("SPLITS", num_splits),
    ]
    grid = (32 * num_splits, num_heads, num_tokens)
    return Launch("merge", None, template, grid, [((num_tokens, num_heads, 1, head_size), dtype)])


def decode_query_lens(layout: PageFormat, attn_params: AttentionParams) -> list[int]:
    """Return one query length for each tiling of attend.metal that a step's decodes can launch.

    Each is the shortest of several tokens that has its tiling, or 1 if there is no such length.
    """
    query_size = layout.head_size + attn_params.latent * layout.head_size_v
    head_size = max(query_size, layout.head_size_v)
    queries_per_kv = attn_params.num_heads // layout.num_kv_heads
    query_lens: dict[tuple[int, int], int] = {}
    for query_len in (*range(2, MAX_DECODE_TOKENS + 1), 1):
        query_lens.setdefault(_tiling(head_size, query_len * queries_per_kv), query_len)
    return sorted(query_lens.values())


@functools.cache
def _variant(layout: PageFormat, block_size: int, attn_params: AttentionParams) -> _Variant:
    template: Template = [
        *page_template(layout, block_size),
        ("GROUP", attn_params.num_heads // layout.num_kv_heads),
        ("LATENT", attn_params.latent),
        ("WINDOW", attn_params.sliding_window),
        ("SOFT_CAP", bool(attn_params.soft_cap)),
        ("SINKS", attn_params.has_sinks),
    ]
    return _Variant(
        template,
        attn_params=mx.array([attn_params.scale, attn_params.soft_cap]),
        placeholder=mx.array([0] * 8, layout.dtype),
    )


def _tiling(head_size: int, num_rows: int) -> tuple[int, int]:
    """Return the template arguments FRAGMENTS and SPLITS of attend.metal.

    A threadgroup takes FRAGMENTS times 8 query rows, and divides the head's dimensions among
    SPLITS SIMD groups. With more SIMD groups each needs fewer registers, but has more partial
    scores to sum.
    """
    num_fragments = 1 if num_rows <= 8 else 2 if num_rows <= 16 or head_size > 256 else 4
    if head_size > (128 if num_fragments == 4 else 256):
        return num_fragments, 8
    return num_fragments, min(4, -(-head_size // 32))
