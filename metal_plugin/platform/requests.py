"""Refuses, with HTTP 400, what a request asks for and the worker would not do."""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

# The worker applies these.
SAMPLED = {"temperature", "top_k", "top_p", "min_p", "seed"}
# vLLM's engine or front end applies these, or keeps them for its own use.
ENGINE = {
    "n",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "max_tokens",
    "repetition_detection",
    "detokenize",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
    "flat_logprobs",
    "output_kind",
    "stream_interval",
    "skip_clone",
    "output_text_buffer_length",
    "skip_reading_prefix_cache",
    "extra_args",
}
# Any other field must keep its default, so one that a later vLLM adds is refused too.
_DEFAULTS = SamplingParams()
REFUSED = [
    name
    for name in SamplingParams.__struct_fields__
    if name not in SAMPLED | ENGINE and not name.startswith("_")
]


def refuse_unsupported_request(inputs: Any, params: Any) -> None:
    if not isinstance(params, SamplingParams):
        raise VLLMValidationError("metal-plugin serves text generation only, not pooling.")
    if inputs["type"] != "token":
        raise VLLMValidationError("metal-plugin takes only text and token prompts.")
    for name in REFUSED:
        value, default = getattr(params, name), getattr(_DEFAULTS, name)
        if value is default or value is False or (isinstance(value, dict | list) and not value):
            continue
        if default is None or value != default:
            raise VLLMValidationError(
                f"metal-plugin does not support `{name}`. Leave it out of the request. If the "
                "model's generation_config.json sets it, serve with --generation-config vllm.",
                parameter=name,
            )
    # vLLM checks only the upper end, and MLX reads any index without a check.
    if min(inputs["prompt_token_ids"], default=0) < 0:
        raise VLLMValidationError("Token ids cannot be negative.", parameter="prompt")
    # These cross to the engine as 64-bit integers.
    for name in ("seed", "top_k"):
        if not -(2**63) <= (getattr(params, name) or 0) < 2**64:
            raise VLLMValidationError(f"`{name}` must fit in 64 bits.", parameter=name)
