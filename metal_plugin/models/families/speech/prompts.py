"""vLLM's own Whisper class, for its audio processor and prompts. It is never built."""

import numpy as np
from vllm.config import SpeechToTextConfig
from vllm.config.speech_to_text import SpeechToTextParams
from vllm.exceptions import VLLMValidationError
from vllm.inputs import PromptType
from vllm.model_executor.models.whisper import WhisperForConditionalGeneration


class SpeechModel(WhisperForConditionalGeneration):
    @classmethod
    def get_language_detection_prompt(
        cls, audio: np.ndarray, stt_config: SpeechToTextConfig
    ) -> PromptType:
        _check_samples(audio)
        return super().get_language_detection_prompt(audio, stt_config)

    @classmethod
    def get_generation_prompt(cls, stt_params: SpeechToTextParams) -> PromptType:
        _check_samples(stt_params.audio)
        if stt_params.hotwords:
            raise VLLMValidationError(
                "Whisper does not take `hotwords`. Put them in `prompt`.", parameter="hotwords"
            )
        written = "en" if stt_params.task_type == "translate" else stt_params.language
        if stt_params.to_language not in (None, written):
            raise VLLMValidationError(
                "Whisper transcribes in the spoken language, and translates only into English. "
                "Leave `to_language` out.",
                parameter="to_language",
            )
        return super().get_generation_prompt(stt_params)


class EnglishSpeechModel(SpeechModel):
    """The `.en` checkpoints were trained with no language or task in their prompts."""

    supports_explicit_language_detection = False

    @classmethod
    def validate_language(cls, language: str | None) -> str:
        if language not in (None, "en"):
            raise VLLMValidationError(
                f"This checkpoint knows only English, not {language!r}. Serve a multilingual one.",
                parameter="language",
            )
        return "en"

    @classmethod
    def get_generation_prompt(cls, stt_params: SpeechToTextParams) -> PromptType:
        prompt = super().get_generation_prompt(stt_params)
        decoder = prompt["decoder_prompt"]
        decoder["prompt"] = decoder["prompt"].replace(f"<|en|><|{stt_params.task_type}|>", "")
        return prompt


def _check_samples(audio: np.ndarray) -> None:
    """Refuse a clip with no usable samples, for which Whisper would make up words."""
    if not audio.size:
        raise VLLMValidationError(
            "The audio file is empty: it has no samples. Send a recording.", parameter="file"
        )
    if not np.isfinite(audio).all():
        raise VLLMValidationError(
            "The audio file has samples that are NaN or infinite. Export it again.",
            parameter="file",
        )
