"""The start-up check of the shaders that serve a recurrent layer."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.kernels.interface import StateFormat, States
from metal_plugin.kernels.metadata import StateIndices
from metal_plugin.kernels.selfcheck.compare import Cache, Step, compare_steps, random_array
from metal_plugin.kernels.storage import make_storage


def check_states(backend: Backend, layout: StateFormat, page_bytes: int = 0) -> float:
    """Check the shaders that write, copy, update and read a recurrent layer's state.

    Return the largest relative error. Raise if a shader fails to compile, and raise
    `KernelMismatch` if one disagrees with its twin. `page_bytes` is the padded size of a page in
    the real pool, or 0 for no padding.
    """
    make = StateSteps(layout)
    steps = [make.write([1, 0, -1]), make.copy(0, 3)]
    arrays = list(range(len(layout.shapes)))
    if rule := layout.delta:
        arrays.remove(rule.array)
        steps += [
            make.delta_rule(StateIndices([1], [1]), query_len=1),
            # These sequences start from zeros, continue from the copy, and discard their state.
            make.delta_rule(StateIndices([-1, 3, 1], [2, 3, -1]), query_len=2),
            make.read([2, 3, 1], [rule.array]),
        ]
    # If the first write or the copy comes late in a replay, the last write is read back instead.
    steps += [make.read([1, -1, 3], arrays), make.write([1, 3])]
    cache, twin = (make_states(name, layout, 4, page_bytes) for name in (backend, Backend.PORTABLE))
    return compare_steps(backend, steps, cache, twin, str(layout))


def make_states(
    backend: Backend, layout: StateFormat, num_blocks: int, page_bytes: int = 0
) -> Cache[States]:
    """Return the states of one recurrent layer, in a storage of their own."""
    storage = make_storage(backend, num_blocks)
    return Cache(storage, storage.states(0, page_bytes or layout.offsets[-1], layout))


class StateSteps:
    """Makes steps on the states of one layer."""

    def __init__(self, layout: StateFormat) -> None:
        self._layout, self._rng = layout, np.random.default_rng(0)

    def write(self, block_ids: list[int]) -> Step[States]:
        """Return a step that stores a random state in each of the blocks."""
        state_indices = StateIndices([-1] * len(block_ids), block_ids)
        states = [
            random_array(self._rng, (len(block_ids), *shape), dtype)
            for shape, dtype in zip(self._layout.shapes, self._layout.dtypes, strict=True)
        ]

        def run(cache: Cache[States]) -> None:
            for array, state in enumerate(states):
                cache.store.write(state_indices, array, state)

        return Step("writing states", run)

    def copy(self, src: int, dst: int) -> Step[States]:
        """Return a step that copies the state in the block `src` to the block `dst`."""
        return Step("copying a state", lambda cache: cache.storage.copy([(src, dst)]))

    def read(self, block_ids: list[int], arrays: Sequence[int]) -> Step[States]:
        """Return a step that reads back some arrays of the states in the blocks."""
        state_indices = StateIndices(block_ids, [-1] * len(block_ids))
        return Step(
            "reading back states",
            lambda cache: [cache.store.read(state_indices, array) for array in arrays],
        )

    def delta_rule(self, state_indices: StateIndices, query_len: int) -> Step[States]:
        """Return a step of the gated delta rule, in which every term is of about unit size.

        The keys have unit length, as in a real model, and each query leans towards its key, so
        that the output shows the update. Gates and betas are well away from both 0 and 1.
        """
        rule, rng = self._layout.delta, self._rng
        assert rule is not None
        num_heads, value_size, key_size = self._layout.shapes[rule.array]
        tokens = (len(state_indices.src), query_len)
        keys, noise = rng.standard_normal((2, *tokens, rule.key_heads, key_size))
        keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
        queries = keys + noise * key_size**-0.5
        values = rng.standard_normal((*tokens, num_heads, value_size))
        gate_shape = (num_heads, rule.gates) if rule.gates > 1 else (num_heads,)
        gates = rng.uniform(0.3, 0.9, (*tokens, *gate_shape))
        betas = rng.uniform(0.3, 0.9, (*tokens, num_heads))
        inputs = [
            mx.array(array.astype(np.float32)).astype(dtype)
            for array, dtype in zip((queries, keys, values, gates, betas), rule.dtypes, strict=True)
        ]
        return Step(
            "the gated delta rule", lambda cache: [cache.store.delta_rule(state_indices, inputs)]
        )
