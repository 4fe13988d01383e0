"""Submits a step to the GPU in parts, while its later layers are still being built.

MLX makes the host wait once ten command buffers are in flight. A step that is submitted whole
would therefore leave the GPU only its last few layers to run while the next step is built.
"""

from metal_plugin.forward_context import Progress
from metal_plugin.kernels.interface import Storage

# MLX ends a command buffer after this many operations, or this many Mi bound elements. Its own
# limits are 40 or 50 of each. These let 8 layers of a 35B model with 256 experts share a buffer.
COMMAND_BUFFER_LIMITS = {"MLX_MAX_OPS_PER_BUFFER": 1000, "MLX_MAX_MB_PER_BUFFER": 1200}
# A command buffer holds the arrays of its operations until it completes. The parts in flight hold
# no more than this, or than two layers do.
MAX_HELD_BYTES = 2**28
_MAX_LAYERS = 8  # A part has at most this many layers.


class Submitter(Progress):
    """Counts the layers of one step as they are built, and submits them a few at a time."""

    def __init__(self, storage: Storage, num_layers: int, layer_bytes: int) -> None:
        """`layer_bytes` is the size of all the arrays that one layer makes in this step."""
        self._storage, self._num_layers, self._count = storage, num_layers, 0
        self._written: set[int] = set()
        num_affordable = MAX_HELD_BYTES // max(1, 2 * layer_bytes)
        self._layers_per_part = max(1, min(_MAX_LAYERS, num_affordable))
        # Without waits, this step and the previous one can both be in flight.
        self._waits = num_affordable < num_layers

    def has_writes_after(self, cache: object) -> bool:
        return len(self._written | {id(cache)}) < self._num_layers

    def end_layer(self, cache: object) -> None:
        self._written.add(id(cache))
        self._count += 1
        if not self._count % self._layers_per_part:
            self._storage.submit_early(self._waits)
