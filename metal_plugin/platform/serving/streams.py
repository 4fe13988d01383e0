"""ASGI middleware: a refused stream gets its real HTTP status, and an idle one keep-alives."""

import asyncio
from time import monotonic

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from metal_plugin.platform.serving import events

HOLD_SECONDS = 2.0  # the longest that the response head waits for a first event


class Streams:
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
    def __init__(self, send: Send, path: str, interval: float) -> None:
        self._send, self._path, self._interval = send, path, interval
        self.timer: asyncio.Task[None] | None = None  # Only an event stream has one.
        self._lock = asyncio.Lock()
        self._held: list[Message] = []
        self._last_event, self._last_time = b"", monotonic()
        self._ended = False

    async def send(self, message: Message) -> None:
        if self.timer is None:
            kind = Headers(raw=list(message.get("headers", ()))).get("content-type", "")
            if not kind.startswith("text/event-stream"):
                return await self._send(message)
            self._held = [message]
            self.timer = asyncio.create_task(self._keep_alive())
            return
        event = bytes(message.get("body", b""))
        async with self._lock:
            if self._held and events.is_preamble(event):
                self._held.append(message)
            elif self._held and (refusal := events.refusal_in(event)):
                await self._refuse(*refusal)
            elif not self._ended:
                await self._release()
                await self._forward(message)

    async def finish(self, refusal: events.Refusal | None) -> bool:
        """Whether the refusal came in time to be the response."""
        async with self._lock:
            if self._held and refusal:
                await self._refuse(*refusal)
                return True
            await self._release()
            return False

    async def _keep_alive(self) -> None:
        await asyncio.sleep(min(HOLD_SECONDS, self._interval or HOLD_SECONDS))
        async with self._lock:
            await self._release()
        while self._interval and not self._ended:
            await asyncio.sleep(self._last_time + self._interval - monotonic())
            async with self._lock:
                if not self._ended and monotonic() >= self._last_time + self._interval:
                    await self._forward(_body(events.keep_alive(self._path, self._last_event)))

    async def _release(self) -> None:
        while self._held:
            await self._forward(self._held.pop(0))

    async def _forward(self, message: Message) -> None:
        if message["type"] == "http.response.body":
            self._last_event = bytes(message.get("body", b""))
            self._ended = not message.get("more_body")
        await self._send(message)
        self._last_time = monotonic()

    async def _refuse(self, status: int, body: bytes) -> None:
        head, self._held = {**self._held[0], "status": status}, []
        MutableHeaders(scope=head).update(
            {"content-type": "application/json", "content-length": str(len(body))}
        )
        await self._forward(head)
        await self._forward(_body(body, more=False))


def _body(data: bytes, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
