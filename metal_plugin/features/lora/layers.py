"""Intercepts a model's projections, and learns by running it which of them can take an adapter."""

from functools import partial
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from metal_plugin.features.lora.mapping import LoRAInput
from metal_plugin.forward_context import ForwardContext, get_forward_context
from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.models.comparison import TOKEN_IDS, DummyRun
from metal_plugin.models.seam import DecoderModel, Tier

_DECODE, _PREFILL = (1, 1, 1), (2, 2, 3)  # The lengths of the spans in the two trial steps.
# For each layer that ran, its input and output sizes, or None if it cannot take an adapter.
_LayerSizes = dict[str, tuple[int, int] | None]


class TargetModule(NamedTuple):
    """A layer that can take an adapter."""

    input_dims: int
    output_dims: int
    expert_axis: tuple[int, ...]  # The number of experts, or empty for a plain projection.

    def num_weights(self, rank: int) -> int:
        return max(self.expert_axis, default=1) * rank * (self.input_dims + self.output_dims)


def intercept_projections(model: DecoderModel) -> dict[str, TargetModule]:
    """Make the backbone's projections read `LoRAInput`. Returns the usable ones by their paths."""
    in_backbone = set(map(id, model.trace.backbone.modules()))
    modules = {
        path: module
        for path, module in model.module.named_modules()
        if id(module) in in_backbone and "lm_head" not in path
    }
    expert_axes = {}
    for path, module in modules.items():
        parent = modules.get(path.rpartition(".")[0])
        if isinstance(module, nn.Linear | nn.QuantizedLinear):
            intercept(module, partial(_linear, path), Order.FEATURE)
        elif isinstance(module, SwitchGLU | SwitchMLP):
            intercept(module, _moe_block, Order.FEATURE)
        elif hasattr(module, "num_experts") and isinstance(parent, SwitchGLU | SwitchMLP):
            intercept(module, partial(_experts, path), Order.FEATURE)
            expert_axes[path] = (module.num_experts,)

    in_decode, in_prefill = model.findings.once(
        "adaptable layers", lambda: (_layer_sizes(model, _DECODE), _layer_sizes(model, _PREFILL))
    )
    return {
        path: TargetModule(*sizes, expert_axes.get(path, ()))
        for path, sizes in in_decode.items()
        if sizes and sizes == in_prefill.get(path)
    }


def _current_input() -> LoRAInput | None:
    """Return the adapters of the rows that the running module was given, if any has one."""
    if (context := get_forward_context()) is None or not (lora := context.get_input(LoRAInput)):
        return None
    return lora if context.rows is None else lora.within(context.rows)


def _linear(path: str, original: ModuleCall, x: mx.array, *args: object) -> mx.array:
    y, lora = original(x, *args), _current_input()
    return y if lora is None else lora.linear(path, x, y)


def _moe_block(original: ModuleCall, x: mx.array, indices: mx.array) -> mx.array:
    if (lora := _current_input()) is not None:
        lora.set_routing(indices)
    return original(x, indices)


def _experts(
    path: str, original: ModuleCall, x: mx.array, indices: mx.array, sorted_indices: bool = False
) -> mx.array:
    y, lora = original(x, indices, sorted_indices=sorted_indices), _current_input()
    return y if lora is None else lora.experts(path, x, y, indices, sorted_indices)


class _SizeRecorder(LoRAInput):
    """Adapts nothing, and notes the sizes of each layer that could be adapted.

    A layer cannot be if the model only reads its weights and never calls it, or if the leading
    axes of its input are not the step's rows.
    """

    def __init__(self, sizes: _LayerSizes, num_rows: int | None) -> None:
        """`num_rows` is None if each call has one sequence, in which case any shape will do."""
        self._sizes, self._num_rows = sizes, num_rows
        self._is_routed_by_row = False
        self._parts: dict[range, _SizeRecorder] = {}

    def within(self, rows: range) -> "_SizeRecorder":
        part = _SizeRecorder(self._sizes, self._num_rows and len(rows))
        return self._parts.setdefault(rows, part)

    def set_routing(self, expert_ids: mx.array) -> None:
        self._is_routed_by_row = self._num_rows in (None, expert_ids.size // expert_ids.shape[-1])

    def linear(self, path: str, x: mx.array, y: mx.array) -> mx.array:
        return self._note(path, x, y, self._num_rows in (None, *accumulate(x.shape[:-1], mul)))

    def experts(
        self, path: str, x: mx.array, y: mx.array, expert_ids: mx.array, is_sorted: bool
    ) -> mx.array:
        return self._note(path, x, y, self._is_routed_by_row)

    def _note(self, path: str, x: mx.array, y: mx.array, is_by_row: bool) -> mx.array:
        usable = is_by_row and isinstance(y, mx.array) and self._sizes.get(path, True)
        self._sizes[path] = (x.shape[-1], y.shape[-1]) if usable else None
        return y


def _layer_sizes(model: DecoderModel, query_lens: tuple[int, ...]) -> _LayerSizes:
    """Build the graph of one step, which is never evaluated, and return the sizes that it shows."""
    sizes: _LayerSizes = {}
    run, context = DummyRun(model, num_seqs=len(query_lens)), ForwardContext(skip_compiled=True)
    batch = run.next_batch(*(TOKEN_IDS[:length] for length in query_lens))
    num_rows = batch.num_tokens if model.tier is Tier.PAGED else None
    context.set_input(LoRAInput, _SizeRecorder(sizes, num_rows))
    model.forward(batch, run.pool, context)
    return sizes
