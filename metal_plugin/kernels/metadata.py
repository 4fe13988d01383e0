"""Where one step's tokens lie in one cache group's blocks."""

from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from metal_plugin.input_batch import InputBatch

Plan = TypeVar("Plan")


class AttentionMetadata:
    """Worked out at most once in a step, and shared by the group's layers."""

    def __init__(self, batch: InputBatch, group: int, block_size: int) -> None:
        self.batch = batch
        self.block_size = block_size
        self.block_tables = [span.block_tables[group] for span in batch.spans]
        self._plans: dict[Hashable, Any] = {}

    @cached_property
    def block_table_starts(self) -> np.ndarray:
        return np.array([0, *accumulate(map(len, self.block_tables))])

    @cached_property
    def flat_block_tables_np(self) -> np.ndarray:
        return np.concatenate(self.block_tables)

    @cached_property
    def flat_block_tables(self) -> mx.array:
        return shader_ints(self.flat_block_tables_np)

    def slot_mapping(self, span: int | None) -> np.ndarray:
        """Where the keys and values of one span go, or with None those of every row."""
        query_start_loc, positions = self.batch.query_start_loc, self.batch.positions_np
        if span is not None:
            return self.slots_of(span, positions[query_start_loc[span] : query_start_loc[span + 1]])
        spans = np.arange(len(self.block_tables))
        return self.slots_of(spans.repeat(query_start_loc[1:] - query_start_loc[:-1]), positions)

    def slots_of(self, spans: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        columns, offsets = np.divmod(positions, self.block_size)
        blocks = self.flat_block_tables_np[self.block_table_starts[spans] + columns]
        return (blocks * self.block_size + offsets).astype(np.int32)

    def cached(self, build: Callable[..., Plan], *arguments: Hashable) -> Plan:
        """`build(self, *arguments)`, kept for the next layer that asks."""
        key = (build, *arguments)
        if key not in self._plans:
            self._plans[key] = build(self, *arguments)
        return self._plans[key]


class StateIndices:
    """For each of some sequences, the block that its recurrent state comes from and goes to."""

    def __init__(self, before: list[int], after: list[int]) -> None:
        """A state from a negative id is zeros, and one that goes to a negative id is dropped."""
        self.src, self.dst = before, after
        self.any_read, self.any_written = max(before) >= 0, max(after) >= 0

    @cached_property
    def pairs(self) -> mx.array:
        return shader_ints(np.array([self.src, self.dst]).T)


def shader_ints(values: np.ndarray) -> mx.array:
    """Flat int32 input for a shader.

    MLX binds fewer than 8 elements as `constant` memory, which is another kernel to
    compile in the middle of serving, so this pads to 8.
    """
    flat = np.zeros(max(8, values.size), np.int32)
    flat[: values.size] = values.reshape(-1)
    return mx.array(flat)
