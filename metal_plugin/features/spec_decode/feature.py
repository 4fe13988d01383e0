"""The life cycle of speculative decoding."""

from vllm.config import VllmConfig

from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.features.interface import Feature
from metal_plugin.features.spec_decode.config import check_speculative_config
from metal_plugin.features.spec_decode.drafter import Drafter
from metal_plugin.features.spec_decode.loading import fetch_drafter, load_drafter
from metal_plugin.features.spec_decode.ngram import NgramDrafter
from metal_plugin.features.spec_decode.pacing import MAX_ROWS
from metal_plugin.features.spec_decode.rewinding import enable_rewinding
from metal_plugin.features.spec_decode.speculator import PacedSpeculator
from metal_plugin.memory.device import Device
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.interface import Model
from metal_plugin.models.seam import DecoderModel


class SpecDecodeFeature(Feature):
    @staticmethod
    def is_enabled(vllm_config: VllmConfig) -> bool:
        return vllm_config.speculative_config is not None

    def check_and_update_config(self) -> None:
        check_speculative_config(self.vllm_config)

    def fetch(self) -> None:
        spec_config = self.vllm_config.speculative_config
        if spec_config.method != "ngram":
            self._checkpoint = fetch_drafter(self.vllm_config)

    def load(self, model: Model, checkpoint: Checkpoint, device: Device) -> PacedSpeculator:
        assert isinstance(model, DecoderModel)
        enable_rewinding(model)
        spec_config = self.vllm_config.speculative_config
        drafter: Drafter
        if spec_config.method == "ngram":
            drafter = NgramDrafter(spec_config.prompt_lookup_min, spec_config.prompt_lookup_max)
        else:
            drafter = load_drafter(self.vllm_config, self._checkpoint, model, device)
        return PacedSpeculator(drafter, model.layers, self.vllm_config)

    def add_memory_needs(self, profile: MemoryProfile) -> MemoryProfile:
        return profile._replace(draft_rows=MAX_ROWS)
