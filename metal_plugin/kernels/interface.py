"""What the shaders and their plain-MLX twins both provide."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from metal_plugin.kernels.addresses import Addresses

STATE_ALIGNMENT = 16  # bytes, of each array within a state page


@dataclass(frozen=True)
class PageFormat:
    """What an attention layer stores for each token."""

    num_heads: int
    key_size: int
    value_size: int
    dtype: mx.Dtype

    @property
    def token_bytes(self) -> int:
        return self.num_heads * (self.key_size + self.value_size) * self.dtype.size


@dataclass(frozen=True)
class StateFormat:
    """The arrays that a recurrent layer stores for each sequence, without the batch axis."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[mx.Dtype, ...]

    @property
    def offsets(self) -> list[int]:
        """The byte at which each array starts in a page, and then the page's size."""
        offsets = [0]
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            units = math.ceil(math.prod(shape) * dtype.size / STATE_ALIGNMENT)
            offsets.append(offsets[-1] + units * STATE_ALIGNMENT)
        return offsets


class Scoring(NamedTuple):
    """How queries meet keys. Attention is always causal."""

    num_heads: int  # of queries
    scale: float
    window: int = 0  # a query sees this many keys, its own included; 0 is all of them
    soft_cap: float = 0.0
    has_sinks: bool = False
    latent: bool = False  # MLA: queries meet key and value joined, and the key serves as value

    def first_visible(self, position: int) -> int:
        return max(0, position - self.window + 1) if self.window else 0


class Pages(Protocol):
    """One attention layer's pages. Arrays are [rows, heads, 1, size] unless said otherwise."""

    layout: PageFormat
    holds_scores: bool  # where MLX has no fused attention for the layer

    def write(self, keys: mx.array, values: mx.array, at: Addresses, span: int | None) -> None:
        """Store one span's rows, or with None those of the whole step."""

    def gather(self, at: Addresses, span: int, start: int, stop: int) -> tuple[mx.array, mx.array]:
        """One sequence's keys and values at some positions, as [1, heads, positions, size]."""

    def attend(
        self, queries: mx.array, at: Addresses, scoring: Scoring, sinks: mx.array | None
    ) -> mx.array:
        """Attention for every row of the step, whose own keys must have been written."""


class States(Protocol):
    """One recurrent layer's pages. Arrays are [sequences, *shape]."""

    def read(self, blocks: np.ndarray) -> list[mx.array]:
        """A negative block id gives zeros."""

    def write(self, blocks: np.ndarray, arrays: Sequence[mx.array]) -> None: ...


class Storage(Protocol):
    """Owns the memory behind all pages. Layers that name the same slab may overlay each other."""

    def pages(self, slab: int, page_bytes: int, layout: PageFormat, block_size: int) -> Pages: ...

    def states(self, slab: int, page_bytes: int, layout: StateFormat) -> States: ...

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (source, destination) blocks, in every layer."""

    def submit(self, *results: mx.array) -> mx.array:
        """Start computing these and every write so far. Evaluate what this returns to wait."""
