"""Decides which kernels compute a step's attention, and with which templates and grids.

The decision depends only on the step and on a layer's format, so like layers share it.
"""

import functools
import itertools
from typing import NamedTuple

import mlx.core as mx

from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.jobs import Jobs, partition_jobs, prefill_jobs
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.routes import Route, router
from metal_plugin.kernels.shaders import THREADGROUP_BYTES, Launch, Template, page_template
from metal_plugin.kernels.tuning import Tuning

MAX_HEAD_SIZE = 1024


class AttentionLaunch(NamedTuple):
    """A launch of attend.metal or attend_rows.metal, and that of merge.metal which may follow."""

    attend: Launch
    inputs: tuple[mx.array, ...]  # The shader's `block_tables`, `jobs` and `attn_params`.
    placeholder: mx.array  # This is bound to any input that the kernel variant does not read.
    merge: Launch
    merge_table: mx.array | None  # If this is None, `attend` gives the final output.


class _Variant(NamedTuple):
    """The arguments of both attention shaders that are the same in every step."""

    template: Template
    attn_params: mx.array  # The shader's input of that name, which is (scale, soft_cap).
    placeholder: mx.array


def shaders_support(layout: PageFormat) -> bool:
    """Return whether attend.metal supports these head sizes. It loads four elements at a time."""
    sizes = (layout.head_size, layout.head_size_v)
    return all(0 < size <= MAX_HEAD_SIZE and size % 4 == 0 for size in sizes)


def can_fuse_write(layout: PageFormat, attn_params: AttentionParams, tuning: Tuning) -> bool:
    """Return whether attend.metal can also store a decode's keys and values, saving a launch.

    The kernel points at new and at cached keys through the same `device` pointer. With a head size
    under 8, MLX could bind the new ones as `constant` memory, which would not compile.
    """
    return (
        not (attn_params.latent or layout.bits)
        and min(layout.head_size, layout.head_size_v) >= 8
        and router(layout, attn_params, tuning).decode_route is Route.FEW_ROWS
    )


def attention_launches(
    attn_metadata: AttentionMetadata,
    layout: PageFormat,
    page_words: int,
    attn_params: AttentionParams,
    fuses_write: bool,
    tuning: Tuning,
) -> list[AttentionLaunch | int]:
    """Return the launches that compute a step's attention, in the order of the step's tokens.

    Adjacent spans of one route share a launch. A span that goes to MLX's attention appears as its
    index instead, for the caller to gather.
    """
    variant = _variant(layout, attn_metadata.block_size, attn_params)
    routes = router(layout, attn_params, tuning)
    num_heads, num_kv_heads = attn_params.num_heads, layout.num_kv_heads

    def launch_for(jobs: Jobs, route: Route) -> AttentionLaunch:
        tiling = routes.tiling(route, jobs.max_tokens)
        output_dtype = layout.dtype if jobs.merge_table is None else mx.float32
        template: Template = [
            *variant.template,
            ("FRAGMENTS", tiling.num_fragments),
            ("SPLITS", tiling.num_splits),
        ]
        if tiling.kernel == "attend":
            template += [("Out", output_dtype), ("WRITES", fuses_write)]
        else:
            template += [("KEYS", tiling.num_keys)]
        num_rows, num_threads = jobs.max_tokens * num_heads // num_kv_heads, tiling.num_threads
        num_tiles = -(-num_rows // (8 * tiling.num_fragments))
        grid = (num_threads * jobs.num_jobs, num_tiles, num_kv_heads)
        outputs = [
            ((jobs.num_outputs, num_heads, 1, routes.output_size), output_dtype),
            # `lse` has at least 8 elements, so that merge.metal never gets it as `constant` memory.
            ((max(jobs.num_outputs, 8), num_heads), mx.float32),
        ]
        attend = Launch(tiling.kernel, page_words, template, grid, outputs, (num_threads, 1, 1))
        merge = merge_launch(layout.dtype, jobs.num_tokens, num_heads, routes.output_size)
        inputs = (attn_metadata.flat_block_tables, jobs.table, variant.attn_params)
        return AttentionLaunch(attend, inputs, variant.placeholder, merge, jobs.merge_table)

    launches: list[AttentionLaunch | int] = []
    start, window = 0, attn_params.sliding_window
    for route, group in itertools.groupby(attn_metadata.batch.spans, routes.route):
        spans = list(group)
        stop = start + len(spans)
        if route is Route.GATHER:
            launches += range(start, stop)
        elif route is Route.PREFILL:  # These are the longest spans, and so the last.
            launches.append(launch_for(prefill_jobs(attn_metadata, start), route))
        else:
            sizes = [routes.partition_size(span, route) for span in spans]
            # Many rows are merged even from one partition, which halves the kernels to compile.
            merges = route is Route.MANY_ROWS
            jobs = partition_jobs(attn_metadata, slice(start, stop), window, sizes, merges)
            launches.append(launch_for(jobs, route))
        start = stop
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
