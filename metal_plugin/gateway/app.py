"""The front's HTTP application."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from metal_plugin.gateway import routes
from metal_plugin.gateway.bodies import body_limit, read_body, read_fields
from metal_plugin.gateway.catalog import Kind, Model, UnknownModel
from metal_plugin.gateway.command import adapter_names
from metal_plugin.gateway.fleet import Fleet
from metal_plugin.gateway.forwarding import Forwarding, until_disconnect
from metal_plugin.gateway.guard import Guard
from metal_plugin.gateway.replies import Refusal, Reply
from metal_plugin.gateway.status import model_cards, model_status, read_status

_STATIC = Path(__file__).with_name("static")
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_RESCAN_SECONDS = 1  # Requests make the front look at the disk no more often than this.


def build_app(fleet: Fleet, api_key: str | None, host: str) -> FastAPI:
    app, front = FastAPI(openapi_url=None), Front(fleet)
    endpoints = [
        *((path, "POST", front.forward) for path in (*routes.WITH_MODEL, *routes.WITHOUT_MODEL)),
        *((path, "GET", front.ask_child) for path in routes.ABOUT_A_CHILD),
        *((path, method, front.find_response) for path, method in routes.STORED_RESPONSES.items()),
        ("/gateway/load", "POST", front.load),
        ("/v1/idle/release", "POST", front.release),
    ]
    app.routes.extend(Route(path, Endpoint(each), methods=[m]) for path, m, each in endpoints)
    app.add_route("/gateway/status", front.status)
    app.add_route("/v1/models", front.models)
    app.add_route("/version", lambda request: JSONResponse({"version": version("vllm")}))
    app.add_route("/health", _health)
    app.add_route("/ping", _health, ["GET", "POST"])
    app.add_route("/", _page)
    app.add_route("/static/{name}", _page)
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(Guard, api_key=api_key, host=host)
    return app


class Endpoint:
    """A route that may take long. It reads the body, and ends when the client disconnects."""

    def __init__(self, handle: Callable[[Request, bytes, Reply], Awaitable[None]]) -> None:
        self._handle, self._limit = handle, body_limit()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply = Request(scope, receive), Reply(send, scope["path"])
        try:
            body = await read_body(request, self._limit)
            async with until_disconnect(receive):
                await self._handle(request, body, reply)
        except Refusal as refusal:
            await reply.refuse(refusal)
        except ClientDisconnect:
            pass


class Front:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._catalog, self._limit = fleet, fleet.catalog, body_limit()
        self._started = int(time.time())
        self._scanned_at, self._scanning = time.monotonic(), asyncio.Lock()

    async def forward(self, request: Request, body: bytes, reply: Reply) -> None:
        fields, path = await read_fields(request, body, self._limit), request.scope["path"]
        model = await self._find(fields.model, routes.WITH_MODEL.get(path, Kind.CHAT))
        is_stream = fields.stream is True and path in routes.STREAMING
        await Forwarding(request, body, reply).run(
            self._fleet, self._fleet.slot(model), is_stream, path in routes.WITH_MODEL
        )

    async def ask_child(self, request: Request, body: bytes, reply: Reply) -> None:
        slot = self._fleet.slot(await self._find(request.query_params.get("model")))
        if not await Forwarding(request, body, reply).offer(slot):
            message = f"{slot.model.id} is not running, or has no {request.url.path}."
            raise Refusal(HTTPStatus.NOT_FOUND, "model_not_running", message)

    async def find_response(self, request: Request, body: bytes, reply: Reply) -> None:
        for slot in list(self._fleet.slots.values()):
            if await Forwarding(request, body, reply).offer(slot):
                return
        raise Refusal(HTTPStatus.NOT_FOUND, "not_found", "No running model has this response.")

    async def load(self, request: Request, body: bytes, reply: Reply) -> None:
        fields = await read_fields(request, body, self._limit)
        await self._fleet.load(slot := self._fleet.slot(await self._find(fields.model)))
        await reply.send_json(HTTPStatus.OK, model_status(slot))

    async def release(self, request: Request, body: bytes, reply: Reply) -> None:
        slots = list(self._fleet.slots.values())
        if name := (await read_fields(request, body, self._limit)).model:
            slots = [self._fleet.slot(await self._find(name))]
        await asyncio.gather(*map(self._fleet.release, slots))
        if any(slot.held for slot in slots):
            await reply.send_json(HTTPStatus.CONFLICT, {"state": "awake"})
        else:
            await reply.send_json(HTTPStatus.OK, {"state": "released"})

    async def status(self, request: Request) -> Response:
        return Response(json.dumps(await read_status(self._fleet)), media_type="application/json")

    async def models(self, request: Request) -> Response:
        await self._rescan()
        cards = {"object": "list", "data": model_cards(self._fleet, self._started)}
        return Response(json.dumps(cards), media_type="application/json")

    async def _find(self, name: str | None, kind: Kind = Kind.CHAT) -> Model:
        with suppress(UnknownModel):
            return self._get(name, kind)
        await self._rescan()
        try:
            return self._get(name, kind)
        except UnknownModel as error:
            if name:
                raise Refusal(HTTPStatus.NOT_FOUND, "model_not_found", str(error)) from None
            raise Refusal(HTTPStatus.BAD_REQUEST, "model_required", str(error)) from None

    def _get(self, name: str | None, kind: Kind) -> Model:
        models = self._catalog.models.values()
        if not name and kind is not Kind.CHAT:
            of_kind = [model for model in models if model.kind is kind]
            if len(of_kind) == 1:
                return of_kind[0]
        try:
            return self._catalog.get(name)
        except UnknownModel:
            for model in models:
                if name in adapter_names(model):
                    return model
            raise

    async def _rescan(self) -> None:
        async with self._scanning:
            if time.monotonic() > self._scanned_at + _RESCAN_SECONDS:
                await asyncio.to_thread(self._catalog.scan)
                self._scanned_at = time.monotonic()


async def _health(request: Request) -> Response:
    return Response()


def _page(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    for file in _STATIC.glob("*"):
        if file.name == name:
            return FileResponse(file, headers=_PAGE_HEADERS)
    raise HTTPException(HTTPStatus.NOT_FOUND)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"`metal-plugin serve` has no route {request.method} {path}."
    return Refusal(error.status_code, "no_route", message).as_response(path)
