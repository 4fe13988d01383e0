"""Corrects those of mlx-lm's models that compute something else than transformers' do."""

import weakref
from collections.abc import Callable
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import (
    ernie4_5_moe,
    glm,
    granitemoehybrid,
    jamba,
    mamba2,
    mellum,
    mimo_v2_flash,
    recurrent_gemma,
)

from metal_plugin.hooks import Weights
from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.log import logger
from metal_plugin.models.configs import Config

_MAMBA2_MIXERS = (mamba2.Mamba2Block, granitemoehybrid.GraniteMoeHybridMamba2Mixer)


class _Mellum(mellum.Model):
    """Mellum, without the tensors of its MTP head, which mlx-lm would refuse as unknown."""

    def sanitize(self, weights: Weights) -> Weights:
        return super().sanitize({k: v for k, v in weights.items() if not k.startswith("mtp.")})


def corrected_class(model_class: type) -> type:
    """Return the class to build for one of mlx-lm's, which may fail to load its own checkpoints."""
    return _Mellum if model_class is mellum.Model else model_class


def correct_model(module: nn.Module, config: Config, weights: Callable[[], Weights]) -> None:
    """Correct a model in place. `weights` gives the checkpoint's tensors, as they are stored."""
    if isinstance(module, ernie4_5_moe.Model):
        _restore_routing_bias(module, weights())
    if isinstance(module, mimo_v2_flash.Model):
        # This size does not count the token that attends, and mlx-lm's windows do.
        window = config["sliding_window_size"] + 1
        module.args.sliding_window_size = module.model.sliding_window_size = window
    for inner in module.modules():
        if isinstance(inner, glm.GLMAttention):
            # mlx-lm rotates the whole head.
            dims = int(inner.head_dim * config.get("partial_rotary_factor", 0.5))
            inner.rope = nn.RoPE(dims, traditional=True, base=inner.rope.base)
        elif isinstance(inner, recurrent_gemma.LocalAttentionBlock):
            # mlx-lm reads neither of these keys.
            dims = int(inner.head_dim * config.get("partial_rotary_factor", 0.5))
            inner.rope = nn.RoPE(dims, base=config["rope_theta"])
        elif isinstance(inner, jamba.JambaSparseMoeBlock):
            intercept(inner, partial(_unnormalized_experts, weakref.ref(inner)), Order.MODEL)
        elif isinstance(inner, _MAMBA2_MIXERS) and inner.n_groups > 1:
            by_group = partial(_norm_by_group, weakref.ref(inner.norm), inner.n_groups)
            intercept(inner.norm, by_group, Order.MODEL)


def _unnormalized_experts(
    reference: weakref.ref[nn.Module], original: ModuleCall, x: mx.array
) -> mx.array:
    """Jamba weights its experts by their share among all, and mlx-lm by that among the chosen."""
    block = reference()
    assert block is not None
    shares = mx.softmax(block.router(x), axis=-1, precise=True)
    return original(x) * mx.topk(shares, block.num_experts_per_tok).sum(-1, keepdims=True)


def _norm_by_group(
    reference: weakref.ref[nn.Module], count: int, original: ModuleCall, x: mx.array, gate: mx.array
) -> mx.array:
    """Mamba 2 normalizes each group of heads by itself, and mlx-lm all of them together."""
    norm = reference()
    assert norm is not None
    groups = mx.unflatten(x * nn.silu(gate), -1, (count, -1))
    return mx.fast.rms_norm(groups, None, norm.eps).flatten(-2) * norm.weight


def _restore_routing_bias(module: nn.Module, weights: Weights) -> None:
    """ERNIE chooses its experts with a bias, which mlx-lm drops as it loads."""
    for path, block in module.named_modules():
        if not isinstance(block, ernie4_5_moe.Ernie4_5_MoeMLP):
            continue
        if (bias := weights.get(f"{path}.moe_statics.e_score_correction_bias")) is None:
            logger.warning(
                "This checkpoint lacks e_score_correction_bias, which converting to MLX drops, so "
                "it chooses other experts than the original. Serve the original to avoid that."
            )
            return
        mx.eval(bias := bias.reshape(-1).astype(mx.float32))
        intercept(block.gate_act, partial(_only_chosen, bias, block.k), Order.MODEL)


def _only_chosen(bias: mx.array, count: int, original: ModuleCall, logits: mx.array) -> mx.array:
    """Return the experts' scores, with those that the bias rules out below all the others."""
    scores = original(logits)
    biased = scores + bias
    return mx.where(biased >= mx.topk(biased, count).min(-1, keepdims=True), scores, -1)
