"""The front's own words in a response: errors and keep-alives, in the form of each API."""

import asyncio
import json
from collections.abc import Iterable
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import Send

# A child that cannot wake answers HTTP 503 with one of these codes, as errors.py has them.
NO_ROOM, FILES_CHANGED = "insufficient_memory", "model_files_changed"
# A waiting stream starts after this long, and then gets a keep-alive as often.
KEEP_ALIVE_SECONDS = 3.0

_MESSAGES, _RESPONSES = "/v1/messages", "/v1/responses"
_ERROR_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


class Refusal(Exception):
    """A request's error, with its HTTP status and the code by which a client knows it."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def as_json(self, path: str) -> dict[str, object]:
        kind = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(HTTPStatus(self.status), kind)
        error = {"message": str(self), "type": kind, "code": self.code}
        return {"type": "error", "error": error} if path.startswith(_MESSAGES) else {"error": error}

    def as_response(self, path: str) -> Response:
        return Response(json.dumps(self.as_json(path)), self.status, media_type="application/json")


def failed(cause: str) -> Refusal:
    return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "model_failed", cause)


def shutting_down() -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "shutting_down", "The server is shutting down.")


class Reply:
    """One response to a client. Once it has started as a stream, an error becomes an event."""

    def __init__(self, send: Send, path: str) -> None:
        self._send, self._path = send, path
        self.has_started = False
        self._is_in_event = False

    async def start(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        if not self.has_started:
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
            self.has_started = True

    async def write(self, data: bytes, is_last: bool = False) -> None:
        self._is_in_event = not data.endswith(b"\n\n")
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def send_json(self, status: int, content: object) -> None:
        await self.start(status, [(b"content-type", b"application/json")])
        await self.write(json.dumps(content).encode(), is_last=True)

    async def keep_alive(self) -> None:
        """Start the response as a stream, and fill it until this is cancelled."""
        ping = b'event: ping\ndata: {"type": "ping"}\n\n'
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await self.start(
                HTTPStatus.OK, [(b"content-type", b"text/event-stream; charset=utf-8")]
            )
            await self.write(ping if self._path == _MESSAGES else b": keep-alive\n\n")

    async def refuse(self, refusal: Refusal) -> None:
        content = refusal.as_json(self._path)
        if self.has_started:
            await self.end_with_error(refusal.status, json.dumps(content).encode())
        else:
            await self.send_json(refusal.status, content)

    async def end_with_error(self, status: int, body: bytes) -> None:
        """End a stream with an error, given as the status and the body of a plain response."""
        try:
            data = json.loads(body)
            message = data["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = body.decode(errors="replace")
            data = Refusal(status, "refused", message).as_json(self._path)
        name, end = "", "data: [DONE]\n\n"
        if self._path == _MESSAGES:
            name, end, data = "event: error\n", "", data | {"type": "error"}
        elif self._path.startswith(_RESPONSES):
            error = {"code": "server_error" if status >= 500 else "invalid_prompt"}
            response: dict[str, object] = {"object": "response", "status": "failed", "output": []}
            response |= {"error": error | {"message": message}}
            name, end = "event: response.failed\n", ""
            data = {"type": "response.failed", "response": response}
        start = "\n\n" if self._is_in_event else ""
        await self.write(f"{start}{name}data: {json.dumps(data)}\n\n{end}".encode(), is_last=True)
