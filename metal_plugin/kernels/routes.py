"""Chooses the kernel, the tiling and the partitions with which one span attends.

A query row is one token in one of the query heads that share a KV head. The choices follow from a
span's own rows and context, so that its result does not depend on what else is in the batch.
"""

import functools
from enum import Enum, auto
from typing import NamedTuple

from metal_plugin.input_batch import Span
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS, MAX_VERIFY_TOKENS, keys_per_partition
from metal_plugin.kernels.shaders import THREADGROUP_BYTES
from metal_plugin.kernels.tuning import Tuning

# Up to this many query rows are too few to give each of a threadgroup's SIMD groups its own.
FEW_ROWS = 16
# MLX gives up to this many query rows to its decode kernels, which an M1 or M2 can refuse.
_MLX_DECODE_ROWS = 32
# Drafts gather no fewer keys than this, since a gather costs launches for each sequence.
MIN_GATHERED_KEYS = 4096
# An M1 or M2 runs a threadgroup of 384 threads however many registers each of them takes.
_MAX_SIMD_GROUPS = 12
# A span's partitions grow only while it keeps this many threadgroups: one for each core of the
# largest GPU.
_MIN_THREADGROUPS = 80
# They stop growing at this many keys for each query row. Their outputs, written once and read once,
# then add a twelfth to the bytes of a 16-bit cache.
_KEYS_PER_ROW = 24


class Route(Enum):
    """The way in which a span attends. Adjacent spans of one route share a launch, if any."""

    FEW_ROWS = auto()  # In partitions, on attend.metal.
    MANY_ROWS = auto()  # In partitions, on attend_rows.metal if it takes the layer.
    PREFILL = auto()  # In jobs of some tokens against all their keys, on attend.metal.
    GATHER = auto()  # On a copy of its context, with MLX's attention.


class Tiling(NamedTuple):
    """A kernel, and how one of its threadgroups divides its work."""

    kernel: str
    num_fragments: int  # A threadgroup takes this many times 8 query rows.
    num_splits: int  # This many SIMD groups divide a head's dimensions.
    num_keys: int = 0  # attend_rows.metal stages this many keys at a time.

    @property
    def num_threads(self) -> int:
        return 32 * self.num_splits * (self.num_fragments if self.num_keys else 1)


def mlx_takes(attn_params: AttentionParams) -> bool:
    """Return whether MLX's attention can take a prefill of this kind, fused or not."""
    return not (attn_params.soft_cap or attn_params.latent)


def num_keys(span: Span, attn_params: AttentionParams) -> int:
    """Return how many keys the tokens of a span attend to together."""
    position = span.num_computed_tokens
    return position + span.query_len - attn_params.first_visible(position)


