"""ASGI middleware for `idle_seconds`. It tells `IdleRelease` which requests need the engine.

A request counts from when its route reads the body. One that has a wrong API key, an unknown path
or too large a body never gets that far.
"""

import asyncio
from argparse import Namespace
from contextlib import ExitStack, suppress
from http import HTTPStatus

from fastapi import FastAPI, HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.anthropic.protocol import translate_error_type
from vllm.v1.engine.exceptions import EngineDeadError

from metal_plugin.options import IDLE, IDLE_WATCHED
from metal_plugin.platform.serving.idle_release import IdleRelease, Obstacle, State

# These routes read or change vLLM's own sleep and pause.
_CONTROLS = (
    *("/sleep", "/wake_up", "/is_sleeping", "/pause", "/resume", "/is_paused", "/health_generate"),
    *("/release_kv_cache_memory", "/checkpoint/prepare", "/checkpoint/restore", "/collective_rpc"),
)
# These take a body and do not run the model. Any other route that takes one is assumed to.
_WITHOUT_MODEL = (
    *("/tokenize", "/detokenize", "/count_tokens", "/render", "/derender"),
    *("_lora_adapter", "/adapters", "/abort_requests", "/start_profile"),
)


def watch_idleness(args: Namespace) -> None:
    """Add the middleware to a server that has `idle_seconds`, or refuse one that cannot run it."""
    if IDLE not in args.additional_config:
        return
    obstacles = {
        "--api-server-count above 1": (args.api_server_count or 1) > 1,
        "--headless": args.headless,
        "--grpc": getattr(args, "grpc", False),
        "VLLM_USE_RUST_FRONTEND": envs.VLLM_USE_RUST_FRONTEND,
    }
    for name, is_given in obstacles.items():
        if is_given:
            raise ValueError(f"{IDLE} does not work with {name}. Start without one of them.")
    args.middleware = [f"{__name__}.{Idle.__name__}", *args.middleware]  # The first is innermost.
    args.additional_config = args.additional_config | {IDLE_WATCHED: True}


class Idle:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            watching = self._start(scope["app"])
            try:
                return await self.app(scope, receive, send)
            finally:
                watching.cancel()
        path, is_post = scope["path"].rstrip("/"), scope.get("method") == "POST"
        if path.endswith(_CONTROLS):
            async with self._idle.control(changes=is_post):
                await self.app(scope, receive, send)
        elif is_post and not path.endswith(_WITHOUT_MODEL):
            await self._serve(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _start(self, app: FastAPI) -> asyncio.Task[None]:
        def has_background_work() -> bool:
            # Such a response has nothing in the engine while it calls a tool.
            responses = getattr(app.state, "openai_serving_responses", None)
            return bool(responses and responses.background_tasks)

        seconds = app.state.args.additional_config[IDLE]
        self._idle = IdleRelease(app.state.engine_client, seconds, has_background_work)
        # As a route under /v1, it is behind the API key.
        app.add_api_route("/v1/idle/release", self._release_now, methods=["POST"])
        return asyncio.create_task(self._idle.watch())

    async def _release_now(self) -> JSONResponse:
        """Free the memory without waiting for `idle_seconds`, unless the server is busy."""
        await asyncio.shield(self._idle.release())
        is_released = self._idle.state is State.RELEASED
        status = HTTPStatus.OK if is_released else HTTPStatus.CONFLICT
        return JSONResponse({"state": self._idle.state}, status)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_counted = False
        obstacle: Obstacle | None = None

        async def receive_admitted() -> Message:
            nonlocal is_counted, obstacle
            message = await receive()
            if message.get("body") and not is_counted:
                is_counted = True
                stack.enter_context(self._idle.request())
                with suppress(EngineDeadError):  # The route reports that.
                    obstacle = await self._idle.admit()
                if obstacle:
                    raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, obstacle.message)
            return message

        async def send_with_code(message: Message) -> None:
            if obstacle is None:
                await send(message)
            elif message["type"] == "http.response.start":
                response = _unavailable(obstacle, scope["path"])
                response.raw_headers += [
                    h for h in message["headers"] if not h[0].startswith(b"content-")
                ]
                await response(scope, receive, send)

        with ExitStack() as stack:
            await self.app(scope, receive_admitted, send_with_code)


def _unavailable(obstacle: Obstacle, path: str) -> JSONResponse:
    status = HTTPStatus.SERVICE_UNAVAILABLE
    error = {"message": obstacle.message, "code": obstacle.code}
    if path.endswith("/v1/messages"):
        error["type"] = translate_error_type(status)
        return JSONResponse({"type": "error", "error": error}, status)
    return JSONResponse({"error": error | {"type": "ServiceUnavailableError"}}, status)
