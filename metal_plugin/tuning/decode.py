"""The contests of the layers that have fused kernels for a decode step."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import StateLayer
from metal_plugin.forward_context import ForwardContext, set_forward_context
from metal_plugin.input_batch import Span
from metal_plugin.kernels.metadata import of_spans
from metal_plugin.kernels.selfcheck.fused import check_delta_layer, check_experts, check_router
from metal_plugin.kernels.slabs import ShaderStorage
from metal_plugin.kernels.storage import make_storage
from metal_plugin.kernels.tuning import ROW_CLASSES, Tuning, rows_of_class
from metal_plugin.layers.recurrent import StateCache
from metal_plugin.models.fused_layers import FusedMoe
from metal_plugin.models.interface import StepKernels
from metal_plugin.models.seam import DecoderModel
from metal_plugin.tuning.contest import Contest, dtype_name
from metal_plugin.tuning.timing import Overlapped, Workload

_CHAIN = 16  # A workload calls its layer this many times, each on the previous call's output.
_OWN_CODE = "the model's own"


def decode_contests(
    backend: Backend, model: DecoderModel, pages: Sequence[tuple[int, int]]
) -> Iterator[Contest]:
    """Yield the contests for a model. `pages` has each layer's block size and page bytes."""
    # These remember the checks that have passed, which all the classes of rows have in common.
    passed: set[str] = set()
    states = [
        (layer, page_bytes)
        for layer, (_, page_bytes) in zip(model.layers, pages, strict=False)
        if isinstance(layer, StateLayer) and layer.max_fused_len
    ]
    for row_class in ROW_CLASSES:
        if states:
            yield DeltaLayer(backend, row_class, passed, model.trace.recurrent[0], states)
        if model.fused_moes:
            yield MixtureOfExperts(backend, row_class, passed, model.fused_moes)


class _DecodeContest(Contest):
    def __init__(self, backend: Backend, row_class: int, passed: set[str], subject: str) -> None:
        self._backend, self._passed, self._rows = backend, passed, rows_of_class(row_class)
        self._num_rows = self._rows[(len(self._rows) - 1) // 2]  # The middle of the class is timed.
        rows = f"{self._rows[0]} to {row_class} rows" if row_class > 1 else "1 row"
        self.name = f"{subject}, {rows}"

    def check(self, candidate: str) -> None:
        if candidate not in self._passed:
            self._check(candidate)
            self._passed.add(candidate)

    def _check(self, candidate: str) -> None:
        raise NotImplementedError

    def _chain(
        self, layer: Callable[[mx.array], mx.array], x: mx.array, context: ForwardContext
    ) -> mx.array:
        with set_forward_context(context):
            for _ in range(_CHAIN):
                x = mx.fast.rms_norm(layer(x), None, 1e-20)
        return x

    def _inputs(self, hidden_size: int, dtype: mx.Dtype) -> mx.array:
        return mx.random.normal((self._num_rows, 1, hidden_size), dtype, key=mx.random.key(0))


class DeltaLayer(_DecodeContest):
    candidates = (_OWN_CODE, "fused layer")

    def __init__(
        self,
        backend: Backend,
        row_class: int,
        passed: set[str],
        module: nn.Module,
        layers: Sequence[tuple[StateLayer, int]],
    ) -> None:
        self._module, self._layers = module, layers
        layout = layers[0][0].layout
        shape = " x ".join(map(str, layout.shapes[1]))
        dtype = dtype_name(layout.dtypes[0])
        subject = f"Gated delta layer (width {module.hidden_size}, state {shape}, {dtype})"
        super().__init__(backend, row_class, passed, subject)

    def apply(self, candidate: str, tuning: Tuning) -> Tuning:
        return replace(tuning, fused_delta_rows=tuning.fused_delta_rows.union(self._rows))

    def _check(self, candidate: str) -> None:
        for layer, page_bytes in dict.fromkeys(self._layers):
            check_delta_layer(self._backend, layer.layout, page_bytes)

    def workload(self, tuning: Tuning) -> Workload:
        layer, page_bytes = self._layers[0]
        storage = make_storage(self._backend, self._num_rows, tuning)
        spans = [Span(1, 1, [np.array([row], np.int32)], row) for row in range(self._num_rows)]
        cache = StateCache(layer, storage.states(0, page_bytes, layer.layout), of_spans(spans, 2))
        x = self._inputs(self._module.hidden_size, layer.layout.dtypes[0])

        def run() -> Overlapped:
            output = self._chain(lambda x: self._module(x, None, cache), x, ForwardContext())
            assert isinstance(storage, ShaderStorage)
            return Overlapped([output, storage.launcher.fence])

        return run


class MixtureOfExperts(_DecodeContest):
    def __init__(
        self, backend: Backend, row_class: int, passed: set[str], blocks: Sequence[FusedMoe]
    ) -> None:
        # A checkpoint may quantize its blocks in several ways. The commonest is timed.
        ((layout, _),) = Counter(block.layout for block in blocks).most_common(1)
        self._blocks, self._timed = blocks, next(b for b in blocks if b.layout == layout)
        self.candidates = (_OWN_CODE, "fused router", "fused router and experts")[
            : 2 + bool(layout)
        ]
        routing, down = self._timed.routing, layout.down if layout else None
        weights = f", {down.bits}-bit {down.mode} in groups of {down.group_size}" if down else ""
        subject = (
            f"Experts ({routing.top_k} of {routing.num_experts}, "
            f"{' x '.join(map(str, self._timed.sizes))}, {dtype_name(routing.dtype)}{weights})"
        )
        super().__init__(backend, row_class, passed, subject)

    def apply(self, candidate: str, tuning: Tuning) -> Tuning:
        tuning = replace(tuning, fused_router_rows=tuning.fused_router_rows.union(self._rows))
        if candidate == self.candidates[1]:
            return tuning
        return replace(tuning, fused_expert_rows=tuning.fused_expert_rows.union(self._rows))

    def _check(self, candidate: str) -> None:
        if candidate == self.candidates[1]:
            for routing in {block.routing for block in self._blocks}:
                check_router(self._backend, routing)
            return
        self.check(self.candidates[1])
        for layout in {block.layout for block in self._blocks if block.layout}:
            check_experts(self._backend, layout)

    def workload(self, tuning: Tuning) -> Workload:
        context = ForwardContext()
        context.set_input(StepKernels, StepKernels(tuning, make_storage(self._backend, 0).moe))
        x = self._inputs(self._timed.sizes[0], self._timed.routing.dtype)
        return lambda: Overlapped([self._chain(self._timed.block, x, context)])
