"""Recurrent state in plain MLX operations: immutable arrays, by block id."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.models.gated_delta import gated_delta_ops

from metal_plugin.kernels.interface import StateFormat
from metal_plugin.kernels.metadata import StateIndices


class Row(NamedTuple):
    """A state, left in the batch that made it, which the next step usually wants whole."""

    batch: mx.array
    row: int

    def alone(self) -> "Row":
        # A gather, since a slice would keep the whole batch's states alive.
        return self if len(self.batch) == 1 else Row(self.batch[mx.array([self.row])], 0)


Stored = dict[int, Row]  # Overlaid layers share one.


class PortableStates:
    def __init__(
        self, stored: list[Stored], unsubmitted: list[mx.array], layout: StateFormat
    ) -> None:
        self._stored, self._unsubmitted, self._rule = stored, unsubmitted, layout.delta
        self._zeros = [
            Row(mx.zeros((1, *shape), dtype), 0)
            for shape, dtype in zip(layout.shapes, layout.dtypes, strict=True)
        ]
        self._latest: list[list[int]] = [[] for _ in stored]  # the blocks that were last written

    def read(self, state_indices: StateIndices, array: int) -> mx.array:
        stored, zeros = self._stored[array], self._zeros[array]
        rows = [zeros if block < 0 else stored[block] for block in state_indices.src]
        batch = rows[0].batch
        if len(batch) == len(rows) and all(x is batch and i == j for j, (x, i) in enumerate(rows)):
            return batch
        return mx.concatenate([x if len(x) == 1 else x[i : i + 1] for x, i in rows])

    def write(self, state_indices: StateIndices, array: int, state: mx.array) -> None:
        stored, blocks = self._stored[array], state_indices.dst
        if not state_indices.any_written:
            return
        for block in set(self._latest[array]).difference(blocks, [-1]):
            stored[block] = stored[block].alone()
            self._unsubmitted.append(stored[block].batch)
        stored.update({block: Row(state, row) for row, block in enumerate(blocks) if block >= 0})
        self._latest[array] = blocks
        self._unsubmitted.append(state)

    def delta_rule(self, state_indices: StateIndices, inputs: Sequence[mx.array]) -> mx.array:
        assert self._rule is not None
        outputs, state = gated_delta_ops(*inputs, self.read(state_indices, self._rule.array))
        self.write(state_indices, self._rule.array, state)
        return outputs
