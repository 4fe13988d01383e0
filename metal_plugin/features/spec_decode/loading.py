"""Checks, sizes and loads the network that a --speculative-config drafts with."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from vllm.config import VllmConfig

import shim_torch
from metal_plugin.arrays import weight_bytes
from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.quantized import with_cache_dtype
from metal_plugin.features.spec_decode.block import BlockDrafter
from metal_plugin.features.spec_decode.draft_model import DraftModelDrafter
from metal_plugin.features.spec_decode.drafter import Drafter
from metal_plugin.features.spec_decode.mtp import AssistantDrafter, Eagle3Drafter, MtpDrafter
from metal_plugin.features.spec_decode.rewinding import enable_rewinding
from metal_plugin.memory.device import Device
from metal_plugin.memory.plan import check_weights_fit
from metal_plugin.models.checkpoint import Checkpoint, fetch_checkpoint
from metal_plugin.models.families.aux_drafters import (
    PACKAGES,
    assign_drafter_weights,
    borrow_embeddings,
    sketch_aux_drafter,
)
from metal_plugin.models.families.block_heads import BlockHead
from metal_plugin.models.families.eagle3_head import Eagle3Head
from metal_plugin.models.families.mtp import MTP_SIDECARS, build_head, check_head, sketch_head
from metal_plugin.models.families.mtp_heads import MtpHead
from metal_plugin.models.hf_config import checkpoint_config, saved_config
from metal_plugin.models.loading import build_module, check_config, read_weights
from metal_plugin.models.probe import probe_model, probe_once, whole_model
from metal_plugin.models.seam import DecoderModel
from metal_plugin.models.sketch import sketch_module
from metal_plugin.models.speedups import speed_up_if_exact

NETWORK_METHODS = ("draft_model", "mtp", *PACKAGES)
# However small a drafter's network is, its launches and its output head cost this share of a pass
# of the target.
_MIN_DRAFT_COST = 0.08
_GROUP_SIZE = 64

# Makes a module ready to run, which at load means that its weights are read.
_Finish = Callable[[nn.Module], None]


def check_drafter(vllm_config: VllmConfig) -> None:
    """Refuse a drafter whose config shows that it cannot draft for the target."""
    spec_config = vllm_config.speculative_config
    method, draft_config = spec_config.method, spec_config.draft_model_config
    config, target = saved_config(draft_config), checkpoint_config(vllm_config.model_config)
    if method == "mtp":
        check_head(config, target)
    elif method == "draft_model":
        check_config(config, draft_config.trust_remote_code)
    elif spec_config.draft_sample_method != "greedy":
        raise ValueError(
            f"metal-plugin's `{method}` always drafts the likeliest tokens. Leave "
            "draft_sample_method out of --speculative-config."
        )
    else:
        sketch_aux_drafter(method, config, target)


def fetch_drafter(vllm_config: VllmConfig) -> Checkpoint:
    draft_config = vllm_config.speculative_config.draft_model_config
    return fetch_checkpoint(vllm_config, draft_config, MTP_SIDECARS)


def load_drafter(
    vllm_config: VllmConfig, checkpoint: Checkpoint, target: DecoderModel, device: Device
) -> Drafter:
    def read_beside(module: nn.Module) -> None:
        check_weights_fit(device, weight_bytes(target.module) + weight_bytes(module))
        read_weights(module, vllm_config.load_config.use_tqdm_on_load)

    return _make_drafter(vllm_config, checkpoint, target, read_beside)


def sketch_drafter(vllm_config: VllmConfig, target: DecoderModel) -> Drafter:
    """Return what `load_drafter` would, with lazy random weights, for a plan without weights."""
    return _make_drafter(vllm_config, None, target, lambda module: None)


def _make_drafter(
    vllm_config: VllmConfig, checkpoint: Checkpoint | None, target: DecoderModel, finish: _Finish
) -> Drafter:
    spec_config = vllm_config.speculative_config
    make = {"mtp": _mtp_head, "draft_model": _draft_model}.get(spec_config.method, _aux_drafter)
    drafter = make(vllm_config, checkpoint, target, finish)
    share = sum(map(weight_bytes, drafter.modules)) / weight_bytes(target.module)
    drafter.cost = max(_MIN_DRAFT_COST, share)
    drafter.shares_noise = spec_config.draft_sample_method == "probabilistic"
    if any(isinstance(layer, AttentionLayer) for layer in drafter.layers):
        drafter.layers = with_cache_dtype(drafter.layers, vllm_config.cache_config.cache_dtype)
    return drafter


def _aux_drafter(
    vllm_config: VllmConfig, checkpoint: Checkpoint | None, target: DecoderModel, finish: _Finish
) -> Drafter:
    spec_config, model_config = vllm_config.speculative_config, vllm_config.model_config
    config = saved_config(spec_config.draft_model_config)
    # These drafters overflow in float16, whatever the target does.
    dtype = mx.float32 if shim_torch.mlx_dtype(model_config.dtype) == mx.float32 else mx.bfloat16
    method = spec_config.method
    module, layer_ids = sketch_aux_drafter(method, config, checkpoint_config(model_config))
    if checkpoint:
        assign_drafter_weights(module, checkpoint.weights(), config, dtype)
    else:
        module.set_dtype(dtype)
    quantize_drafter(module)
    finish(module)
    borrow_embeddings(module, target, dtype)
    target.set_aux_hidden_state_layers(set(layer_ids))
    drafter: Drafter
    if method == "eagle3":
        drafter = Eagle3Drafter(Eagle3Head(module, dtype), layer_ids, model_config.get_vocab_size())
    else:
        head = BlockHead(module, spec_config.num_speculative_tokens, dtype)
        drafter = BlockDrafter(head, layer_ids, model_config)
    # A block has a cache of its own or none, but for a few models whose every block has two.
    last_writer = min(len(target.layers), len(target.module.layers)) - 1
    drafter.reads_last_layers = max(layer_ids) >= last_writer
    # A step holds the layers' outputs to its end, and then a copy of them side by side.
    drafter.step_token = 2 * len(layer_ids) * model_config.get_hidden_size() * dtype.size
    return drafter


def _mtp_head(
    vllm_config: VllmConfig, checkpoint: Checkpoint | None, target: DecoderModel, finish: _Finish
) -> Drafter:
    dtype = shim_torch.mlx_dtype(vllm_config.model_config.dtype)
    config = saved_config(vllm_config.speculative_config.draft_model_config)
    head = (
        build_head(checkpoint, target, dtype) if checkpoint else sketch_head(config, target, dtype)
    )
    if any("scales" in module for module in target.module.modules()):
        quantize_drafter(head.module)
    finish(head.module)
    vocab_size = vllm_config.model_config.get_vocab_size()
    if isinstance(head, MtpHead):
        return MtpDrafter(head, vocab_size)
    return AssistantDrafter(head, vocab_size)


def _draft_model(
    vllm_config: VllmConfig, checkpoint: Checkpoint | None, target: DecoderModel, finish: _Finish
) -> Drafter:
    draft_config = vllm_config.speculative_config.draft_model_config
    dtype, config = shim_torch.mlx_dtype(vllm_config.model_config.dtype), saved_config(draft_config)
    if checkpoint:
        module = build_module(checkpoint, dtype, None, draft_config.trust_remote_code)
        finish(module)
        probe = partial(probe_model, name=config["model_type"], dtype=dtype)
        model = probe_once(module, checkpoint.findings, probe)
        speed_up_if_exact(model)
        enable_rewinding(model)
    else:
        model = whole_model(sketch_module(config, dtype))
    return DraftModelDrafter(model, vllm_config.model_config.get_vocab_size())


def quantize_drafter(module: nn.Module) -> None:
    """Round what is not quantized yet to 4 bits. Embeddings, of which a pass reads little, keep 8.

    A drafter's rounding costs a few drafts, and never changes the output.
    """

    may_round = getattr(module, "quant_predicate", None) or (lambda path, layer: True)

    def settings(path: str, layer: nn.Module) -> bool | dict[str, int]:
        if not hasattr(layer, "to_quantized") or layer.weight.shape[-1] % _GROUP_SIZE:
            return False
        if not may_round(path, layer):
            return False
        return {"group_size": _GROUP_SIZE, "bits": 8 if isinstance(layer, nn.Embedding) else 4}

    nn.quantize(module, class_predicate=settings)
