"""The life cycle of speech to text."""

import mlx.nn as nn
from vllm.config import VllmConfig
from vllm.inputs import EngineInput
from vllm.model_executor.models import ModelRegistry
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams

from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.features.interface import Feature, ParsedConfig
from metal_plugin.features.speech import config
from metal_plugin.features.speech.audio import Audio
from metal_plugin.loader import ModelLoader
from metal_plugin.memory.device import Device
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.families.speech import config as family
from metal_plugin.models.families.speech.model import (
    SpeechModule,
    build_speech_module,
    sketch_speech_module,
)
from metal_plugin.models.families.speech.timestamps import DecodingRules
from metal_plugin.models.interface import Model
from metal_plugin.models.probe import how_to_force
from metal_plugin.models.seam import DecoderModel, Tier
from metal_plugin.upstream import RequestOrigin

# With two layers in flight, the encoder holds this many copies of each frame's hidden state, and
# of each pair of frames' scores.
_HIDDEN_COPIES, _SCORE_COPIES = 32, 3


class SpeechFeature(Feature):
    @staticmethod
    def register_models(parsed: ParsedConfig, text_model: type) -> None:
        if family.ARCHITECTURE in parsed.hf_config.architectures:
            ModelRegistry.register_model(family.ARCHITECTURE, family.frontend_class(parsed.saved))

    @staticmethod
    def is_enabled(vllm_config: VllmConfig) -> bool:
        return family.is_speech_model(vllm_config.model_config)

    def check_and_update_config(self) -> None:
        config.check_and_update_config(self.vllm_config)

    def validate_request(
        self, inputs: EngineInput, params: SamplingParams | PoolingParams, origin: RequestOrigin
    ) -> None:
        config.require_one_clip(inputs)

    def model_loader(self) -> ModelLoader:
        return _SpeechLoader(self.vllm_config)

    def load(self, model: Model, checkpoint: Checkpoint, device: Device) -> Audio:
        assert isinstance(model, DecoderModel) and isinstance(model.module, SpeechModule)
        if model.tier is not Tier.PAGED:
            advice = how_to_force(Tier.PAGED)
            raise ValueError(f"{family.NAME} needs the paged tier. Try another --dtype.{advice}")
        return Audio(model.module, DecodingRules(self.model_config))

    def add_memory_needs(self, profile: MemoryProfile) -> MemoryProfile:
        frames, hidden_size, num_heads, num_layers = family.audio_sizes(self.model_config)
        itemsize = self.model_config.dtype.itemsize
        clip = 2 * num_layers * frames * hidden_size * itemsize
        frame = _HIDDEN_COPIES * hidden_size + _SCORE_COPIES * num_heads * frames
        # Each request holds a clip, and the latest clip also outlives its request.
        return profile._replace(
            scratch=profile.scratch + frames * frame * itemsize + clip,
            sequence=profile.sequence + clip,
        )

    def supported_tasks(self) -> tuple[str, ...]:
        return ("transcription",)


class _SpeechLoader(ModelLoader):
    """Builds mlx-audio's module, whose decoder is then probed and served like any other."""

    def check_config(self) -> None:
        """The feature's own checks have covered the checkpoint."""

    def sketch(self) -> nn.Module:
        return sketch_speech_module(self.config, self.dtype)

    def build(self, checkpoint: Checkpoint) -> nn.Module:
        return build_speech_module(checkpoint, self.config, self.dtype)
