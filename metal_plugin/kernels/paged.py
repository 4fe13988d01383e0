"""Attention pages in a slab, served by the shaders."""

import functools
from typing import NamedTuple

import mlx.core as mx

from metal_plugin.kernels.addresses import Addresses, metadata
from metal_plugin.kernels.interface import PageFormat, Scoring
from metal_plugin.kernels.jobs import Jobs, count_decodes, decode_jobs, prefill_jobs
from metal_plugin.kernels.shaders import Launcher, Slab, Template

MAX_HEAD_SIZE = 1024  # at which merge.metal fills the 32 KB of threadgroup memory
_MERGE_SPLITS = 8


class ShaderPages:
    holds_scores = False

    def __init__(self, launcher: Launcher, slab: Slab, layout: PageFormat, block_size: int) -> None:
        self._launcher, self._slab, self.layout = launcher, slab, layout
        self._block_size = block_size
        self._width = layout.key_size + layout.value_size
        self._template: Template = [
            ("T", layout.dtype),
            ("BLOCK", block_size),
            ("KV_HEADS", layout.num_heads),
            ("KEY_SIZE", layout.key_size),
            ("VALUE_SIZE", layout.value_size),
        ]

    def write(self, keys: mx.array, values: mx.array, at: Addresses, span: int | None) -> None:
        slots = at.plan(_slots, span)
        inputs = [keys, values if values.size else keys, slots]  # An empty array has no buffer.
        grid = (self._width, self.layout.num_heads, keys.shape[0])
        self._launcher.on_slab("write", self._slab, inputs, self._template, grid)

    def gather(self, at: Addresses, span: int, start: int, stop: int) -> tuple[mx.array, mx.array]:
        layout, length = self.layout, stop - start
        keys, values = self._launcher.on_slab(
            "gather",
            self._slab,
            [at.flat_tables, mx.array([int(at.table_starts[span]), start, length])],
            self._template,
            (self._width, length, layout.num_heads),
            [
                ((1, layout.num_heads, length, max(size, 1)), layout.dtype)
                for size in (layout.key_size, layout.value_size)
            ],
        )
        return keys, values if layout.value_size else values[..., :0]

    def attend(
        self, queries: mx.array, at: Addresses, scoring: Scoring, sinks: mx.array | None
    ) -> mx.array:
        num_decodes, num_spans = at.plan(count_decodes), len(at.tables)
        outputs = []
        if num_decodes:
            jobs = at.plan(decode_jobs, scoring.window)
            outputs.append(self._run_jobs(queries, at, jobs, scoring, sinks))
        if _mlx_fuses(self.layout, scoring):
            for span in range(num_decodes, num_spans):
                outputs.append(self._gather_and_attend(queries, at, span, scoring, sinks))
        elif num_decodes < num_spans:
            outputs.append(self._run_jobs(queries, at, at.plan(prefill_jobs), scoring, sinks))
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def _gather_and_attend(
        self, queries: mx.array, at: Addresses, span: int, scoring: Scoring, sinks: mx.array | None
    ) -> mx.array:
        """Prefill through MLX's fused attention, which has Apple's tuning for each chip."""
        position, length, *_ = at.batch.spans[span]
        row = int(at.batch.cu_rows[span])
        output = mx.fast.scaled_dot_product_attention(
            queries[row : row + length].swapaxes(0, 2),
            *self.gather(at, span, scoring.first_visible(position), position + length),
            scale=scoring.scale,
            mask="causal",
            window_size=scoring.window or -1,
            sinks=sinks,
            # Left to itself, MLX would hold all the scores for heads this large.
            force_fused=self.layout.key_size > 128 and mx.default_device() == mx.gpu,
        )
        return output.swapaxes(0, 2)

    def _run_jobs(
        self, queries: mx.array, at: Addresses, jobs: Jobs, scoring: Scoring, sinks: mx.array | None
    ) -> mx.array:
        layout, heads = self.layout, scoring.num_heads
        shape = _attend_shape(layout, self._block_size, scoring)
        rows = jobs.max_tokens * heads // layout.num_heads
        fragments = 1 if rows <= 8 else 2
        dtype = layout.dtype if jobs.parts is None else mx.float32
        outputs, weights = self._launcher.on_slab(
            "attend",
            self._slab,
            [
                queries,
                at.flat_tables,
                jobs.table,
                shape.scoring,
                shape.scoring if sinks is None else sinks,
            ],
            [*shape.template, ("FRAGMENTS", fragments), ("Out", dtype)],
            (32 * shape.splits * jobs.num_jobs, -(-rows // (8 * fragments)), layout.num_heads),
            [
                ((jobs.num_outputs, heads, 1, shape.output_size), dtype),
                ((max(jobs.num_outputs, 8), heads), mx.float32),
            ],
            (32 * shape.splits, 1, 1),
        )
        if jobs.parts is None:
            return outputs
        return self._launcher.off_slab(
            "merge",
            inputs=[outputs, weights, jobs.parts],
            template=[
                ("T", layout.dtype),
                ("HEADS", heads),
                ("SIZE", shape.output_size),
                ("SPLITS", _MERGE_SPLITS),
            ],
            grid=(32 * _MERGE_SPLITS, heads, jobs.num_tokens),
            threadgroup=(32 * _MERGE_SPLITS, 1, 1),
            output_shapes=[(jobs.num_tokens, heads, 1, shape.output_size)],
            output_dtypes=[layout.dtype],
        )[0]


def shaders_attend(layout: PageFormat) -> bool:
    """Whether attend.metal takes these heads. It loads four elements at a time."""
    sizes = (layout.key_size, layout.value_size)
    return all(0 < size <= MAX_HEAD_SIZE and size % 4 == 0 for size in sizes)


def _slots(at: Addresses, span: int | None) -> mx.array:
    return metadata(at.new_slots(span))


def _mlx_fuses(layout: PageFormat, scoring: Scoring) -> bool:
    """Whether MLX has a prefill kernel for this on Metal."""
    size = layout.key_size
    if scoring.soft_cap or scoring.latent or size != layout.value_size:
        return False
    # In float32, MLX's tiles for the largest heads would not fit threadgroup memory.
    return size in (64, 72, 80, 96, 128) or (size in (192, 256) and layout.dtype.size == 2)


class _AttendShape(NamedTuple):
    template: Template
    scoring: mx.array
    splits: int
    output_size: int


@functools.cache
def _attend_shape(layout: PageFormat, block_size: int, scoring: Scoring) -> _AttendShape:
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
    return _AttendShape(template, mx.array([scoring.scale, scoring.soft_cap]), splits, output_size)
