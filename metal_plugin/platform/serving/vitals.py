"""ASGI middleware: MLX's memory on /metrics, and a server that ends when its engine does."""

import asyncio
import atexit
import contextlib
import functools
import os
from typing import Any

from prometheus_client import Gauge
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.v1.engine.exceptions import EngineDeadError

_WAIT_SECONDS = 1  # The engine answers between steps. Past this, the last figures stand.


@functools.cache
def _gauge() -> Gauge:
    text = "MLX's memory: active, cached, peak or wired"
    return Gauge("metal_memory_bytes", text, ["kind", "rank"])


class Vitals:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._reading: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine = getattr(scope["app"].state, "engine_client", None)
        server = getattr(scope["app"].state, "server", None)

        async def receive_lifespan() -> Message:
            message = await receive()
            if server is not None:
                # vLLM stops the engine first, so a stream that is still open would never end.
                server.config.timeout_graceful_shutdown = 1
            if message["type"] == "lifespan.shutdown" and _died(engine):
                # vLLM would exit with 0, and a supervisor would leave the server down.
                atexit.register(os._exit, 1)
            return message

        if scope["type"] == "lifespan":
            return await self.app(scope, receive_lifespan, send)
        if engine is not None and scope["path"].rstrip("/").endswith("/metrics"):
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(_read_memory(engine))
            await asyncio.wait([self._reading], timeout=_WAIT_SECONDS)
        try:
            await self.app(scope, receive, send)
        except asyncio.CancelledError:
            if server is None or not server.should_exit:
                raise


async def _read_memory(engine: Any) -> None:
    with contextlib.suppress(EngineDeadError):
        for rank, stats in enumerate(await engine.collective_rpc("memory_stats")):
            for kind, size in stats.items():
                _gauge().labels(kind, rank).set(size)


def _died(engine: Any) -> bool:
    return engine is not None and engine.errored and not engine.engine_core.resources.stop_requested
