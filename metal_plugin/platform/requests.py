"""Refuses, with HTTP 400, what a request asks for and the worker would not do."""

from functools import partial
from itertools import compress, repeat

import numpy as np
from msgspec import MsgspecError, msgpack
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput, SingletonInput, split_enc_dec_input
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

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
    prompt = split_enc_dec_input(inputs)[1]
    _check_prompt(prompt, origin.vllm_config.model_config.get_vocab_size())
    if isinstance(params, SamplingParams):
        _check_sampling_params(params)
    _check_engine_can_read(prompt, params, origin)
    for feature in enabled_features(origin.vllm_config):
        feature.validate_request(inputs, params, origin)


def _check_engine_can_read(
    inputs: SingletonInput, params: SamplingParams | PoolingParams, origin: RequestOrigin
) -> None:
    """Encode and decode the request, without its prompt, as vLLM does on its way to the engine.

    The engine checks each type and limit again as it decodes, and a failure there ends the thread
    that takes every request.
    """
    sent, processor = params.clone(), origin.input_processor
    is_sampling = isinstance(sent, SamplingParams)
    if is_sampling:
        eos_token_id = processor.renderer.get_eos_token_id()
        sent.update_from_generation_config(processor.generation_config_fields, eos_token_id)
        if (count := len(set(sent.stop_token_ids))) > (limit := envs.VLLM_MAX_STOP_TOKEN_IDS):
            raise VLLMValidationError(
                f"With the model's own end-of-sequence ids there are {count} stop_token_ids, and "
                f"the limit is {limit}. Send fewer, or raise VLLM_MAX_STOP_TOKEN_IDS.",
                parameter="stop_token_ids",
            )
    encoder = MsgpackEncoder()
    if origin.offline_engine is not None and not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
        # An engine in the caller's process also takes NumPy's numbers, and any `extra_args`.
        encoder.encoder = msgpack.Encoder(enc_hook=partial(_encode_in_process, encoder))
        if is_sampling:
            sent.extra_args = None
    request = EngineCoreRequest(
        **origin.fields,
        sampling_params=sent if is_sampling else None,
        pooling_params=None if is_sampling else sent,
        cache_salt=inputs.get("cache_salt"),
        prompt_token_ids=None,
        mm_features=None,
        arrival_time=0.0,
    )
    try:
        MsgpackDecoder(EngineCoreRequest).decode(encoder.encode(request))
    except (MsgspecError, TypeError, OverflowError, UnicodeError) as error:
        raise VLLMValidationError(
            "A field of the request has a wrong type, is not valid text, or does not fit in 64 "
            f"bits: {error}"
        ) from error


def _encode_in_process(encoder: MsgpackEncoder, value: object) -> object:
    return value.item() if isinstance(value, np.generic) else encoder.enc_hook(value)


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
