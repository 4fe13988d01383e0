"""ASGI middleware that gives a refused stream its HTTP status, and an idle one keep-alives.

vLLM starts a stream with status 200 before the engine has validated the request, and reports a
refusal as the first event. Clients look at the status, so the start of the response is held back
until that first event shows whether the request was accepted.
"""

import asyncio
from time import monotonic

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from metal_plugin.platform.serving import events

HOLD_SECONDS = 2.0  # The status and the headers wait at most this long for the first event.


class Streams:
    """The middleware. Responses that are not event streams pass through unchanged."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        response = _Response(send, scope["path"], scope["app"].state.args.sse_keep_alive_interval)
        try:
            await self.app(scope, receive, response.send)
        except Exception as error:
            if not await response.finish(events.refusal_for(error)):
                raise
        else:
            await response.finish(None)
        finally:
            if response.timer:
                response.timer.cancel()


class _Response:
    """Wraps the ASGI `send` of one HTTP response. An `interval` of 0 turns keep-alives off."""

    def __init__(self, send: Send, path: str, interval: float) -> None:
        self._send, self._path, self._interval = send, path, interval
        self.timer: asyncio.Task[None] | None = None  # It stays None unless this is a stream.
        self._lock = asyncio.Lock()
        # The messages that are held back: the start of the response, and then any preamble.
        self._held: list[Message] = []
        self._last_event, self._last_time = b"", monotonic()
        self._ended = False

    async def send(self, message: Message) -> None:
        if self.timer is None:
            content_type = Headers(raw=list(message.get("headers", ()))).get("content-type", "")
            if not content_type.startswith("text/event-stream"):
                return await self._send(message)
            self._held = [message]
            self.timer = asyncio.create_task(self._keep_alive())
            return
        event = bytes(message.get("body", b""))
        async with self._lock:
            if self._held and events.is_preamble(event):
                self._held.append(message)
            elif self._held and (refusal := events.refusal_in(event)):
                await self._refuse(refusal)
            elif not self._ended:
                await self._release()
                await self._forward(message)

    async def finish(self, refusal: events.Refusal | None) -> bool:
        """End the response, and return whether `refusal` was sent in place of the stream.

        A refusal can be sent only while the start of the response is still held back.
        """
        async with self._lock:
            if self._held and refusal:
                await self._refuse(refusal)
                return True
            await self._release()
            return False

    async def _keep_alive(self) -> None:
        """Stop holding the response back after a while, and then fill each idle interval."""
        await asyncio.sleep(min(HOLD_SECONDS, self._interval or HOLD_SECONDS))
        async with self._lock:
            await self._release()
        while self._interval and not self._ended:
            await asyncio.sleep(self._last_time + self._interval - monotonic())
            async with self._lock:
                if not self._ended and monotonic() >= self._last_time + self._interval:
                    await self._forward(
                        _body_message(events.keep_alive(self._path, self._last_event))
                    )

    async def _release(self) -> None:
        """Send the messages that were held back."""
        while self._held:
            await self._forward(self._held.pop(0))

    async def _forward(self, message: Message) -> None:
        if message["type"] == "http.response.body":
            self._last_event = bytes(message.get("body", b""))
            self._ended = not message.get("more_body")
        await self._send(message)
        self._last_time = monotonic()

    async def _refuse(self, refusal: events.Refusal) -> None:
        """Send a JSON error in place of the stream, with the stream's other headers."""
        start, self._held = {**self._held[0], "status": refusal.status}, []
        MutableHeaders(scope=start).update(
            {"content-type": "application/json", "content-length": str(len(refusal.body))}
        )
        await self._forward(start)
        await self._forward(_body_message(refusal.body, more=False))


def _body_message(data: bytes, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
