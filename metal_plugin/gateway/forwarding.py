"""Takes one request to its model's child, and the response back, byte for byte."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from http import HTTPStatus

import aiohttp
from starlette.requests import Request
from starlette.types import Receive
from yarl import URL

from metal_plugin.gateway.child import ORIGIN, Child
from metal_plugin.gateway.fleet import Fleet
from metal_plugin.gateway.replies import (
    FILES_CHANGED,
    NO_ROOM,
    Refusal,
    Reply,
    failed,
    shutting_down,
)
from metal_plugin.gateway.slot import Slot

_MAX_ATTEMPTS = 4
_CANNOT_WAKE = re.compile(rf'"code": ?"({NO_ROOM}|{FILES_CHANGED})"'.encode())
_ERROR_EVENT = re.compile(rb'"error": ?\{')  # A model's text has its quotes escaped.
# These belong to one connection, or are the front's own business.
_HOP_HEADERS = {b"connection", b"keep-alive", b"transfer-encoding", b"te", b"upgrade"}
_NOT_SENT = _HOP_HEADERS | {b"host", b"content-length", b"expect", b"authorization", b"x-api-key"}
_NOT_SENT |= {b"origin", b"cookie"}
_NOT_RETURNED = _HOP_HEADERS | {b"date", b"server"}


@asynccontextmanager
async def until_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Leave the block when the client disconnects. The request's body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise


class Forwarding:
    """One request on its way. Cancelling it closes the child's connection, and so aborts it."""

    def __init__(self, request: Request, body: bytes, reply: Reply) -> None:
        self._request, self._body, self._reply = request, body, reply
        self._has_tried = False

    async def run(self, fleet: Fleet, slot: Slot, is_stream: bool, runs_model: bool) -> None:
        """Wait for the model, and forward. Try again if the child could not begin the work."""
        for _ in range(_MAX_ATTEMPTS):
            with ExitStack() as busy:
                is_waiting = is_stream and not slot.admits
                alive = asyncio.create_task(self._reply.keep_alive()) if is_waiting else None
                try:
                    child = await (fleet.acquire(slot) if runs_model else fleet.load(slot))
                finally:
                    if alive:
                        alive.cancel()
                if runs_model:
                    busy.callback(fleet.finish, slot)
                if (obstacle := await self._attempt(fleet, slot, child, busy)) is None:
                    return
        raise failed(f"{slot.model.id} did not take the request: {obstacle}")

    async def offer(self, slot: Slot) -> bool:
        """Forward to a child that runs, and return False if there is none or it answers 404."""
        if not (slot.is_up and (child := slot.child)):
            return False
        try:
            async with await self._send_to(child) as response:
                if response.status != HTTPStatus.NOT_FOUND:
                    await self._relay(child, response)
                return response.status != HTTPStatus.NOT_FOUND
        except aiohttp.ClientError:
            raise await _broken_off(child) from None

    async def _send_to(self, child: Child) -> aiohttp.ClientResponse:
        scope = self._request.scope
        url = f"{ORIGIN}{scope['raw_path'].decode()}?{scope['query_string'].decode()}"
        response = await child.session.request(
            scope["method"],
            URL(url, encoded=True),
            headers=[
                (name.decode(), value.decode("latin-1"))
                for name, value in scope["headers"]
                if name not in _NOT_SENT
            ],
            data=self._body or None,
            allow_redirects=False,
        )
        child.responses.add(response)
        return response

    async def _relay(self, child: Child, response: aiohttp.ClientResponse) -> bytes | None:
        """Pass the response on, or return its body if that says that the child cannot wake."""
        reply, status = self._reply, response.status
        headers = [header for header in response.raw_headers if header[0] not in _NOT_RETURNED]
        # A child that is told to end aborts its requests, and reports each as a success.
        ended_well: list[bool] = []
        response.content.on_eof(lambda: ended_well.append(not child.is_ending))
        if response.content_type == "text/event-stream":
            await reply.start(status, headers)
            async for events in response.content.iter_any():
                if child.is_ending and not any(ended_well):
                    raise await _broken_off(child)
                if _ERROR_EVENT.search(events) and not await child.is_healthy():
                    raise await _broken_off(child)  # vLLM's own event does not give the cause.
                await reply.write(events)
            await reply.write(b"", is_last=True)
            return None
        body = await response.read()
        if status == HTTPStatus.SERVICE_UNAVAILABLE and _CANNOT_WAKE.search(body):
            return body
        has_failed = status >= HTTPStatus.INTERNAL_SERVER_ERROR and not await child.is_healthy()
        if has_failed or not any(ended_well):
            raise await _broken_off(child)
        if reply.has_started:
            await reply.end_with_error(status, body)
        else:
            await reply.start(status, headers)
            await reply.write(body, is_last=True)
        return None

    async def _attempt(self, fleet: Fleet, slot: Slot, child: Child, busy: ExitStack) -> str | None:
        """Return None once the request has been answered, or else what stood in its way."""
        if child.is_ending:
            return "its server has ended."
        response, is_first, self._has_tried = None, not self._has_tried, True
        try:
            async with await self._send_to(child) as response:
                if response.ok:  # The model is free before a slow client has read it all.
                    response.content.on_eof(busy.close)
                if body := await self._relay(child, response):
                    if not (is_first and await fleet.settle()):
                        slot.is_stale |= child is slot.child
                    return body.decode()
                return None
        except aiohttp.ClientError as error:
            is_healthy = await child.is_healthy()
            has_not_run = isinstance(error, aiohttp.ClientConnectorError) or child.was_stopped
            if response is None and (is_healthy or has_not_run):
                return repr(error)
            raise await _broken_off(child) from None


async def _broken_off(child: Child) -> Refusal:
    """Return the error for a request that its child has not answered in full."""
    if await child.is_healthy():
        return failed(f"{child.name} broke off its response. The server's log says why.")
    return shutting_down() if child.was_stopped else failed(await child.cause())
