"""The storage of the shader backends: slabs of device memory that kernels update in place.

vLLM gives a block id to one KV cache group at a time, so layers of different groups share a slab.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import mlx.core as mx
import numpy as np

from metal_plugin.kernels.delta_layer import delta_layer_launch
from metal_plugin.kernels.host import HostPage
from metal_plugin.kernels.interface import DeltaWeights, PageFormat, StateFormat
from metal_plugin.kernels.metadata import DeltaSpans, StateIndices, shader_ints
from metal_plugin.kernels.moe import Moe, ShaderMoe
from metal_plugin.kernels.paged import ShaderPages
from metal_plugin.kernels.shaders import Compiler, Launch, Launcher, Slab, Template
from metal_plugin.kernels.tuning import Tuning


class ShaderStates:
    """Implements `States` with shaders, for a recurrent layer whose pages are in a slab."""

    def __init__(self, launcher: Launcher, slab: Slab, layout: StateFormat, tuning: Tuning) -> None:
        self._launcher, self.slab, self._layout, self.tuning = launcher, slab, layout, tuning
        # Each array of the state has a template, which gives its type and its place in a page.
        self._templates: list[Template] = [
            [("T", dtype), ("AT_WORD", offset // 4), ("SIZE", math.prod(shape))]
            for shape, dtype, offset in zip(
                layout.shapes, layout.dtypes, layout.offsets, strict=False
            )
        ]

    def read(self, state_indices: StateIndices, array: int) -> mx.array:
        shape, dtype = self._layout.shapes[array], self._layout.dtypes[array]
        num_seqs = len(state_indices.dst)
        grid, outputs = (math.prod(shape), num_seqs, 1), [((num_seqs, *shape), dtype)]
        launch = Launch("read_state", self.slab.page_words, self._templates[array], grid, outputs)
        return self._launcher.on_slab(self.slab, launch, state_indices.pairs)[0]

    def write(self, state_indices: StateIndices, array: int, state: mx.array) -> None:
        grid = (state.size // len(state), len(state), 1)
        launch = Launch("write_state", self.slab.page_words, self._templates[array], grid)
        self._launcher.on_slab(self.slab, launch, state_indices.pairs, state)

    def delta_rule(self, state_indices: StateIndices, inputs: Sequence[mx.array]) -> mx.array:
        rule, (queries, _, values, *_) = self._layout.delta, inputs
        assert rule is not None
        num_heads, value_size, key_size = self._layout.shapes[rule.array]
        template: Template = [
            *self._templates[rule.array][:2],  # The kernel takes T and AT_WORD, but not SIZE.
            ("Out", queries.dtype),
            ("HEADS", num_heads),
            ("KEY_HEADS", rule.key_heads),
            ("KEY_SIZE", key_size),
            ("VALUE_SIZE", value_size),
            ("GATES", rule.gates),
        ]
        grid, threadgroup = (32, value_size, len(values) * num_heads), (32, min(4, value_size), 1)
        outputs = [(values.shape, queries.dtype)]
        launch = Launch("delta", self.slab.page_words, template, grid, outputs, threadgroup)
        query_len = _query_len_input(values.shape[1])
        results = self._launcher.on_slab(self.slab, launch, state_indices.pairs, query_len, *inputs)
        return results[0]

    def delta_layer(
        self,
        state_indices: StateIndices,
        spans: DeltaSpans,
        projected: mx.array,
        tape: mx.array,
        weights: DeltaWeights,
    ) -> mx.array:
        sizes = (len(spans.spans), len(projected), spans.num_steps)
        launch = delta_layer_launch(self._layout, self.slab.page_words, *sizes)
        inputs = (state_indices.pairs, spans.table, projected, tape, *weights)
        return self._launcher.on_slab(self.slab, launch, *inputs)[0]

    def host_pages(self, block_ids: Sequence[int], for_writing: bool) -> list[HostPage]:
        return [[self.slab.host[block_id, : self._layout.offsets[-1]]] for block_id in block_ids]


@functools.cache
def _query_len_input(query_len: int) -> mx.array:
    """Return `query_len` as a shader input, cached so that no layer or step builds it again."""
    return mx.array([query_len])


class ShaderStorage:
    """Implements `Storage` with slabs, each allocated when the first layer names it."""

    is_in_place = True

    def __init__(self, num_blocks: int, compiler: Compiler, tuning: Tuning) -> None:
        self._num_blocks, self.tuning = num_blocks, tuning
        self.launcher = Launcher(compiler)
        self.moe: Moe = ShaderMoe(self.launcher)
        self._submitted = self.launcher.fence  # This is the fence of the latest submission.
        self.slabs: dict[int, Slab] = {}

    def pages(self, slab: int, page_bytes: int, layout: PageFormat, block_size: int) -> ShaderPages:
        memory = self._get_slab(slab, page_bytes)
        return ShaderPages(self.launcher, memory, layout, block_size, self.tuning)

    def states(self, slab: int, page_bytes: int, layout: StateFormat) -> ShaderStates:
        return ShaderStates(self.launcher, self._get_slab(slab, page_bytes), layout, self.tuning)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        self.copy_in_slabs(self.slabs.values(), pairs)

    def copy_in_slabs(self, slabs: Iterable[Slab], pairs: Sequence[tuple[int, int]]) -> None:
        """Copy the page of each pair of (source, destination) block ids, in these slabs only."""
        block_ids = shader_ints(np.array(pairs))
        for slab in slabs:
            launch = Launch("copy", slab.page_words, [], (slab.page_words, len(pairs), 1))
            self.launcher.on_slab(slab, launch, block_ids)

    def submit(self, *results: mx.array) -> mx.array:
        # The latest fence depends on every kernel that has touched a slab, so on every write.
        self._submitted = self.launcher.fence
        mx.async_eval(*results, self._submitted)
        return self._submitted

    def submit_early(self, wait: bool) -> None:
        previous = self._submitted
        self.submit()
        if wait:
            mx.eval(previous)

    def _get_slab(self, slab: int, page_bytes: int) -> Slab:
        if slab not in self.slabs:
            self.slabs[slab] = Slab(self._num_blocks, page_bytes)
        return self.slabs[slab]
