"""The cache formats, and the interface that both the shaders and their plain-MLX twins implement.

A page is what one layer stores under one of vLLM's block ids: the keys and values of
`block_size` tokens in an attention layer, or one sequence's state in a recurrent layer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import mlx.core as mx

from metal_plugin.kernels.host import HostPage
from metal_plugin.kernels.metadata import AttentionMetadata, DeltaSpans, StateIndices
from metal_plugin.kernels.tuning import Tuning

if TYPE_CHECKING:
    from metal_plugin.kernels.moe import Moe

STATE_ALIGNMENT = 16  # Each array in a recurrent page starts at a multiple of this many bytes.


class PageFormat(NamedTuple):
    """The shape and encoding of the keys and values that an attention layer stores per token."""

    num_kv_heads: int
    head_size: int
    head_size_v: int
    dtype: mx.Dtype
    bits: int = 0  # The width of a quantized element, or 0 if elements are stored as `dtype`.

    @property
    def quant_group_sizes(self) -> tuple[int, int]:
        """The quantization group sizes of keys and of values.

        The elements of a group share a scale and a bias. At 4 bits keys get smaller groups than
        values, because keys have the outliers.
        """
        key_group_size = math.gcd(self.head_size, 32 if self.bits == 4 else 64)
        return key_group_size, math.gcd(self.head_size_v, 64)

    @property
    def row_bytes(self) -> int:
        """The size of one token's key and value in one KV head, with any scales and biases."""
        if not self.bits:
            return (self.head_size + self.head_size_v) * self.dtype.size
        key_group_size, value_group_size = self.quant_group_sizes
        num_groups = self.head_size // key_group_size + self.head_size_v // value_group_size
        return (self.head_size + self.head_size_v) * self.bits // 8 + 4 * num_groups

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values over all KV heads."""
        return self.num_kv_heads * self.row_bytes


class DeltaRule(NamedTuple):
    """Marks the array of a recurrent state that only mlx-lm's gated delta rule reads and writes.

    The array is [num_heads, value_size, key_size]. Because the model does nothing else with it,
    a kernel can update it inside its page.
    """

    array: int  # The array's index in `StateFormat.shapes`.
    key_heads: int  # The number of query and key heads, which divides the number of value heads.
    gates: int  # The number of gates per head, which is either 1 or key_size.
    dtypes: tuple[mx.Dtype, ...]  # The dtypes of the queries, keys, values, gates and betas.


class DeltaWeights(NamedTuple):
    """A gated delta layer's small weights, in float32, as delta_layer.metal describes them."""

    taps: mx.array
    constants: mx.array


