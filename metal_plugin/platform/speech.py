"""Whisper in the front end: its class, its defaults, and what it cannot be served with."""

from importlib.util import find_spec
from operator import attrgetter
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.transformers_utils.processor import cached_processor_from_config

from metal_plugin.tasks.speech.whisper import is_whisper

_ARCHITECTURE = "WhisperForConditionalGeneration"
_MULTILINGUAL_TOKENS = 51865  # An English-only vocabulary has fewer.
_PACKAGES = ("mlx_audio", "av", "soundfile", "soxr")
_CONVERT = (
    "Serve the transformers release (openai/whisper-*), or convert that one: "
    "python -m mlx_audio.convert --hf-path SOURCE --mlx-path FOLDER --model-domain stt -q"
)
# flag: (where it lands in VllmConfig, the value that we honour, besides None)
_MEDIA = "model_config.multimodal_config"
_HONOURED: dict[str, tuple[str, Any]] = {
    "--speculative-config": ("speculative_config", None),
    "--enable-lora": ("lora_config", None),
    "--tensor-parallel-size or --pipeline-parallel-size": ("parallel_config.world_size", 1),
    "--enable-prefix-caching": ("cache_config.enable_prefix_caching", False),
    "--runner": ("model_config.runner_type", "generate"),
    "--skip-tokenizer-init": ("model_config.skip_tokenizer_init", False),
    "--language-model-only or a limit of 0 clips": (
        "model_config.supports_multimodal_inputs",
        True,
    ),
    "--mm-processor-kwargs": (f"{_MEDIA}.mm_processor_kwargs", {}),
    "--enable-mm-embeds": (f"{_MEDIA}.enable_mm_embeds", False),
    "--mm-encoder-only": (f"{_MEDIA}.mm_encoder_only", False),
    "--mm-encoder-attn-backend": (f"{_MEDIA}.mm_encoder_attn_backend", None),
    "--mm-encoder-attn-dtype": (f"{_MEDIA}.mm_encoder_attn_dtype", None),
}


def with_speech(stub: type, architecture: str, saved: dict[str, Any]) -> type:
    """The class to register: `stub`, or Whisper's."""
    if architecture != _ARCHITECTURE:
        return stub
    from metal_plugin.tasks.speech.prompts import EnglishSpeechModel, SpeechModel

    is_english = saved.get("vocab_size", _MULTILINGUAL_TOKENS) < _MULTILINGUAL_TOKENS
    return EnglishSpeechModel if is_english else SpeechModel


def configure_speech(config: VllmConfig) -> None:
    if not is_whisper(model := config.model_config):
        return
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ValueError(
            f"Whisper needs {', '.join(missing)}. Run: pip install 'metal-plugin[audio]'"
        )
    _check_checkpoint(model)
    for flag, (path, value) in _HONOURED.items():
        if attrgetter(path)(config) not in (None, value):
            raise ValueError(f"metal-plugin does not support {flag} with Whisper. Leave it out.")
    _check_sizes(model)
    # The scheduler never splits a clip, and with this on vLLM wants steps of 1,500 tokens.
    config.scheduler_config.disable_chunked_mm_input = False
    # transformers keeps Whisper from writing these, and vLLM does not.
    if model.masked_token_ids is None and model.generation_config != "vllm":
        model.masked_token_ids = model.try_get_generation_config().get("suppress_tokens")


def decoder_input(inputs: Any) -> Any:
    """The part of a request that the worker gets."""
    if inputs["type"] != "enc_dec":
        return inputs
    if len(inputs["decoder_prompt"].get("mm_kwargs", {}).get("audio", ())) != 1:
        raise VLLMValidationError("Whisper needs one audio clip. Add it to `multi_modal_data`.")
    return inputs["decoder_prompt"]


def _check_checkpoint(model: ModelConfig) -> None:
    config, saved = model.hf_config, model.hf_config.checkpoint
    faults = {
        "is in mlx-whisper's format, which has no config or tokenizer that vLLM reads": (
            "d_model" not in saved
        ),
        f"is not a {_ARCHITECTURE}": _ARCHITECTURE not in config.architectures,
        "is quantized in a format other than MLX's": (
            saved.get("quantization_config") and "quantization" not in saved
        ),
        "has an activation other than GELU, or an output head of its own": (
            config.activation_function != "gelu" or not config.tie_word_embeddings
        ),
    }
    for fault, is_found in faults.items():
        if is_found:
            raise ValueError(f"{model.model} {fault}. {_CONVERT}")


def _check_sizes(model: ModelConfig) -> None:
    config = model.hf_config
    if model.max_model_len > config.max_target_positions:
        raise ValueError(
            f"Whisper has {config.max_target_positions} positions. Lower --max-model-len."
        )
    extractor = cached_processor_from_config(model).feature_extractor
    made = (extractor.feature_size, extractor.nb_max_frames)
    if made != (taken := (config.num_mel_bins, 2 * config.max_source_positions)):
        raise ValueError(
            f"The preprocessor of {model.model} makes spectrograms of shape {made}, and the model "
            f"takes {taken}. Use the preprocessor_config.json of the model's own release."
        )
