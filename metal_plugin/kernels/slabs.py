"""Storage that the shaders update in place, in which vLLM's cache groups overlay each other."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from metal_plugin.kernels.addresses import metadata
from metal_plugin.kernels.interface import PageFormat, StateFormat
from metal_plugin.kernels.paged import ShaderPages
from metal_plugin.kernels.shaders import Compiler, Launcher, Slab, Template


class ShaderStates:
    def __init__(self, launcher: Launcher, slab: Slab, layout: StateFormat) -> None:
        self._launcher, self._slab = launcher, slab
        self._arrays: list[tuple[tuple[int, ...], mx.Dtype, Template]] = [
            (shape, dtype, [("T", dtype), ("SIZE", math.prod(shape)), ("AT_WORD", offset // 4)])
            for shape, dtype, offset in zip(
                layout.shapes, layout.dtypes, layout.offsets, strict=False
            )
        ]

    def read(self, blocks: np.ndarray) -> list[mx.array]:
        ids, count = metadata(blocks), len(blocks)
        return [
            self._launcher.on_slab(
                "read_state",
                self._slab,
                [ids],
                template,
                (math.prod(shape), count, 1),
                [((count, *shape), dtype)],
            )[0]
            for shape, dtype, template in self._arrays
        ]

    def write(self, blocks: np.ndarray, arrays: Sequence[mx.array]) -> None:
        ids = metadata(blocks)
        for array, (shape, _, template) in zip(arrays, self._arrays, strict=True):
            grid = (math.prod(shape), len(blocks), 1)
            self._launcher.on_slab("write_state", self._slab, [ids, array], template, grid)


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
        ids = metadata(np.array(pairs))
        for slab in self.slabs.values():
            self.launcher.on_slab("copy", slab, [ids], [], (slab.page_words, len(pairs), 1))

    def submit(self, *results: mx.array) -> mx.array:
        mx.async_eval(*results, self.launcher.fence)
        return self.launcher.fence

    def _slab(self, index: int, page_bytes: int) -> Slab:
        if index not in self.slabs:
            self.slabs[index] = Slab(self._num_blocks, page_bytes)
        return self.slabs[index]
