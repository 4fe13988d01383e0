"""Refuses, with HTTP 400, what a request asks for and the worker would not do."""

from itertools import compress, repeat

from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput, SingletonInput, split_enc_dec_input
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams

from metal_plugin.features import enabled_features
from metal_plugin.upstream import RequestOrigin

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


def validate_request(
    inputs: EngineInput, params: SamplingParams | PoolingParams, origin: RequestOrigin
) -> None:
    _check_prompt(split_enc_dec_input(inputs)[1], origin.vllm_config.model_config.get_vocab_size())
    if isinstance(params, SamplingParams):
        _check_sampling_params(params)
    for feature in enabled_features(origin.vllm_config):
        feature.validate_request(inputs, params, origin)


def _check_prompt(prompt: SingletonInput, vocab_size: int) -> None:
    if prompt["type"] not in ("token", "embeds", "multimodal"):
        raise VLLMValidationError("metal-plugin takes only text, token and embedding prompts.")
    # vLLM lets through any id that the tokenizer knows, and MLX reads any index without a check.
    is_token = prompt.get("is_token_ids") or repeat(1)
    token_id = max(compress(prompt.get("prompt_token_ids") or (), is_token), default=0)
    if token_id >= vocab_size:
        raise VLLMValidationError(
            f"Token id {token_id} is out of the model's vocabulary of {vocab_size}. Remove that "
            "special token from the prompt.",
            parameter="prompt",
        )


def _check_sampling_params(params: SamplingParams) -> None:
    for name in REFUSED:
        if getattr(params, name):
            raise VLLMValidationError(
                f"metal-plugin does not support `{name}`. Leave it out.", parameter=name
            )
    # These cross to the engine as 64-bit integers.
    for name in ("seed", "top_k"):
        if not -(2**63) <= (getattr(params, name) or 0) < 2**64:
            raise VLLMValidationError(f"`{name}` must fit in 64 bits.", parameter=name)
