"""Checks, sizes and loads the network that a --speculative-config drafts with."""

from collections.abc import Callable

import mlx.nn as nn
from vllm.config import VllmConfig

import shim_torch
from metal_plugin.arrays import weight_bytes
from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.quantized import with_cache_dtype
from metal_plugin.features.spec_decode.draft_model import DraftModelDrafter
from metal_plugin.features.spec_decode.drafter import Drafter
from metal_plugin.features.spec_decode.mtp import AssistantDrafter, MtpDrafter
from metal_plugin.features.spec_decode.rewinding import enable_rewinding
from metal_plugin.memory.device import Device
from metal_plugin.memory.plan import check_weights_fit
from metal_plugin.models.checkpoint import Checkpoint, fetch_checkpoint
from metal_plugin.models.families.mtp import MTP_SIDECARS, build_head, check_head
from metal_plugin.models.families.mtp_heads import MtpHead
from metal_plugin.models.hf_config import checkpoint_config, saved_config
from metal_plugin.models.loading import build_module, check_config, read_weights
from metal_plugin.models.probe import probe_model
from metal_plugin.models.seam import DecoderModel
from metal_plugin.models.speedups import speed_up_if_exact

NETWORK_METHODS = ("draft_model", "mtp")
# However small a drafter's network is, its launches and its output head cost this share of a pass
# of the target.
_MIN_DRAFT_COST = 0.08


def check_drafter(vllm_config: VllmConfig) -> None:
    """Refuse a drafter whose config shows that it cannot draft for the target."""
    spec_config = vllm_config.speculative_config
    draft_config = spec_config.draft_model_config
    if spec_config.method == "mtp":
        check_head(saved_config(draft_config), checkpoint_config(vllm_config.model_config))
    else:
        check_config(saved_config(draft_config), draft_config.trust_remote_code)


def fetch_drafter(vllm_config: VllmConfig) -> Checkpoint:
    draft_config = vllm_config.speculative_config.draft_model_config
    return fetch_checkpoint(vllm_config, draft_config, MTP_SIDECARS)


def load_drafter(
    vllm_config: VllmConfig, checkpoint: Checkpoint, target: DecoderModel, device: Device
) -> Drafter:
    def read_beside(module: nn.Module) -> None:
        check_weights_fit(device, weight_bytes(target.module) + weight_bytes(module))
        read_weights(module, vllm_config.load_config.use_tqdm_on_load)

    spec_config = vllm_config.speculative_config
    load = _load_mtp_head if spec_config.method == "mtp" else _load_draft_model
    drafter = load(vllm_config, checkpoint, target, read_beside)
    share = sum(map(weight_bytes, drafter.modules)) / weight_bytes(target.module)
    drafter.cost = max(_MIN_DRAFT_COST, share)
    drafter.shares_noise = spec_config.draft_sample_method == "probabilistic"
    if any(isinstance(layer, AttentionLayer) for layer in drafter.layers):
        drafter.layers = with_cache_dtype(drafter.layers, vllm_config.cache_config.cache_dtype)
    return drafter


def _load_mtp_head(
    vllm_config: VllmConfig,
    checkpoint: Checkpoint,
    target: DecoderModel,
    read: Callable[[nn.Module], None],
) -> Drafter:
    head = build_head(checkpoint, target, shim_torch.mlx_dtype(vllm_config.model_config.dtype))
    read(head.module)
    vocab_size = vllm_config.model_config.get_vocab_size()
    if isinstance(head, MtpHead):
        return MtpDrafter(head, vocab_size)
    return AssistantDrafter(head, vocab_size)


def _load_draft_model(
    vllm_config: VllmConfig,
    checkpoint: Checkpoint,
    target: DecoderModel,
    read: Callable[[nn.Module], None],
) -> Drafter:
    draft_config = vllm_config.speculative_config.draft_model_config
    dtype = shim_torch.mlx_dtype(vllm_config.model_config.dtype)
    module = build_module(checkpoint, dtype, None, draft_config.trust_remote_code)
    read(module)
    model = probe_model(module, saved_config(draft_config)["model_type"], dtype)
    speed_up_if_exact(model)
    enable_rewinding(model)
    return DraftModelDrafter(model, vllm_config.model_config.get_vocab_size())
