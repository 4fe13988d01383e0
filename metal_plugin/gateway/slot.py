"""What the front knows of one model: its child, its requests and its memory."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from time import monotonic
from typing import NamedTuple

from metal_plugin.gateway.catalog import Kind, Model
from metal_plugin.gateway.child import Child

# A model that has just got its memory takes new requests for this long, whoever waits for it.
TURN_SECONDS = 5.0
_LOADING_FACTOR = 1.1  # Until it has a plan, a child counts as this many times its weights.


class State(StrEnum):
    STOPPED = "stopped"
    WAITING = "waiting"  # Requests wait for other models to make room.
    LOADING = "loading"
    READY = "ready"
    ASLEEP = "asleep"  # The child runs, but has released its memory.
    STOPPING = "stopping"
    FAILED = "failed"


class PlanRequest(NamedTuple):
    """A loading child's request for the memory of its plan."""

    least: int  # The smallest plan that has the same context.
    wanted: int
    granted: asyncio.Future[int]


@dataclass(eq=False)
class Slot:
    model: Model
    child: Child | None = None
    error: str | None = None  # Why the last child failed, until the next one starts.
    max_model_len: int | None = None
    counters: Counter[str] = field(default_factory=Counter)  # Those of the children that ended.

    held: int = 0  # The bytes that are set aside for it now.
    planned: int = 0  # The bytes that its child was granted, and takes again when it wakes.
    loaded: int = 0  # The bytes of weights that a loading child has read.
    plan_request: PlanRequest | None = None
    least: int = 0  # Its smallest plan, once a child has worked that out.
    has_claimed: bool = False  # Whether its child's claim shows when that sleeps.

    waiters: list[asyncio.Future[Child]] = field(default_factory=list)
    num_running: int = 0
    wanted_at: float = 0.0  # Its place in the queue for memory.
    last_used: float = 0.0
    changed_at: float = 0.0  # When it last became ready, woke or fell asleep.
    is_draining: bool = False  # Another model needs its memory.
    is_releasing: bool = False
    is_stale: bool = False  # Its child cannot wake, and must start again.

    @property
    def is_chat(self) -> bool:
        return self.model.kind is Kind.CHAT

    @property
    def is_up(self) -> bool:
        """Whether its child answers, awake or asleep."""
        return self.child is not None and self.child.is_ready and not self.child.is_ending

    @property
    def is_asleep(self) -> bool:
        return self.is_up and not self.held

    @property
    def is_awake(self) -> bool:
        return self.is_up and bool(self.held) and not self.is_releasing

    @property
    def is_leaving(self) -> bool:
        """Whether the memory that it holds is already on its way back."""
        return self.is_releasing or (self.child is not None and self.child.is_ending)

    @property
    def is_busy(self) -> bool:
        return bool(self.num_running or self.waiters or not self.is_up)

    @property
    def admits(self) -> bool:
        """Whether a request that runs the model may go to the child now."""
        has_turn = not self.is_draining or monotonic() < self.changed_at + TURN_SECONDS
        return self.is_awake and has_turn and not self.is_stale

    @property
    def need(self) -> int:
        """The bytes that it must hold before it can go on, or 0 if it does not wait for memory."""
        if self.child is None:
            return int(_LOADING_FACTOR * self.model.size) + 1 if self.waiters else 0
        if self.plan_request and not self.child.is_ending:
            return self.plan_request.least
        return self.planned if self.is_asleep and self.waiters and not self.is_stale else 0

    @property
    def state(self) -> State:
        if self.need:
            return State.WAITING
        if self.child is None:
            return State.FAILED if self.error else State.STOPPED
        if self.child.is_ending:
            return State.STOPPING
        if not self.child.is_ready:
            return State.LOADING
        return State.READY if self.held else State.ASLEEP
