"""Frees an idle engine's memory, and takes it back for the next request.

The release does not use vLLM's sleep. It pauses the scheduler only while the caches are emptied,
so to vLLM a released engine is awake, and its own sleep and pause work as they always do.
"""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from enum import StrEnum
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from prometheus_client import Gauge

from metal_plugin.log import logger, one_line
from metal_plugin.memory.pressure import is_short

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

# Under memory pressure, this much idleness is enough. A release empties the prefix cache, so it
# should not come between an agent's turns.
PRESSED_SECONDS = 30.0
_MAX_TICK, _POLL_SECONDS = 1.0, 0.01


class State(StrEnum):
    AWAKE = "awake"  # So is an engine in vLLM's own sleep, which is not ours to end.
    RELEASING = "releasing"
    RELEASED = "released"
    WAKING = "waking"


class Obstacle(NamedTuple):
    """Why a released engine cannot wake."""

    code: str
    message: str


@functools.cache
def _gauge() -> Gauge:
    """Return the state's gauge. It is made once, since Prometheus refuses a name twice."""
    return Gauge("metal_idle_state", "1 for the state that idle release is in", ["state"])


class IdleRelease:
    def __init__(
        self, engine: "AsyncLLM", seconds: float, has_background_work: Callable[[], bool]
    ) -> None:
        self._engine, self._seconds = engine, seconds
        self._has_background_work = has_background_work
        self._lock = asyncio.Lock()  # A release holds it, and so does the start of a waking.
        self._num_requests = self._num_readers = 0
        self._last_busy = monotonic()
        self._waking: asyncio.Task[None] | None = None  # The loop holds its tasks only weakly.
        self._enter(State.AWAKE)

    @contextmanager
    def request(self) -> Iterator[None]:
        """Count the server as busy for the length of the block, which should start with `admit`."""
        self._num_requests += 1
        try:
            yield
        finally:
            self._num_requests -= 1
            self._last_busy = monotonic()

    async def admit(self) -> Obstacle | None:
        """Return None once a request may go to the engine, or else why it may not.

        This does not wait for the weights. The request queues behind them in the engine, so its
        stream has started by then, and gets keep-alives.
        """
        if self.state in (State.AWAKE, State.WAKING):
            return None
        return await asyncio.shield(self._start_waking())

    @asynccontextmanager
    async def control(self, changes: bool) -> AsyncIterator[None]:
        """Keep a release's pause apart from a call that reads or `changes` vLLM's own.

        One that changes it counts as a request. A release waits for one that only reads it.
        """
        with self.request() if changes else nullcontext():
            async with self._lock:
                self._num_readers += not changes
            try:
                yield
            finally:
                self._num_readers -= not changes

    async def watch(self) -> None:
        """Release whenever the server has been idle for long enough, until the engine ends."""
        while not self._engine.errored:
            await asyncio.sleep(min(_MAX_TICK, self._seconds / 4))
            try:
                await self._tick()
            except Exception as error:  # vLLM reports each failure in the engine as this class.
                self._last_busy = monotonic()
                if not self._engine.errored:
                    logger.warning("Could not release the idle memory: %s", one_line(error))

    async def release(self) -> None:
        """Free the engine's memory now, unless it is busy, or paused or asleep by vLLM's means."""
        async with self._lock:
            while self._num_readers and not self._is_busy():
                await asyncio.sleep(_POLL_SECONDS)
            if self.state is not State.AWAKE or self._is_busy():
                return
            self._enter(State.RELEASING)
            try:
                if await self._engine.is_sleeping():
                    self._last_busy = monotonic()
                else:
                    await self._release_while_paused()
            finally:
                await self._read_state()

    async def _tick(self) -> None:
        idle_for = monotonic() - self._last_busy
        if self.state is State.RELEASED:  # vLLM's own calls can wake the worker too.
            async with self._lock:
                if self.state is State.RELEASED:
                    await self._read_state()
        elif self._is_busy():
            self._last_busy = monotonic()
        elif idle_for >= self._seconds or (idle_for >= PRESSED_SECONDS and is_short()):
            await self.release()

    def _is_busy(self) -> bool:
        in_engine = self._engine.get_num_unfinished_requests()
        return bool(self._num_requests or in_engine or self._has_background_work())

    async def _release_while_paused(self) -> None:
        engine = self._engine
        # This mode aborts nothing, and returns once the steps in flight have ended.
        await engine.pause_generation(mode="keep", clear_cache=False)
        try:
            # A request that has come meanwhile keeps its cache. The connector's is on the disk.
            if not self._is_busy() and await engine.reset_prefix_cache(reset_connector=False):
                await engine.reset_mm_cache()
                await engine.reset_encoder_cache()
                await self._call("release_memory")
        finally:
            await engine.resume_generation()

    async def _start_waking(self) -> Obstacle | None:
        async with self._lock:
            if self.state is not State.RELEASED or await self._engine.is_sleeping():
                return None
            if obstacle := await self._call("reserve_memory"):
                return Obstacle(*obstacle)
            self._enter(State.WAKING)
            self._waking = asyncio.create_task(self._wake())
            return None

    async def _wake(self) -> None:
        try:
            await self._call("restore_memory")
        except Exception as error:
            logger.error("Could not wake: %s", one_line(error))
            self._enter(State.RELEASED)
        else:
            self._enter(State.AWAKE)

    async def _read_state(self) -> None:
        """Take the worker's word for the state. One that cannot say is left to vLLM, as awake."""
        is_released = False
        try:
            is_released = await self._call("is_released")
        finally:
            if not is_released and self.state is State.RELEASED:
                self._last_busy = monotonic()
            self._enter(State.RELEASED if is_released else State.AWAKE)

    async def _call(self, method: str) -> Any:
        return (await self._engine.collective_rpc(method))[0]

    def _enter(self, state: State) -> None:
        self.state = state
        for other in State:
            _gauge().labels(other).set(other is state)
