"""Recurrent state on the portable backend, kept as immutable arrays in a dict by block id."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
from mlx_lm.models.gated_delta import gated_delta_ops

from metal_plugin.kernels.delta_layer import delta_layer_twin
from metal_plugin.kernels.host import HostPage, host_bytes
from metal_plugin.kernels.interface import DeltaWeights, StateFormat
from metal_plugin.kernels.metadata import DeltaSpans, StateIndices
from metal_plugin.kernels.tuning import Tuning


class StateRef(NamedTuple):
    """A reference to one sequence's state, as a row of the batched array that computed it.

    The next step usually runs the same sequences in the same order, and can then take the whole
    batch back without a copy.
    """

    batch: mx.array  # [num_seqs, *shape]
    row: int

    def detached(self) -> "StateRef":
        """Return a reference to the same state that does not keep the rest of its batch alive."""
        # Indexing with an array copies the row, whereas a slice would share the batch's buffer.
        return self if len(self.batch) == 1 else StateRef(self.batch[mx.array([self.row])], 0)


# One array of the state in each block, by block id. Layers that share a slab share this dict, so
# a block that passes to another KV cache group drops its old state when it is next written.
StatesByBlock = dict[int, StateRef]


class PortableStates:
    """Implements `States` in plain MLX operations.

    `stored` has one dict for each array of the state. Every array that is stored is also appended
    to `unsubmitted`, for the storage to evaluate with the step.
    """

    def __init__(
        self,
        stored: list[StatesByBlock],
        unsubmitted: list[mx.array],
        layout: StateFormat,
        tuning: Tuning,
    ) -> None:
        self._stored, self._unsubmitted, self._rule = stored, unsubmitted, layout.delta
        self._layout, self.tuning = layout, tuning
        self._zeros = [
            StateRef(mx.zeros((1, *shape), dtype), 0)
            for shape, dtype in zip(layout.shapes, layout.dtypes, strict=True)
        ]
        # For each array of the state, this holds the block ids that its latest write went to.
        self._last_written: list[list[int]] = [[] for _ in stored]

    def read(self, state_indices: StateIndices, array: int) -> mx.array:
        stored, zeros = self._stored[array], self._zeros[array]
        refs = [zeros if block_id < 0 else stored[block_id] for block_id in state_indices.src]
        first_batch = refs[0].batch
        if len(first_batch) == len(refs) and all(
            batch is first_batch and row == index for index, (batch, row) in enumerate(refs)
        ):
            return first_batch
        return mx.concatenate(
            [batch if len(batch) == 1 else batch[row : row + 1] for batch, row in refs]
        )

    def write(self, state_indices: StateIndices, array: int, state: mx.array) -> None:
        stored, block_ids = self._stored[array], state_indices.dst
        if not state_indices.any_written:
            return
        # A state of the previous batch that is not overwritten now would keep that batch alive.
        for block_id in set(self._last_written[array]).difference(block_ids, [-1]):
            stored[block_id] = stored[block_id].detached()
            self._unsubmitted.append(stored[block_id].batch)
        stored.update(
            {
                block_id: StateRef(state, row)
                for row, block_id in enumerate(block_ids)
                if block_id >= 0
            }
        )
        self._last_written[array] = block_ids
        self._unsubmitted.append(state)

    def delta_rule(self, state_indices: StateIndices, inputs: Sequence[mx.array]) -> mx.array:
        assert self._rule is not None
        outputs, state = gated_delta_ops(*inputs, self.read(state_indices, self._rule.array))
        self.write(state_indices, self._rule.array, state)
        return outputs

    def delta_layer(
        self,
        state_indices: StateIndices,
        spans: DeltaSpans,
        projected: mx.array,
        tape: mx.array,
        weights: DeltaWeights,
    ) -> mx.array:
        return delta_layer_twin(self, self._layout, state_indices, spans, projected, tape, weights)

    def host_pages(self, block_ids: Sequence[int], for_writing: bool) -> list[HostPage]:
        pages: list[HostPage] = [[] for _ in block_ids]
        for stored, (zeros, _) in zip(self._stored, self._zeros, strict=True):
            for block_id, page in zip(block_ids, pages, strict=True):
                if for_writing:  # The state that is there may share its memory with others.
                    stored[block_id] = StateRef(mx.zeros_like(zeros), 0)
                batch, row = stored[block_id]
                if batch.size:
                    page.append(host_bytes(batch if for_writing else mx.contiguous(batch[row])))
        return pages
