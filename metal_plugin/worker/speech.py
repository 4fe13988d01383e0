"""Gives Whisper its audio, and says what that adds to the memory plan."""

from vllm.config import ModelConfig

from metal_plugin.models.seam import ServedModel, Tier
from metal_plugin.tasks.speech.audio import Audio
from metal_plugin.tasks.speech.whisper import Whisper
from metal_plugin.worker.planning import MemoryProfile

_HIDDEN_COPIES, _SCORE_COPIES = 32, 3  # of each frame and each pair, with two layers in flight


def prepare_audio(model: ServedModel) -> Audio | None:
    if not isinstance(model.module, Whisper):
        return None
    if model.tier is not Tier.PAGED:
        raise ValueError("Whisper needs the paged tier, and failed its probe. Try another --dtype.")
    return Audio(model.module)


def with_audio(shape: MemoryProfile, config: ModelConfig) -> MemoryProfile:
    sizes, itemsize = config.hf_config, config.dtype.itemsize
    frames = sizes.max_source_positions
    clip = 2 * sizes.decoder_layers * frames * sizes.d_model * itemsize
    scores = _SCORE_COPIES * sizes.encoder_attention_heads * frames
    encoder = frames * (_HIDDEN_COPIES * sizes.d_model + scores) * itemsize
    # The latest clip outlives its request.
    return shape._replace(scratch=shape.scratch + encoder + clip, sequence=shape.sequence + clip)
