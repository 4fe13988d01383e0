"""The gated delta layers that one fused kernel can take over: those of Qwen3.5 and its heirs."""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5

from metal_plugin.kernels.interface import DeltaWeights


class DeltaParts(NamedTuple):
    """What a gated delta layer consists of."""

    projections: list[nn.Module]  # Their outputs, side by side, are the kernel's `projected`.
    weights: DeltaWeights
    output: nn.Module


def delta_parts(layer: nn.Module) -> DeltaParts | None:
    """Return the parts of a known kind of layer, and None for any other module."""
    if not isinstance(layer, qwen3_5.GatedDeltaNet):
        return None
    constants = (layer.A_log, layer.dt_bias, layer.norm.weight, mx.array([layer.norm.eps]))
    weights = DeltaWeights(
        taps=layer.conv1d.weight.squeeze(-1).astype(mx.float32),
        constants=mx.concatenate([array.astype(mx.float32) for array in constants]),
    )
    projections = [layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a]
    return DeltaParts(projections, weights, layer.out_proj)
