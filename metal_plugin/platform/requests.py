"""Refuses, with HTTP 400, what a request asks for and the worker would not do."""

from itertools import compress, repeat
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from metal_plugin.platform.pooling import refuse_unsupported_pooling

# The worker applies these.
SAMPLED = {
    *("temperature", "top_k", "top_p", "min_p", "seed", "trace_decode_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens"),
    *(
        "logit_bias",
        "allowed_token_ids",
        "bad_words",
        "structured_outputs",
        "thinking_token_budget",
    ),
    *("logprobs", "logprob_token_ids"),
    *("prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start"),
}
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
# These must stay off, and so must any that a later vLLM adds.
REFUSED = [
    name
    for name in SamplingParams.__struct_fields__
    if name not in SAMPLED | ENGINE and not name.startswith("_")
]


def refuse_unsupported_request(inputs: Any, params: Any, vocabulary: int) -> None:
    if inputs["type"] not in ("token", "embeds", "multimodal"):
        raise VLLMValidationError("metal-plugin takes only text, token and embedding prompts.")
    # vLLM lets through any id that the tokenizer knows, and MLX reads any index without a check.
    tokens = compress(inputs.get("prompt_token_ids") or (), inputs.get("is_token_ids") or repeat(1))
    if (token := max(tokens, default=0)) >= vocabulary:
        raise VLLMValidationError(
            f"Token id {token} is out of the model's vocabulary of {vocabulary}. Remove that "
            "special token from the prompt.",
            parameter="prompt",
        )
    if not isinstance(params, SamplingParams):
        return refuse_unsupported_pooling(params)
    for name in REFUSED:
        if getattr(params, name):
            raise VLLMValidationError(
                f"metal-plugin does not support `{name}`. Leave it out.", parameter=name
            )
    # These cross to the engine as 64-bit integers.
    for name in ("seed", "top_k"):
        if not -(2**63) <= (getattr(params, name) or 0) < 2**64:
            raise VLLMValidationError(f"`{name}` must fit in 64 bits.", parameter=name)
