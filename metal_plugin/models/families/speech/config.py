"""What vLLM's front end needs to know about a Whisper checkpoint."""

from typing import NamedTuple

from vllm.config import ModelConfig
from vllm.transformers_utils.processor import cached_processor_from_config

from metal_plugin.models.configs import Config
from metal_plugin.models.hf_config import checkpoint_config, saved_config

NAME = "Whisper"
ARCHITECTURE = "WhisperForConditionalGeneration"
_MULTILINGUAL_VOCAB_SIZE = 51865  # An English-only vocabulary is smaller.
_CONVERT = (
    "Serve the transformers release (openai/whisper-*), or convert that one: "
    "python -m mlx_audio.convert --hf-path SOURCE --mlx-path FOLDER --model-domain stt -q"
)


class AudioSizes(NamedTuple):
    num_frames: int  # The encoder's output has this many rows for any clip.
    hidden_size: int
    num_encoder_heads: int
    num_decoder_layers: int


def is_speech_model(model_config: ModelConfig) -> bool:
    return bool(model_config.hf_config.model_type == "whisper")


def audio_sizes(model_config: ModelConfig) -> AudioSizes:
    config = model_config.hf_config
    return AudioSizes(
        config.max_source_positions,
        config.d_model,
        config.encoder_attention_heads,
        config.decoder_layers,
    )


def frontend_class(config: Config) -> type:
    """Return the class from which vLLM takes the audio processor and the prompts."""
    from metal_plugin.models.families.speech.prompts import EnglishSpeechModel, SpeechModel

    is_english = config.get("vocab_size", _MULTILINGUAL_VOCAB_SIZE) < _MULTILINGUAL_VOCAB_SIZE
    return EnglishSpeechModel if is_english else SpeechModel


def check_checkpoint(model_config: ModelConfig) -> None:
    """Refuse a checkpoint that mlx-audio's module would not load, or would run wrongly."""
    config, saved = model_config.hf_config, saved_config(model_config)
    faults = {
        "is in mlx-whisper's format, which has no config or tokenizer that vLLM reads": (
            "d_model" not in saved
        ),
        f"is not a {ARCHITECTURE}": ARCHITECTURE not in config.architectures,
        "is quantized in a format other than MLX's": (
            saved.get("quantization_config") and "quantization" not in saved
        ),
        "has an activation other than GELU, or an output head of its own": (
            config.activation_function != "gelu"
            or not checkpoint_config(model_config).get("tie_word_embeddings", True)
        ),
    }
    for fault, is_found in faults.items():
        if is_found:
            raise ValueError(f"{model_config.model} {fault}. {_CONVERT}")


def check_sizes(model_config: ModelConfig) -> None:
    """Refuse a context or a spectrogram that does not fit the model's position embeddings."""
    config = model_config.hf_config
    if model_config.max_model_len > config.max_target_positions:
        raise ValueError(
            f"Whisper has {config.max_target_positions} positions. Lower --max-model-len."
        )
    extractor = cached_processor_from_config(model_config).feature_extractor
    made = (extractor.feature_size, extractor.nb_max_frames)
    if made != (taken := (config.num_mel_bins, 2 * config.max_source_positions)):
        raise ValueError(
            f"The preprocessor of {model_config.model} makes spectrograms of shape {made}, and the "
            f"model takes {taken}. Use the preprocessor_config.json of the model's own release."
        )
