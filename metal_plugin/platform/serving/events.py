"""Reads the server-sent events of vLLM's APIs, to find refusals and to choose keep-alives."""

import json
from typing import NamedTuple

from vllm.entrypoints.anthropic.protocol import translate_error_type
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

_CLIENT_ERRORS = range(400, 500)
# An error of Anthropic's API has a type and no status code, so the status is looked up by type.
# Where several statuses share a type, the lowest wins.
_STATUS_BY_ERROR_TYPE = {
    translate_error_type(status): status for status in reversed(_CLIENT_ERRORS)
}
_IN_PROGRESS = b"event: response.in_progress\n"


class Refusal(NamedTuple):
    """The HTTP response for a request that the server rejects as the client's mistake."""

    status: int  # It is always a 4xx code.
    body: bytes  # It holds the error as JSON.


def is_preamble(event: bytes) -> bool:
    """Return whether the Responses API sends this event before the engine sees the request."""
    return event.startswith((b"event: response.created\n", _IN_PROGRESS))


def refusal_in(event: bytes) -> Refusal | None:
    """Return the refusal that an event reports, or None if it is not a client error."""
    data = event.partition(b"data: ")[2].partition(b"\n")[0]
    try:
        error = json.loads(data)["error"]
        status = error.get("code") or _STATUS_BY_ERROR_TYPE[error["type"]]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return Refusal(status, data) if status in _CLIENT_ERRORS else None


def refusal_for(error: Exception) -> Refusal | None:
    """Return the refusal that an exception stands for, or None if it is not a client error.

    The Responses API raises such errors from inside its stream. Starlette then wraps them in a
    RuntimeError, because it believes that the response has already started.
    """
    cause = error.__cause__ if type(error) is RuntimeError else None
    response = create_error_response(cause or error)
    status = response.error.code
    if status not in _CLIENT_ERRORS:
        return None
    return Refusal(status, response.model_dump_json().encode())


def keep_alive(path: str, last_event: bytes) -> bytes:
    """Return the bytes to send on an idle stream of the API at `path`.

    Some clients' idle timers ignore SSE comments. So this returns a real event where the API has
    a harmless one, and a comment only where it has none.
    """
    if path.endswith("/v1/messages"):
        return b'event: ping\ndata: {"type": "ping"}\n\n'
    return last_event if last_event.startswith(_IN_PROGRESS) else b": keep-alive\n\n"
