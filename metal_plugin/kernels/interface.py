"""What the shaders and their plain-MLX twins both provide."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import mlx.core as mx

from metal_plugin.kernels.metadata import AttentionMetadata, StateIndices

STATE_ALIGNMENT = 16  # bytes, of each array within a state page


class PageFormat(NamedTuple):
    """What an attention layer stores for each token."""

    num_kv_heads: int
    head_size: int
    head_size_v: int
    dtype: mx.Dtype
    bits: int = 0  # of each element, if they are quantized

    @property
    def groups(self) -> tuple[int, int]:
        """The elements of a key, and of a value, that share a scale. Keys have the outliers."""
        return math.gcd(self.head_size, 32 if self.bits == 4 else 64), math.gcd(
            self.head_size_v, 64
        )

    @property
    def row_bytes(self) -> int:
        """Of one head's key and value."""
        if not self.bits:
            return (self.head_size + self.head_size_v) * self.dtype.size
        key_group, value_group = self.groups
        num_groups = self.head_size // key_group + self.head_size_v // value_group
        return (self.head_size + self.head_size_v) * self.bits // 8 + 4 * num_groups

    @property
    def token_bytes(self) -> int:
        return self.num_kv_heads * self.row_bytes


class DeltaRule(NamedTuple):
    """Says that only mlx-lm's gated delta rule uses a state of [heads, value size, key size]."""

    array: int  # which of the layer's
    key_heads: int
    gates: int  # of a head: 1, or one for each dimension of the key
    dtypes: tuple[mx.Dtype, ...]  # of the queries, keys, values, gates and betas


@dataclass(frozen=True)
class StateFormat:
    """The arrays that a recurrent layer stores for each sequence, without the batch axis."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[mx.Dtype, ...]
    delta: DeltaRule | None = None

    @property
    def offsets(self) -> list[int]:
        """The byte at which each array starts in a page, and then the page's size."""
        offsets = [0]
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            units = math.ceil(math.prod(shape) * dtype.size / STATE_ALIGNMENT)
            offsets.append(offsets[-1] + units * STATE_ALIGNMENT)
        return offsets


class AttentionParams(NamedTuple):
    """How queries meet keys. Attention is always causal."""

    num_heads: int  # of queries
    scale: float
    sliding_window: int = 0  # a query sees this many keys, its own included; 0 is all of them
    soft_cap: float = 0.0
    has_sinks: bool = False
    latent: bool = False  # MLA: queries meet key and value joined, and the key serves as value

    def first_visible(self, position: int) -> int:
        return max(0, position - self.sliding_window + 1) if self.sliding_window else 0


NewKV = tuple[mx.array, mx.array]  # keys and values


class Pages(Protocol):
    """One attention layer's pages. Arrays are [rows, heads, 1, size] unless said otherwise."""

    layout: PageFormat
    holds_scores: bool  # where MLX has no fused attention for the layer

    def write(
        self, keys: mx.array, values: mx.array, attn_metadata: AttentionMetadata, span: int | None
    ) -> None:
        """Store one span's rows, or with None those of the whole step."""

    def gather(
        self, attn_metadata: AttentionMetadata, span: int, start: int, stop: int
    ) -> tuple[mx.array, mx.array]:
        """One sequence's keys and values at some positions, as [1, heads, positions, size]."""

    def attend(
        self,
        queries: mx.array,
        attn_metadata: AttentionMetadata,
        attn_params: AttentionParams,
        sinks: mx.array | None,
        new_kv: NewKV | None = None,
    ) -> mx.array:
        """Attention for every row of the step. It also writes their keys, if given them."""


class States(Protocol):
    """One recurrent layer's pages. Arrays are [sequences, *shape]."""

    def read(self, state_indices: StateIndices, array: int) -> mx.array: ...

    def write(self, state_indices: StateIndices, array: int, state: mx.array) -> None: ...

    def delta_rule(self, state_indices: StateIndices, inputs: Sequence[mx.array]) -> mx.array:
        """Read, update and write that rule's array. Takes and gives what mlx-lm's rule does."""


class Storage(Protocol):
    """Owns the memory behind all pages. Layers that name the same slab may overlay each other."""

    def pages(self, slab: int, page_bytes: int, layout: PageFormat, block_size: int) -> Pages: ...

    def states(self, slab: int, page_bytes: int, layout: StateFormat) -> States: ...

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (source, destination) blocks, in every layer."""

    def submit(self, *results: mx.array) -> mx.array:
        """Start computing these and every write so far. Evaluate what this returns to wait."""
