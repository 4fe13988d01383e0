"""Storage that the shaders update in place, in which vLLM's cache groups overlay each other."""

import functools
import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from metal_plugin.kernels.interface import PageFormat, StateFormat
from metal_plugin.kernels.metadata import StateIndices, shader_ints
from metal_plugin.kernels.paged import ShaderPages
from metal_plugin.kernels.shaders import Compiler, Launch, Launcher, Slab, Template


class ShaderStates:
    def __init__(self, launcher: Launcher, slab: Slab, layout: StateFormat) -> None:
        self._launcher, self._slab, self._layout = launcher, slab, layout
        self._templates: list[Template] = [
            [("T", dtype), ("AT_WORD", offset // 4), ("SIZE", math.prod(shape))]
            for shape, dtype, offset in zip(
                layout.shapes, layout.dtypes, layout.offsets, strict=False
            )
        ]

    def read(self, state_indices: StateIndices, array: int) -> mx.array:
        shape, dtype, count = (
            self._layout.shapes[array],
            self._layout.dtypes[array],
            len(state_indices.dst),
        )
        grid, outputs = (math.prod(shape), count, 1), [((count, *shape), dtype)]
        launch = Launch("read_state", self._slab.page_words, self._templates[array], grid, outputs)
        return self._launcher.on_slab(self._slab, launch, state_indices.pairs)[0]

    def write(self, state_indices: StateIndices, array: int, state: mx.array) -> None:
        grid = (state.size // len(state), len(state), 1)
        launch = Launch("write_state", self._slab.page_words, self._templates[array], grid)
        self._launcher.on_slab(self._slab, launch, state_indices.pairs, state)

    def delta_rule(self, state_indices: StateIndices, inputs: Sequence[mx.array]) -> mx.array:
        rule, (queries, _, values, *_) = self._layout.delta, inputs
        assert rule is not None
        heads, value_size, key_size = self._layout.shapes[rule.array]
        launch = Launch(
            "delta",
            self._slab.page_words,
            [
                *self._templates[rule.array][:2],
                ("Out", queries.dtype),
                ("HEADS", heads),
                ("KEY_HEADS", rule.key_heads),
                ("KEY_SIZE", key_size),
                ("VALUE_SIZE", value_size),
                ("GATES", rule.gates),
            ],
            (32, value_size, len(values) * heads),
            [(values.shape, queries.dtype)],
            (32, min(4, value_size), 1),
        )
        length = _length(values.shape[1])
        return self._launcher.on_slab(self._slab, launch, state_indices.pairs, length, *inputs)[0]


@functools.cache
def _length(length: int) -> mx.array:
    return mx.array([length])


class ShaderStorage:
    def __init__(self, num_blocks: int, compiler: Compiler) -> None:
        self._num_blocks = num_blocks
        self.launcher = Launcher(compiler)
        self.slabs: dict[int, Slab] = {}

    def pages(self, slab: int, page_bytes: int, layout: PageFormat, block_size: int) -> ShaderPages:
        return ShaderPages(self.launcher, self._slab(slab, page_bytes), layout, block_size)

    def states(self, slab: int, page_bytes: int, layout: StateFormat) -> ShaderStates:
        return ShaderStates(self.launcher, self._slab(slab, page_bytes), layout)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        ids = shader_ints(np.array(pairs))
        for slab in self.slabs.values():
            launch = Launch("copy", slab.page_words, [], (slab.page_words, len(pairs), 1))
            self.launcher.on_slab(slab, launch, ids)

    def submit(self, *results: mx.array) -> mx.array:
        mx.async_eval(*results, self.launcher.fence)
        return self.launcher.fence

    def _slab(self, index: int, page_bytes: int) -> Slab:
        if index not in self.slabs:
            self.slabs[index] = Slab(self._num_blocks, page_bytes)
        return self.slabs[index]
