"""Which kernels a step's attention launches, and how. Its layers share the answer."""

import functools
from typing import NamedTuple

import mlx.core as mx

from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.jobs import (
    MAX_DECODE_TOKENS,
    Jobs,
    count_decodes,
    decode_jobs,
    prefill_jobs,
)
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.shaders import Launch, Template, page_template

MAX_HEAD_SIZE = 1024  # at which merge.metal fills the 32 KB of threadgroup memory
_MERGE_SPLITS = 8


class Attention(NamedTuple):
    attend: Launch
    inputs: tuple[mx.array, ...]  # its tables, jobs and scoring
    unused: mx.array  # for an input that this variant does not read
    merge: Launch | None
    parts: mx.array | None


def shaders_attend(layout: PageFormat) -> bool:
    """Whether attend.metal takes these heads. It loads four elements at a time."""
    sizes = (layout.head_size, layout.head_size_v)
    return all(0 < size <= MAX_HEAD_SIZE and size % 4 == 0 for size in sizes)


def can_write(layout: PageFormat, attn_params: AttentionParams) -> bool:
    """Whether attend.metal can also store a decode's keys. Under 8, they would be `constant`."""
    return (
        not (attn_params.latent or layout.bits) and min(layout.head_size, layout.head_size_v) >= 8
    )


def attention_launches(
    attn_metadata: AttentionMetadata,
    layout: PageFormat,
    page_words: int,
    attn_params: AttentionParams,
    writes: bool,
) -> list[Attention | int]:
    """In the order of the rows. An integer is a span to gather for MLX's own attention."""
    template, constants, unused = _variant(layout, attn_metadata.block_size, attn_params)
    heads, size = (
        attn_params.num_heads,
        layout.head_size if attn_params.latent else layout.head_size_v,
    )
    widest = max(layout.head_size + attn_params.latent * layout.head_size_v, size)

    def launches(jobs: Jobs) -> Attention:
        rows = jobs.max_tokens * heads // layout.num_kv_heads
        fragments, splits = _tiling(widest, rows if jobs.max_tokens <= MAX_DECODE_TOKENS else 16)
        dtype = layout.dtype if jobs.parts is None else mx.float32
        attend = Launch(
            "attend",
            page_words,
            [
                *template,
                ("FRAGMENTS", fragments),
                ("SPLITS", splits),
                ("Out", dtype),
                ("WRITES", writes),
            ],
            (32 * splits * jobs.num_jobs, -(-rows // (8 * fragments)), layout.num_kv_heads),
            [
                ((jobs.num_outputs, heads, 1, size), dtype),
                ((max(jobs.num_outputs, 8), heads), mx.float32),
            ],
            (32 * splits, 1, 1),
        )
        merge = Launch(
            "merge",
            None,
            [("T", layout.dtype), ("HEADS", heads), ("SIZE", size), ("SPLITS", _MERGE_SPLITS)],
            (32 * _MERGE_SPLITS, heads, jobs.num_tokens),
            [((jobs.num_tokens, heads, 1, size), layout.dtype)],
        )
        inputs = (attn_metadata.flat_block_tables, jobs.table, constants)
        return Attention(attend, inputs, unused, None if jobs.parts is None else merge, jobs.parts)

    plans: list[Attention | int] = []
    if num_decodes := attn_metadata.cached(count_decodes):
        plans.append(
            launches(decode_jobs(attn_metadata, attn_params.sliding_window, layout.num_kv_heads))
        )
    if prefills := range(num_decodes, len(attn_metadata.block_tables)):
        plans += (
            prefills if mlx_fuses(layout, attn_params) else [launches(prefill_jobs(attn_metadata))]
        )
    return plans


def mlx_fuses(layout: PageFormat, attn_params: AttentionParams) -> bool:
    """Whether MLX has a prefill kernel for this on Metal."""
    size = layout.head_size
    if attn_params.soft_cap or attn_params.latent or size != layout.head_size_v:
        return False
    # In float32, MLX's tiles for the largest heads would not fit threadgroup memory.
    return size in (64, 72, 80, 96, 128) or (size in (192, 256) and layout.dtype.size == 2)


@functools.cache
def _variant(
    layout: PageFormat, block_size: int, attn_params: AttentionParams
) -> tuple[Template, mx.array, mx.array]:
    """The template that every step shares, the `scoring` input, and one that is not read."""
    template: Template = [
        *page_template(layout, block_size),
        ("GROUP", attn_params.num_heads // layout.num_kv_heads),
        ("LATENT", attn_params.latent),
        ("WINDOW", attn_params.sliding_window),
        ("SOFT_CAP", bool(attn_params.soft_cap)),
        ("SINKS", attn_params.has_sinks),
    ]
    return (
        template,
        mx.array([attn_params.scale, attn_params.soft_cap]),
        mx.array([0] * 8, layout.dtype),
    )


def _tiling(size: int, rows: int) -> tuple[int, int]:
    """The fragments of 8 query rows that a threadgroup takes, and its SIMD groups.

    More SIMD groups mean fewer registers in each, but more partial scores for each to sum.
    """
    fragments = 1 if rows <= 8 else 2 if rows <= 16 or size > 256 else 4
    return fragments, 8 if size > (128 if fragments == 4 else 256) else min(4, -(-size // 32))
