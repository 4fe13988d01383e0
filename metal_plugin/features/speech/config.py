"""A speech model's checks and defaults in the front end."""

from importlib.util import find_spec
from operator import attrgetter

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput

from metal_plugin.models.families.speech.config import NAME, check_checkpoint, check_sizes

_PACKAGES = ("mlx_audio", "av", "soundfile", "soxr")
_MULTIMODAL = "model_config.multimodal_config"
# For each flag: where it lands in VllmConfig, and the one value besides None that is honoured.
_REQUIRED_VALUES: dict[str, tuple[str, object]] = {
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
    "--mm-processor-kwargs": (f"{_MULTIMODAL}.mm_processor_kwargs", {}),
    "--enable-mm-embeds": (f"{_MULTIMODAL}.enable_mm_embeds", False),
    "--mm-encoder-only": (f"{_MULTIMODAL}.mm_encoder_only", False),
    "--mm-encoder-attn-backend": (f"{_MULTIMODAL}.mm_encoder_attn_backend", None),
    "--mm-encoder-attn-dtype": (f"{_MULTIMODAL}.mm_encoder_attn_dtype", None),
}


def check_and_update_config(vllm_config: VllmConfig) -> None:
    model_config = vllm_config.model_config
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ValueError(
            f"{NAME} needs {', '.join(missing)}. Run: pip install 'metal-plugin[audio]'"
        )
    check_checkpoint(model_config)
    for flag, (path, value) in _REQUIRED_VALUES.items():
        if attrgetter(path)(vllm_config) not in (None, value):
            raise ValueError(f"metal-plugin does not support {flag} with {NAME}. Leave it out.")
    check_sizes(model_config)
    # The scheduler never splits a clip anyway. With this on, vLLM would demand that a step can
    # hold as many tokens as the encoder has frames.
    vllm_config.scheduler_config.disable_chunked_mm_input = False
    # transformers keeps the model from writing these tokens, and vLLM does not.
    if model_config.masked_token_ids is None and model_config.generation_config != "vllm":
        generation_config = model_config.try_get_generation_config()
        model_config.masked_token_ids = generation_config.get("suppress_tokens")


def require_one_clip(inputs: EngineInput) -> None:
    if len(inputs.get("decoder_prompt", {}).get("mm_kwargs", {}).get("audio", ())) != 1:
        raise VLLMValidationError(f"{NAME} needs one audio clip. Add it to `multi_modal_data`.")
