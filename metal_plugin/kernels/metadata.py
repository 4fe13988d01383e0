"""Maps the tokens and recurrent states of one step to the blocks that hold them."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
import numpy as np

from metal_plugin.input_batch import InputBatch, Span

T = TypeVar("T")


class AttentionMetadata:
    """The block tables of one step in one KV cache group, and whatever is derived from them.

    All layers of the group share one instance, so each derived value is computed at most once
    per step.
    """

    def __init__(self, batch: InputBatch, group: int, block_size: int) -> None:
        self.batch = batch
        self.block_size = block_size
        self.block_tables = [span.block_tables[group] for span in batch.spans]
        # Each value has the return type of the function in its key, which no annotation can say.
        self._cache: dict[Hashable, Any] = {}

    @cached_property
    def block_table_starts(self) -> np.ndarray:
        """The index in `flat_block_tables` at which each span's table starts: [num_spans + 1]."""
        return np.array([0, *accumulate(map(len, self.block_tables))])

    @cached_property
    def flat_block_tables_np(self) -> np.ndarray:
        """The block tables of all spans, concatenated without padding between them."""
        return np.concatenate(self.block_tables)

    @cached_property
    def flat_block_tables(self) -> mx.array:
        """The concatenated block tables of all spans, as an input for the shaders."""
        return shader_ints(self.flat_block_tables_np)

    def slot_mapping(self, span: int | None) -> np.ndarray:
        """Return the cache slot of each new token of one span, or of the step if `span` is None."""
        query_start_loc, positions = self.batch.query_start_loc, self.batch.positions_np
        if span is not None:
            return self.slots_of(span, positions[query_start_loc[span] : query_start_loc[span + 1]])
        query_lens = query_start_loc[1:] - query_start_loc[:-1]
        return self.slots_of(np.arange(len(self.block_tables)).repeat(query_lens), positions)

    def slots_of(self, spans: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        """Return the cache slot, `block_id * block_size + offset`, of each position.

        `spans` holds the index of the span that each position belongs to, and is broadcast
        against `positions`.
        """
        block_indices, offsets = np.divmod(positions, self.block_size)
        block_ids = self.flat_block_tables_np[self.block_table_starts[spans] + block_indices]
        return (block_ids * self.block_size + offsets).astype(np.int32)

    def of_first_spans(self, count: int) -> "AttentionMetadata":
        """Return the metadata of a step that has only the first `count` of this one's spans."""
        spans = zip(self.batch.spans[:count], self.block_tables, strict=False)
        return of_spans([s._replace(block_tables=[table]) for s, table in spans], self.block_size)

    def cached(self, build: Callable[..., T], *arguments: Hashable) -> T:
        """Return `build(self, *arguments)`, computed only for the first layer that asks for it."""
        key = (build, *arguments)
        if key not in self._cache:
            self._cache[key] = build(self, *arguments)
        return self._cache[key]


def of_spans(spans: Sequence[Span], block_size: int) -> AttentionMetadata:
    """Return the metadata of a step with these spans, each of which has one block table."""
    token_ids = mx.zeros(sum(span.query_len for span in spans), mx.int32)
    return AttentionMetadata(InputBatch.pack(spans, token_ids, [0] * len(spans)), 0, block_size)


class StateIndices:
    """The blocks that the recurrent states of some sequences are read from and written to.

    `src` and `dst` hold one block id per sequence. A negative id in `src` reads a state of zeros,
    and a negative id in `dst` discards the updated state.
    """

    def __init__(self, src: list[int], dst: list[int]) -> None:
        self.src, self.dst = src, dst
        self.any_read, self.any_written = max(src) >= 0, max(dst) >= 0

    @cached_property
    def pairs(self) -> mx.array:
        """The (src, dst) pair of each sequence, flattened as an input for the shaders."""
        return shader_ints(np.array([self.src, self.dst]).T)


class DeltaSpan(NamedTuple):
    """What one sequence does in a launch of the fused gated delta layer."""

    first_row: int
    query_len: int
    num_drafts: int = 0  # The stored state leaves out this many of the last rows, but never all.
    # Before its own rows, the sequence takes `num_folded` rows of the tape, from `tape_row` on.
    tape_row: int = 0
    num_folded: int = 0


class DeltaSpans:
    """The sequences of one launch of the fused gated delta layer, which all layers share."""

    def __init__(self, spans: Sequence[DeltaSpan]) -> None:
        self.spans = spans
        self._starts = [0, *accumulate(span.num_folded + span.query_len for span in spans)]
        self.num_steps = self._starts[-1]  # This counts the folded rows and the new ones.

    @cached_property
    def table(self) -> mx.array:
        """Each span's fields and the index of its first step, as an input for the shader."""
        return shader_ints(np.column_stack([self.spans, self._starts[:-1]]))


def shader_ints(values: np.ndarray) -> mx.array:
    """Return `values` as a flat int32 array for a shader, padded with zeros to 8 elements.

    MLX binds an input of fewer than 8 elements as `constant` memory. That changes the kernel's
    signature, so without the padding another kernel would be compiled in the middle of serving.
    """
    flat = np.zeros(max(8, values.size), np.int32)
    flat[: values.size] = values.reshape(-1)
    return mx.array(flat)
