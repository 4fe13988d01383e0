"""The life cycle of speculative decoding."""

import mlx.nn as nn
from vllm.config import VllmConfig

import shim_torch
from metal_plugin.arrays import weight_bytes
from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.cache.quantized import with_cache_dtype
from metal_plugin.features.interface import Feature
from metal_plugin.features.spec_decode.config import check_speculative_config
from metal_plugin.features.spec_decode.draft_model import DraftModelDrafter
from metal_plugin.features.spec_decode.drafter import Drafter
from metal_plugin.features.spec_decode.mtp import AssistantDrafter, MtpDrafter
from metal_plugin.features.spec_decode.ngram import NgramDrafter
from metal_plugin.features.spec_decode.pacing import MAX_ROWS
from metal_plugin.features.spec_decode.rewinding import enable_rewinding
from metal_plugin.features.spec_decode.speculator import PacedSpeculator
from metal_plugin.memory.device import Device
from metal_plugin.memory.plan import check_weights_fit
from metal_plugin.models.checkpoint import Checkpoint, fetch_checkpoint
from metal_plugin.models.families.mtp import MTP_SIDECARS, build_head
from metal_plugin.models.families.mtp_heads import MtpHead
from metal_plugin.models.hf_config import saved_config
from metal_plugin.models.interface import Model
from metal_plugin.models.loading import build_module, read_weights
from metal_plugin.models.probe import probe_model
from metal_plugin.models.seam import DecoderModel
from metal_plugin.models.speedups import speed_up_if_exact

# However small a drafter's network is, its launches and its output head cost this share of a pass
# of the target.
_MIN_DRAFT_COST = 0.08


class SpecDecodeFeature(Feature):
    @staticmethod
    def is_enabled(vllm_config: VllmConfig) -> bool:
        return vllm_config.speculative_config is not None

    def check_and_update_config(self) -> None:
        check_speculative_config(self.vllm_config)

    def fetch(self) -> None:
        spec_config = self.vllm_config.speculative_config
        if spec_config.method != "ngram":
            draft_config = spec_config.draft_model_config
            self._checkpoint = fetch_checkpoint(self.vllm_config, draft_config, MTP_SIDECARS)

    def load(self, model: Model, checkpoint: Checkpoint, device: Device) -> PacedSpeculator:
        assert isinstance(model, DecoderModel)
        enable_rewinding(model)
        spec_config = self.vllm_config.speculative_config
        drafter: Drafter
        if spec_config.method == "ngram":
            drafter = NgramDrafter(spec_config.prompt_lookup_min, spec_config.prompt_lookup_max)
        else:
            load = self._load_mtp_head if spec_config.method == "mtp" else self._load_draft_model
            drafter = load(model, device)
            share = sum(map(weight_bytes, drafter.modules)) / weight_bytes(model.module)
            drafter.cost = max(_MIN_DRAFT_COST, share)
            drafter.shares_noise = spec_config.draft_sample_method == "probabilistic"
        if any(isinstance(layer, AttentionLayer) for layer in drafter.layers):
            cache_dtype = self.vllm_config.cache_config.cache_dtype
            drafter.layers = with_cache_dtype(drafter.layers, cache_dtype)
        return PacedSpeculator(drafter, model.layers, self.vllm_config)

    def add_memory_needs(self, profile: MemoryProfile) -> MemoryProfile:
        return profile._replace(draft_rows=MAX_ROWS)

    def _load_mtp_head(self, target: DecoderModel, device: Device) -> Drafter:
        head = build_head(self._checkpoint, target, shim_torch.mlx_dtype(self.model_config.dtype))
        self._read_beside(target, head.module, device)
        vocab_size = self.model_config.get_vocab_size()
        if isinstance(head, MtpHead):
            return MtpDrafter(head, vocab_size)
        return AssistantDrafter(head, vocab_size)

    def _load_draft_model(self, target: DecoderModel, device: Device) -> Drafter:
        draft_config = self.vllm_config.speculative_config.draft_model_config
        dtype = shim_torch.mlx_dtype(self.model_config.dtype)
        module = build_module(self._checkpoint, dtype, None, draft_config.trust_remote_code)
        self._read_beside(target, module, device)
        model = probe_model(module, saved_config(draft_config)["model_type"], dtype)
        speed_up_if_exact(model)
        enable_rewinding(model)
        return DraftModelDrafter(model, self.model_config.get_vocab_size())

    def _read_beside(self, target: DecoderModel, module: nn.Module, device: Device) -> None:
        check_weights_fit(device, weight_bytes(target.module) + weight_bytes(module))
        read_weights(module, self.vllm_config.load_config.use_tqdm_on_load)
