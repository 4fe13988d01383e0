"""ASGI middleware that adds to /metrics, and ends the server with its engine."""

import asyncio
import atexit
import contextlib
import functools
import os
from typing import TYPE_CHECKING

from prometheus_client import Gauge
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.loggers import PrometheusStatLogger

from metal_plugin.errors import NOT_FINITE

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

# The engine reports its memory only between steps. If that takes longer than this, /metrics
# answers with the previous values.
_WAIT_SECONDS = 1


@functools.cache
def _gauge() -> Gauge:
    """Return the memory gauge. It is made once, since Prometheus refuses a name twice."""
    text = "MLX's memory: active, cached, peak or wired"
    return Gauge("metal_memory_bytes", text, ["kind", "rank"])


class Vitals:
    """Refreshes the memory gauge on each request for /metrics, and watches over shutdown."""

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
                # The server therefore waits only a second for open connections.
                server.config.timeout_graceful_shutdown = 1
            if message["type"] == "lifespan.shutdown" and _has_crashed(engine):
                # vLLM would exit with status 0, and a supervisor would not restart the server.
                atexit.register(os._exit, 1)
            return message

        if scope["type"] == "lifespan":
            return await self.app(scope, receive_lifespan, send)
        if engine is not None and scope["path"].rstrip("/").endswith("/metrics"):
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(_read_memory(engine))
            await asyncio.wait([self._reading], timeout=_WAIT_SECONDS)
        if engine is not None and envs.VLLM_COMPUTE_NANS_IN_LOGITS:
            send = functools.partial(_count_corrupted, engine, send)
        try:
            await self.app(scope, receive, send)
        except asyncio.CancelledError:
            # Shutdown cancels the requests that are still open, which needs no traceback.
            if server is None or not server.should_exit:
                raise


async def _count_corrupted(engine: "AsyncLLM", send: Send, message: Message) -> None:
    """Send a message, and count it in vLLM's metric if it reports logits that are not finite.

    vLLM leaves a request out of its statistics if the engine has given a cause for its failure.
    """
    if NOT_FINITE.message.encode() in bytes(message.get("body", b"")) and engine.logger_manager:
        for stat_logger in engine.logger_manager.stat_loggers:
            if isinstance(stat_logger, PrometheusStatLogger):
                next(iter(stat_logger.counter_corrupted_requests.values())).inc()
    await send(message)


async def _read_memory(engine: "AsyncLLM") -> None:
    """Ask every worker for its memory statistics, and set the gauge to them."""
    with contextlib.suppress(EngineDeadError):
        for rank, stats in enumerate(await engine.collective_rpc("memory_stats")):
            for kind, size in stats.items():
                _gauge().labels(kind, rank).set(size)


def _has_crashed(engine: "AsyncLLM | None") -> bool:
    """Return whether the engine failed, as opposed to being asked to stop."""
    return engine is not None and engine.errored and not engine.engine_core.resources.stop_requested
