"""Finds what vLLM's beam search would drop from a request, and keeps it working beside drafts."""

import copy
from contextlib import suppress
from typing import TYPE_CHECKING

from pydantic import TypeAdapter, ValidationError

from metal_plugin.models.configs import Config

if TYPE_CHECKING:
    from vllm.v1.engine.input_processor import InputProcessor

# For each such field, the values besides an empty one that ask for nothing.
DROPPED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("stop", "stop_token_ids", "bad_words", "logit_bias", "min_tokens"), ()),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p"), ()),
    **dict.fromkeys(("structured_outputs", "repetition_detection", "vllm_xargs"), ()),
    "repetition_penalty": (1,),
    "top_p": (1,),
    "top_k": (-1,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
}
_DROPPED_EVEN_IF_ZERO = ("prompt_logprobs", "thinking_token_budget")


def dropped_by_beam_search(fields: Config) -> list[str]:
    """Return the names of the fields that would be dropped, if the request is for beam search."""
    if _parsed(bool, fields.get("use_beam_search")) is not True:
        return []
    # In a transcription, `response_format` is a plain name, and is honoured.
    given = {k: v for k, v in fields.items() if not (k == "response_format" and isinstance(v, str))}
    dropped = [
        name
        for name, neutral in DROPPED.items()
        if (value := given.get(name) if name == "stop" else _parsed(float, given.get(name)))
        and value not in neutral
    ]
    return dropped + [name for name in _DROPPED_EVEN_IF_ZERO if fields.get(name) is not None]


def allow_token_lists(processor: "InputProcessor") -> None:
    """Let beam search take `allowed_token_ids` on a server that drafts.

    vLLM refuses that if the input processor's config is speculative, which it reads for nothing
    else. A beam's request is for one token, so it never has drafts.
    """
    if processor.vllm_config.speculative_config is not None:
        processor.vllm_config = copy.copy(processor.vllm_config)
        processor.vllm_config.speculative_config = None


def _parsed(kind: type, value: object) -> object:
    """Return a value as vLLM would read it into a field of that type, or else unchanged."""
    with suppress(ValidationError):
        return TypeAdapter(kind).validate_python(value)
    return value
