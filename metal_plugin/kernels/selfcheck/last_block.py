"""Checks the last block of a real slab, whose offset may not fit in 32 bits.

An offset that wraps around sends a write and a read to the same wrong place, so reading back what
was written would not show it. The blocks in which it would land are therefore cleared in between.
The slab must be all zeros before the check, and is all zeros again after a check that passes.
"""

from collections.abc import Callable, Collection, Sequence

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.kernels.interface import AttentionParams, Pages, StateFormat, States
from metal_plugin.kernels.metadata import StateIndices
from metal_plugin.kernels.paged import ShaderPages
from metal_plugin.kernels.selfcheck.attention_inputs import AttentionSteps, make_span
from metal_plugin.kernels.selfcheck.compare import Cache, Step, Store, require_close
from metal_plugin.kernels.selfcheck.pages import twin_pages
from metal_plugin.kernels.selfcheck.states import StateSteps, make_states
from metal_plugin.kernels.shaders import Slab
from metal_plugin.kernels.slabs import ShaderStates, ShaderStorage

# These are the byte offsets at which a 32-bit count of bytes, of halves or of words wraps around.
_WRAP_BYTES = (2**32, 2**33, 2**34)


def check_last_page(
    storage: ShaderStorage,
    pages: ShaderPages,
    block_size: int,
    attn_variants: Collection[AttentionParams],
) -> None:
    """Raise `KernelMismatch` unless an attention layer's shaders can use their last block."""
    position = min(block_size - 1, 2)

    def table(block_id: int) -> np.ndarray:
        return np.array([block_id], np.int32)

    def fill(block_id: int) -> list[Step[Pages]]:
        make = AttentionSteps(pages.layout, block_size)
        decode = [make_span(table(block_id), position, 1)]
        return [
            make.write([make_span(table(block_id), 0, position + 1)]),
            *(make.attend(decode, params, only_decodes=True) for params in sorted(attn_variants)),
        ]

    def read(block_id: int) -> Step[Pages]:
        span = make_span(table(block_id), 0, position + 1)
        return AttentionSteps(pages.layout, block_size).gather([span])

    cache: Cache[Pages] = Cache(storage, pages)
    _check(storage, pages.slab, cache, twin_pages(pages.layout, block_size, 1), fill, read)


def check_last_state(storage: ShaderStorage, states: ShaderStates, layout: StateFormat) -> None:
    """Raise `KernelMismatch` unless a recurrent layer's shaders can use their last block."""

    def fill(block_id: int) -> list[Step[States]]:
        make = StateSteps(layout)
        steps = [make.write([block_id])]
        if layout.delta:
            steps.append(make.delta_rule(StateIndices([block_id], [block_id]), query_len=1))
        return steps

    def read(block_id: int) -> Step[States]:
        return StateSteps(layout).read([block_id], range(len(layout.shapes)))

    cache: Cache[States] = Cache(storage, states)
    _check(storage, states.slab, cache, make_states(Backend.PORTABLE, layout, 1), fill, read)


def _check(
    storage: ShaderStorage,
    slab: Slab,
    cache: Cache[Store],
    twin: Cache[Store],
    fill: Callable[[int], Sequence[Step[Store]]],
    read: Callable[[int], Step[Store]],
) -> None:
    """Fill the last block of `slab`, read it back, and clear it. `twin` has a single block.

    `fill` and `read` return the steps for a block id, with the same inputs for every id.
    """
    last, page_bytes = len(slab.memory) - 1, 4 * slab.page_words
    if last == 0:  # No block has an offset, and none could supply the zeros to clear with.
        return
    # A page that wraps around can land across two blocks.
    wrapped = {
        last * page_bytes % limit // page_bytes + overlap
        for limit in _WRAP_BYTES
        if last * page_bytes >= limit
        for overlap in (0, 1)
    } - {last}
    empty = next(block_id for block_id in range(last) if block_id not in wrapped)

    for step, twin_step in zip(fill(last), fill(0), strict=True):
        require_close(step.run(cache), twin_step.run(twin), f"{step.name} in block {last}")
    if wrapped:
        storage.copy_in_slabs([slab], [(empty, block_id) for block_id in sorted(wrapped)])
    expected = read(0).run(twin)
    require_close(read(last).run(cache), expected, f"reading back block {last}")

    storage.copy_in_slabs([slab], [(empty, last)])
    zeros = [mx.zeros_like(array) for array in expected]
    require_close(read(last).run(cache), zeros, f"clearing block {last}")
    mx.eval(storage.submit())
