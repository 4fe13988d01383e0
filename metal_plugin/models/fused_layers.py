"""Runs gated delta layers and mixtures of experts on fused kernels, in steps of a few rows.

The interceptors here act only where the pool's `Tuning` says so, and in a gated delta layer also
around drafts. Otherwise the model's code runs.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.forward_context import get_forward_context
from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.kernels import moe
from metal_plugin.kernels.moe import ExpertFormat, Experts, Matrix, MatrixFormat, Routing
from metal_plugin.layers.recurrent import PagedLayer
from metal_plugin.models.families.delta_layers import DeltaParts, delta_parts
from metal_plugin.models.families.moe_blocks import (
    MoeParts,
    finish_shared,
    moe_parts,
    shared_projections,
)
from metal_plugin.models.fusing import FusedLinear
from metal_plugin.models.interface import StepKernels


class FusedMoe(NamedTuple):
    """A mixture of experts that can run on the fused router, and perhaps on the fused experts."""

    block: nn.Module
    sizes: tuple[int, int]  # The hidden size, and an expert's intermediate size.
    routing: Routing
    layout: ExpertFormat | None  # This is None if the shaders lack the experts' format.


def fuse_delta_layer(layer: nn.Module, joined: Sequence[FusedLinear]) -> bool:
    """Let a recurrent module take a `PagedLayer` for its cache. Return False if it cannot."""
    if (parts := delta_parts(layer)) is None or _is_sharded(layer):
        return False
    mx.eval(parts.weights)
    projection = next((fused.joined for fused in joined if fused.is_of(parts.projections)), None)
    intercept(layer, partial(_delta_layer, parts, projection), Order.FUSED_STATE)
    return True


def fuse_moe(block: nn.Module, joined: Sequence[FusedLinear] = ()) -> FusedMoe | None:
    """Let a mixture of experts use the fused kernels. Return None for any other module."""
    if (parts := moe_parts(block)) is None or _is_sharded(block):
        return None
    # A layer that another pipeline stage holds has empty weights.
    num_experts = parts.router.weight.shape[0]
    if not 0 < num_experts <= moe.MAX_EXPERTS or parts.top_k > moe.MAX_TOP_K:
        return None
    dtype = _compute_dtype(parts)
    routing = Routing(num_experts, parts.top_k, dtype, parts.softmax_first, parts.normalize)
    experts = _experts(parts, dtype)
    gate_up = _shared_gate_up(parts, joined)
    intercept(block, partial(_moe_block, parts, routing, experts, gate_up), Order.FUSION)
    return FusedMoe(block, _sizes(parts), routing, experts.layout if experts else None)


def _shared_gate_up(parts: MoeParts, joined: Sequence[FusedLinear]) -> nn.Module | None:
    """Return the shared expert's gate and up projections as one, if their weights are joined.

    The activation reads the halves of their product where they lie, so more rows cost no copy.
    """
    for fused in joined if parts.shared else ():
        if (gate_up := fused.ending_with(shared_projections(parts.shared[0]))) is not None:
            mx.eval(gate_up.parameters())
            return gate_up
    return None


def _compute_dtype(parts: MoeParts) -> mx.Dtype:
    """Return the type that the router computes in. A step in any other is left to the model."""
    arrays = [parts.router.get(name) for name in ("scales", "bias", "weight")]
    floats = (a.dtype for a in arrays if a is not None and mx.issubdtype(a.dtype, mx.floating))
    return next(floats, mx.bfloat16)


def _sizes(parts: MoeParts) -> tuple[int, int]:
    return parts.experts.up_proj.input_dims, parts.experts.up_proj.output_dims


def _is_sharded(module: nn.Module) -> bool:
    return getattr(module, "sharding_group", None) is not None


def _delta_layer(
    parts: DeltaParts,
    joined: nn.Module | None,
    original: ModuleCall,
    x: mx.array,
    mask: mx.array | None = None,
    cache: object = None,
) -> mx.array:
    if not isinstance(cache, PagedLayer):
        return original(x, mask, cache)
    context = get_forward_context()
    if joined is None or (context and context.skip_compiled):  # Each may have an interceptor.
        projected = mx.concatenate([projection(x) for projection in parts.projections], axis=-1)
    else:
        projected = joined(x)
    return parts.output(cache.run(projected, parts.weights))


def _moe_block(
    parts: MoeParts,
    routing: Routing,
    experts: Experts | None,
    gate_up: nn.Module | None,
    original: ModuleCall,
    x: mx.array,
) -> mx.array:
    context = get_forward_context()
    if context is None or context.skip_compiled or not (step := context.get_input(StepKernels)):
        return original(x)
    if (num_rows := x.shape[0]) not in step.tuning.fused_router_rows or x.dtype != routing.dtype:
        return original(x)
    expert_ids, weights = step.moe.route(routing, parts.router(x).astype(routing.dtype))
    if gate_up is None or num_rows == 1:  # A single row's product is joined with the router's.
        shared = [module(x) for module in parts.shared]
    else:
        shared = [finish_shared(parts.shared[0], gate_up(x)), parts.shared[1](x)]
    if experts and num_rows in step.tuning.fused_expert_rows:
        return step.moe.run_experts(experts, x, expert_ids, weights, shared)
    output = (parts.experts(x, expert_ids) * weights[..., None]).sum(axis=-2)
    return _add_shared(output, *shared) if shared else output


@mx.compile
def _add_shared(output: mx.array, shared: mx.array, gate: mx.array) -> mx.array:
    return output + mx.sigmoid(gate) * shared


def _experts(parts: MoeParts, dtype: mx.Dtype) -> Experts | None:
    """Return the experts' weights for the shaders, or None if those cannot read them."""
    projections = [parts.experts[name] for name in ("gate_proj", "up_proj", "down_proj")]
    if not all("scales" in projection for projection in projections):
        return None
    gate, up, down = (MatrixFormat(p.bits, p.group_size, p.mode, "bias" in p) for p in projections)
    if gate != up or not (up.is_supported and down.is_supported):
        return None
    layout = ExpertFormat(
        *_sizes(parts), parts.top_k, dtype, up, down, parts.clamp, bool(parts.shared)
    )
    matrices = (
        Matrix(p.weight, p.scales, p.get("biases", p.scales), p.get("bias", p.scales))
        for p in projections
    )
    return Experts(layout, *matrices)
