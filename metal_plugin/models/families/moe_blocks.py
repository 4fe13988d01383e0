"""The mixtures of experts whose routing and experts the fused kernels can take over."""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gpt_oss, qwen3_moe, qwen3_next
from mlx_lm.models.activations import swiglu

# Both of these are mlx-lm's defaults for the activation, which gpt-oss does not change.
_GPT_OSS_ALPHA, _GPT_OSS_LIMIT = 1.702, 7.0


class MoeParts(NamedTuple):
    """The modules inside one block, and what its own code does between them."""

    router: nn.Module
    experts: nn.Module  # This is mlx-lm's `SwitchGLU`.
    top_k: int
    softmax_first: bool
    normalize: bool
    clamp: tuple[float, float] | None = None
    shared: tuple[nn.Module, ...] = ()  # A shared expert and its gate, if there is one.


def shared_projections(expert: nn.Module) -> list[nn.Module]:
    """Return the projections that a shared expert applies to its input."""
    return [expert.gate_proj, expert.up_proj]


def finish_shared(expert: nn.Module, projected: mx.array) -> mx.array:
    """Return a shared expert's output, given those of its `shared_projections` side by side."""
    return expert.down_proj(swiglu(*mx.split(projected, 2, axis=-1)))


def moe_parts(block: nn.Module) -> MoeParts | None:
    """Return the parts of a known kind of block, and None for any other module."""
    if isinstance(block, gpt_oss.MLPBlock):
        clamp = (_GPT_OSS_ALPHA, _GPT_OSS_LIMIT)
        return MoeParts(block.router, block.experts, block.num_experts_per_tok, False, True, clamp)
    if isinstance(block, qwen3_moe.Qwen3MoeSparseMoeBlock | qwen3_next.Qwen3NextSparseMoeBlock):
        shared = tuple(block[n] for n in ("shared_expert", "shared_expert_gate") if n in block)
        return MoeParts(
            block.gate, block.switch_mlp, block.top_k, True, block.norm_topk_prob, shared=shared
        )
    return None
