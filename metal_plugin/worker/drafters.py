"""From --speculative-config to a drafter that is ready for steps."""

from pathlib import Path

from vllm.config import VllmConfig

import shim_torch
from metal_plugin.cache.layers import StateLayer
from metal_plugin.cache.quantized import with_cache_dtype
from metal_plugin.memory.device import Device
from metal_plugin.memory.plan import check_weights_fit
from metal_plugin.models.checkpoint import fetch
from metal_plugin.models.head_loading import MTP_FILES, load_head
from metal_plugin.models.heads import MtpHead
from metal_plugin.models.loading import build_module, read_weights, weight_bytes
from metal_plugin.models.probe import fit_model
from metal_plugin.models.rewinding import enable_rewinding
from metal_plugin.models.seam import ServedModel
from metal_plugin.models.tuning import tune
from metal_plugin.speculate.draft_model import DraftModel
from metal_plugin.speculate.drafter import Drafter
from metal_plugin.speculate.mtp import Assistant, Mtp
from metal_plugin.speculate.ngram import Ngram

_LEAST_COST = 0.08  # of a draft from any network: its launches, and an output head


def draft_folder(config: VllmConfig) -> Path | None:
    speculation = config.speculative_config
    if speculation is None or speculation.method == "ngram":
        return None
    return fetch(config, speculation.draft_model_config, MTP_FILES)


def prepare_drafter(
    folder: Path | None, target: ServedModel, device: Device, config: VllmConfig
) -> Drafter | None:
    if (speculation := config.speculative_config) is None:
        return None
    enable_rewinding(target)
    if folder is None:
        return Ngram(speculation.prompt_lookup_min, speculation.prompt_lookup_max)

    settings, target_bytes = speculation.draft_model_config, weight_bytes(target.module)
    dtype = shim_torch.mlx_dtype(config.model_config.dtype)
    vocabulary = config.model_config.get_vocab_size()
    if speculation.method == "mtp":
        head = load_head(folder, target, dtype)
        module = head.module
    else:
        module = build_module(folder, dtype, {}, settings.trust_remote_code)
    check_weights_fit(device, target_bytes + weight_bytes(module))
    read_weights(module, config.load_config.use_tqdm_on_load)

    drafter: Drafter
    if speculation.method == "mtp":
        drafter = (
            Mtp(head, vocabulary) if isinstance(head, MtpHead) else Assistant(head, vocabulary)
        )
    else:
        model = fit_model(module, settings.hf_config.checkpoint["model_type"], dtype)
        tune(model)
        enable_rewinding(model)
        drafter = DraftModel(model, vocabulary)
    if any(not isinstance(layer, StateLayer) for layer in drafter.layers):
        drafter.layers = with_cache_dtype(drafter.layers, config.cache_config.cache_dtype)
    drafter.cost = max(_LEAST_COST, weight_bytes(module) / target_bytes)
    drafter.shares_noise = speculation.draft_sample_method == "probabilistic"
    return drafter
