"""What the server-sent events of vLLM's APIs mean for a stream's status and keep-alives."""

import json

from vllm.entrypoints.anthropic.protocol import translate_error_type
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

Refusal = tuple[int, bytes]  # an HTTP status and a JSON body

_CLIENT_ERRORS = range(400, 500)
# Anthropic's errors have a type and no code. Where statuses share a type, the lowest wins.
_STATUSES = {translate_error_type(status): status for status in reversed(_CLIENT_ERRORS)}
_IN_PROGRESS = b"event: response.in_progress\n"


def is_preamble(event: bytes) -> bool:
    """The Responses API sends these before the engine has seen the request."""
    return event.startswith((b"event: response.created\n", _IN_PROGRESS))


def refusal_in(event: bytes) -> Refusal | None:
    data = event.partition(b"data: ")[2].partition(b"\n")[0]
    try:
        error = json.loads(data)["error"]
        status = error.get("code") or _STATUSES[error["type"]]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return (status, data) if status in _CLIENT_ERRORS else None


def refusal_for(error: Exception) -> Refusal | None:
    """The Responses API raises in its stream. Starlette wraps that, since the head has left."""
    cause = error.__cause__ if type(error) is RuntimeError else None
    response = create_error_response(cause or error)
    status = response.error.code
    return (status, response.model_dump_json().encode()) if status in _CLIENT_ERRORS else None


def keep_alive(path: str, last_event: bytes) -> bytes:
    """An event where the API has one to spare: some clients' idle timers ignore comments."""
    if path.endswith("/v1/messages"):
        return b'event: ping\ndata: {"type": "ping"}\n\n'
    return last_event if last_event.startswith(_IN_PROGRESS) else b": keep-alive\n\n"