@dataclass(frozen=True)
class StateFormat:
    """The arrays that a recurrent layer stores for each sequence, without the batch axis."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[mx.Dtype, ...]
    delta: DeltaRule | None = None

    @property
    def offsets(self) -> list[int]:
        """The byte offset of each array in a page, followed by the size of the whole state."""
        offsets = [0]
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            num_units = math.ceil(math.prod(shape) * dtype.size / STATE_ALIGNMENT)
            offsets.append(offsets[-1] + num_units * STATE_ALIGNMENT)
        return offsets


class AttentionParams(NamedTuple):
    """The settings of one call of attention, which is always causal."""

    num_heads: int  # The number of query heads.
    scale: float
    # A query sees this many keys, including that of its own token. With 0 there is no window.
    sliding_window: int = 0
    soft_cap: float = 0.0  # Unless this is 0, a score s becomes soft_cap * tanh(s / soft_cap).
    has_sinks: bool = False
    # In multi-head latent attention (MLA), the cached "key" is the latent vector and the cached
    # "value" is the rotary key. Queries are scored against the two concatenated, and the output
    # is a weighted sum of the latent vectors.
    latent: bool = False
    # If set, every span has one token, so no kernel for longer ones is checked or timed.
    single_token: bool = False

    def first_visible(self, position: int) -> int:
        """Return the position of the earliest key that a query at `position` attends to."""
        return max(0, position - self.sliding_window + 1) if self.sliding_window else 0


NewKV = tuple[mx.array, mx.array]  # The keys and the values that a step adds to the cache.


class Pages(Protocol):
    """The KV cache of one attention layer.

    Queries, keys, values and outputs are [num_tokens, heads, 1, head_size] unless a method says
    otherwise. A `span` argument is an index into `attn_metadata.batch.spans`.
    """

    layout: PageFormat
    tuning: Tuning
    # Whether `attend` materializes the whole score matrix when MLX has no fused kernel for the
    # layer. The plain-MLX twin does, and the shaders never do.
    holds_scores: bool

    def write(
        self, keys: mx.array, values: mx.array, attn_metadata: AttentionMetadata, span: int | None
    ) -> None:
        """Store the keys and values of one span, or of the whole step if `span` is None."""

    def gather(
        self, attn_metadata: AttentionMetadata, span: int, start: int, stop: int
    ) -> tuple[mx.array, mx.array]:
        """Return a copy of one sequence's keys and values at positions [start, stop).

        Each is [1, num_kv_heads, stop - start, head_size], and is dequantized.
        """

    def attend(
        self,
        queries: mx.array,
        attn_metadata: AttentionMetadata,
        attn_params: AttentionParams,
        sinks: mx.array | None,
        new_kv: NewKV | None = None,
    ) -> mx.array:
        """Return the attention output of every token of the step, each over its own sequence.

        If `new_kv` is given, this call also stores it. Otherwise the step's keys and values must
        have been written already. `sinks` is [num_heads].
        """

    def host_pages(self, block_ids: Sequence[int], for_writing: bool) -> list[HostPage]:
        """Return views of these blocks' pages. The device must have finished with them.

        Unless the storage `is_in_place`, the views must be dropped before the next step.
        """

    def is_finite(self, page: HostPage) -> bool:
        """Return whether all the keys and values of a full page are finite."""


class States(Protocol):
    """The state cache of one recurrent layer.

    A state consists of several arrays, and `array` is an index into `StateFormat.shapes`. Arrays
    are passed in and out as [num_seqs, *shape].
    """

    tuning: Tuning

    def read(self, state_indices: StateIndices, array: int) -> mx.array:
        """Return one array of the states in the blocks `state_indices.src`."""

    def write(self, state_indices: StateIndices, array: int, state: mx.array) -> None:
        """Store one array of the states in the blocks `state_indices.dst`."""

    def delta_rule(self, state_indices: StateIndices, inputs: Sequence[mx.array]) -> mx.array:
        """Run the gated delta rule on the stored state, and store the updated state.

        `inputs` are the queries, keys, values, gates and betas, shaped as for mlx-lm's
        `gated_delta_ops`. The result is [num_seqs, query_len, num_heads, value_size].
        """

    def delta_layer(
        self,
        state_indices: StateIndices,
        spans: DeltaSpans,
        projected: mx.array,
        tape: mx.array,
        weights: DeltaWeights,
    ) -> mx.array:
        """Run all of a gated delta layer between its projections, and store the updated state.

        `projected` and `tape` are [num_rows, 1, width], as delta_layer.metal describes them. The
        result is [num_rows, 1, num_heads * value_size]. It has a meaning only if the spans cover
        all of `projected`, in order.
        """

    def host_pages(self, block_ids: Sequence[int], for_writing: bool) -> list[HostPage]:
        """Do as `Pages.host_pages` does. With `for_writing`, the old states may be gone."""


class Storage(Protocol):
    """The owner of the memory behind the pages of all layers.

    A slab holds one page of `page_bytes` for every block id. Layers that pass the same `slab`
    number may share that memory, so they must never use the same block id at the same time.
    """

    tuning: Tuning
    moe: "Moe"  # This backend's kernels for mixtures of experts, which cache nothing.
    is_in_place: bool  # Whether a page keeps its address, so that a view of it stays valid.

    def pages(self, slab: int, page_bytes: int, layout: PageFormat, block_size: int) -> Pages:
        """Create the KV cache of one attention layer."""

    def states(self, slab: int, page_bytes: int, layout: StateFormat) -> States:
        """Create the state cache of one recurrent layer."""

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy the pages of every layer for each pair of (source, destination) block ids."""

    def submit(self, *results: mx.array) -> mx.array:
        """Start evaluating `results` and all the cache writes so far, without waiting for them.

        Return an array that the caller evaluates when it wants to wait for the step.
        """

    def submit_early(self, wait: bool) -> None:
        """In mid-step, start evaluating all that leads up to the latest use of the cache.

        With `wait`, then wait for the submission before this one. Without, this may do nothing.
        """
