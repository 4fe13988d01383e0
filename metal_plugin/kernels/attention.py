"""Which kernels a step's attention launches, and how. Its layers share the answer."""

import functools
from typing import NamedTuple

import mlx.core as mx

from metal_plugin.kernels.addresses import Addresses
from metal_plugin.kernels.interface import PageFormat, Scoring
from metal_plugin.kernels.jobs import Jobs, count_decodes, decode_jobs, prefill_jobs
from metal_plugin.kernels.shaders import Launch, Template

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
    sizes = (layout.key_size, layout.value_size)
    return all(0 < size <= MAX_HEAD_SIZE and size % 4 == 0 for size in sizes)


def can_write(layout: PageFormat, scoring: Scoring) -> bool:
    """Whether attend.metal can also store a decode's keys. Under 8, they would be `constant`."""
    return not scoring.latent and min(layout.key_size, layout.value_size) >= 8


def plan_attention(
    at: Addresses, layout: PageFormat, page_words: int, scoring: Scoring, writes: bool
) -> list[Attention | int]:
    """In the order of the rows. An integer is a span to gather for MLX's own attention."""
    template, constants, unused, splits, size = _variant(layout, at.block_size, scoring)
    heads = scoring.num_heads

    def launches(jobs: Jobs) -> Attention:
        rows = jobs.max_tokens * heads // layout.num_heads
        fragments = 1 if rows <= 8 else 2
        dtype = layout.dtype if jobs.parts is None else mx.float32
        attend = Launch(
            "attend",
            page_words,
            [*template, ("FRAGMENTS", fragments), ("Out", dtype), ("WRITES", writes)],
            (32 * splits * jobs.num_jobs, -(-rows // (8 * fragments)), layout.num_heads),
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
        inputs = (at.flat_tables, jobs.table, constants)
        return Attention(attend, inputs, unused, None if jobs.parts is None else merge, jobs.parts)

    plans: list[Attention | int] = []
    if num_decodes := at.plan(count_decodes):
        plans.append(launches(decode_jobs(at, scoring.window, layout.num_heads)))
    if prefills := range(num_decodes, len(at.tables)):
        plans += prefills if _mlx_fuses(layout, scoring) else [launches(prefill_jobs(at))]
    return plans


def _mlx_fuses(layout: PageFormat, scoring: Scoring) -> bool:
    """Whether MLX has a prefill kernel for this on Metal."""
    size = layout.key_size
    if scoring.soft_cap or scoring.latent or size != layout.value_size:
        return False
    # In float32, MLX's tiles for the largest heads would not fit threadgroup memory.
    return size in (64, 72, 80, 96, 128) or (size in (192, 256) and layout.dtype.size == 2)


class _Variant(NamedTuple):
    template: Template
    constants: mx.array
    unused: mx.array
    splits: int
    output_size: int


@functools.cache
def _variant(layout: PageFormat, block_size: int, scoring: Scoring) -> _Variant:
    width = layout.key_size + layout.value_size
    query_size = width if scoring.latent else layout.key_size
    output_size = layout.key_size if scoring.latent else layout.value_size
    # More SIMD groups mean fewer registers in each, but more partial scores for each to sum.
    size = max(query_size, output_size)
    splits = 8 if size > 256 else min(4, -(-size // 32))
    template: Template = [
        ("T", layout.dtype),
        ("BLOCK", block_size),
        ("KV_HEADS", layout.num_heads),
        ("GROUP", scoring.num_heads // layout.num_heads),
        ("WIDTH", width),
        ("QUERY_SIZE", query_size),
        ("OUTPUT_SIZE", output_size),
        ("VALUE_AT", 0 if scoring.latent else layout.key_size),
        ("SPLITS", splits),
        ("WINDOW", scoring.window),
        ("SOFT_CAP", bool(scoring.soft_cap)),
        ("SINKS", scoring.has_sinks),
    ]
    constants = mx.array([scoring.scale, scoring.soft_cap])
    return _Variant(template, constants, mx.array([0] * 8, layout.dtype), splits, output_size)