class Router:
    """Makes those choices for one kind of attention. `router` returns a shared instance."""

    def __init__(self, layout: PageFormat, attn_params: AttentionParams, tuning: Tuning) -> None:
        self._layout, self._attn_params, self._tuning = layout, attn_params, tuning
        self._group = attn_params.num_heads // layout.num_kv_heads
        self._min_partition = keys_per_partition(layout.num_kv_heads)
        self.output_size = layout.head_size if attn_params.latent else layout.head_size_v
        self._widest = None if attn_params.latent else _widest_tiling(layout, tuning.row_registers)
        is_few = self._group <= FEW_ROWS or self._widest is None
        self.decode_route = Route.FEW_ROWS if is_few else Route.MANY_ROWS

    def route(self, span: Span) -> Route:
        if span.query_len == 1:
            return self.decode_route
        if span.query_len > self._tuning.max_paged_len:
            return Route.GATHER if mlx_takes(self._attn_params) else Route.PREFILL
        if self._tuning.gathers_drafts and self.can_gather_drafts(span):
            return Route.GATHER
        return Route.FEW_ROWS if span.query_len * self._group <= FEW_ROWS else Route.MANY_ROWS

    def can_gather_drafts(self, span: Span) -> bool:
        """Return whether a span goes to MLX's attention if the tuner has chosen that for drafts."""
        return (
            span.query_len <= MAX_VERIFY_TOKENS
            and not self._attn_params.single_token
            and span.query_len * self._group > _MLX_DECODE_ROWS
            and num_keys(span, self._attn_params) >= MIN_GATHERED_KEYS
            and mlx_takes(self._attn_params)
        )

    def tiling(self, route: Route, query_len: int) -> Tiling:
        """Return the tiling of a launch whose longest span has `query_len` tokens."""
        if route is not Route.MANY_ROWS:
            return self._attend_tiling(16 if route is Route.PREFILL else query_len * self._group)
        if self._widest is None:
            return self._attend_tiling(2 * FEW_ROWS)
        # Each tiling is compiled at start-up, so a few lengths stand for all the shorter ones.
        for limit in (1, MAX_DECODE_TOKENS, MAX_VERIFY_TOKENS):
            if query_len <= limit:
                num_fragments = -(-limit * self._group // 8)
                num_tiles = -(-num_fragments // self._widest.num_fragments)
                return self._widest._replace(num_fragments=-(-num_fragments // num_tiles))
        return self._widest

    def partition_size(self, span: Span, route: Route) -> int:
        """Return the number of keys in each partition of a span that attends in partitions."""
        if span.query_len == 1 and route is Route.FEW_ROWS:
            return self._min_partition
        num_rows = span.query_len * self._group
        num_tiles = -(-num_rows // (8 * self.tiling(route, span.query_len).num_fragments))
        work = num_keys(span, self._attn_params) * num_tiles * self._layout.num_kv_heads
        size = min(_KEYS_PER_ROW * num_rows, -(-work // _MIN_THREADGROUPS))
        return -(-size // self._min_partition) * self._min_partition

    def partial_bytes(self, span: Span) -> int:
        """Return about how many bytes the outputs of a span's partitions take until the merge."""
        if (route := self.route(span)) in (Route.PREFILL, Route.GATHER):
            return 0
        num_partitions = -(-num_keys(span, self._attn_params) // self.partition_size(span, route))
        num_rows = span.query_len * self._attn_params.num_heads
        return num_partitions * num_rows * 4 * (self.output_size + 1)

    def _attend_tiling(self, num_rows: int) -> Tiling:
        """Return the tiling of attend.metal, all of whose SIMD groups work on the same rows.

        With more SIMD groups each needs fewer registers, but has more partial scores to sum.
        """
        layout = self._layout
        query_size = layout.head_size + self._attn_params.latent * layout.head_size_v
        head_size = max(query_size, self.output_size)
        num_fragments = 1 if num_rows <= 8 else 2 if num_rows <= 16 or head_size > 256 else 4
        if head_size > (128 if num_fragments == 4 else 256):
            return Tiling("attend", num_fragments, 8)
        return Tiling("attend", num_fragments, min(4, -(-head_size // 32)))


router = functools.cache(Router)


def _widest_tiling(layout: PageFormat, max_registers: int) -> Tiling | None:
    """Return the tiling of attend_rows.metal that has the most rows, or None if none fits."""
    # The 32 lanes of a SIMD group hold 8 queries in the cache's type, and 8 outputs in float32.
    num_registers = (layout.head_size * layout.dtype.size + layout.head_size_v * 4) / 16
    num_splits = next((n for n in (1, 2, 4) if num_registers <= n * max_registers), None)
    if num_splits is None:
        return None
    chunk = 32 * num_splits
    staged_bytes = (
        -(-max(layout.head_size, layout.head_size_v) // chunk) * chunk * layout.dtype.size
    )
    # Partial scores take the place of the staged keys, and have 32 bytes a key for each SIMD group.
    num_groups = _MAX_SIMD_GROUPS if num_splits == 1 else min(_MAX_SIMD_GROUPS, staged_bytes // 32)
    for tile in (32, 16, 8):
        if tile * staged_bytes <= THREADGROUP_BYTES:
            return Tiling("attend_rows", num_groups // num_splits, num_splits, tile)
    return None
