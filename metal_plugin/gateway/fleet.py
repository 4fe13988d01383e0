"""Starts, wakes, releases and ends the children, so that every request gets its turn.

Models queue for memory in the order in which they were asked for. `_schedule` makes every decision,
from the slots alone and without waiting, and runs again after each change.
"""

import asyncio
import functools
import logging
import math
import os
from collections.abc import Coroutine
from contextlib import suppress
from http import HTTPStatus
from time import monotonic

from metal_plugin.gateway.catalog import Catalog, Model
from metal_plugin.gateway.child import UNREACHABLE, Child
from metal_plugin.gateway.command import Settings, serve_command
from metal_plugin.gateway.replies import NO_ROOM, Refusal, failed, shutting_down
from metal_plugin.gateway.room import Room
from metal_plugin.gateway.slot import PlanRequest, Slot, State
from metal_plugin.memory.ledger import Claim, claims_folder, read_claims
from metal_plugin.memory.system import free_memory, gib

logger = logging.getLogger(__name__)

_SLEEP_FACTOR = 6  # A child ends once it has slept for this many times --idle-seconds.
_MAX_ASLEEP = 4  # A sleeping child still holds its Python processes.
SETTLING_SECONDS = 2.0  # The system may take this long to count released buffers as free memory.
HUNG_SECONDS = 900.0  # A start fails if it logs nothing for this long.
_RETRY_SECONDS = 0.2  # A child that is still aborting a request is asked to release this often.


class Fleet:
    def __init__(self, catalog: Catalog, settings: Settings, working_set: int) -> None:
        self.catalog, self._settings, self._working_set = catalog, settings, working_set
        self._budget = int((settings.gpu_memory_utilization or 1) * working_set)
        self.slots: dict[str, Slot] = {}  # Only the models that have been asked for have one.
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self._freed_at = -math.inf

    def slot(self, model: Model) -> Slot:
        if (slot := self.slots.get(model.id)) is None:
            slot = self.slots[model.id] = Slot(model)
        elif slot.child is None and model != slot.model:  # A newer download has another folder.
            slot.model, slot.least = model, 0
        return slot

    async def acquire(self, slot: Slot) -> Child:
        """Wait until the model can take a request. It is then busy until `finish` is called."""
        if self._is_closed:
            raise shutting_down()
        if slot.admits:
            return self._admit(slot)
        if refusal := self._over_budget(slot):
            raise refusal
        if not slot.waiters and (slot.child is None or slot.child.is_ready):
            slot.wanted_at = monotonic()
        slot.waiters.append(admitted := asyncio.get_running_loop().create_future())
        self._schedule()
        try:
            return await asyncio.shield(admitted)
        except asyncio.CancelledError:
            if not admitted.done():
                slot.waiters.remove(admitted)
                self._schedule()
            elif not admitted.exception():
                self.finish(slot)
            raise

    def finish(self, slot: Slot) -> None:
        slot.num_running -= 1
        slot.last_used = monotonic()
        self._schedule()

    async def load(self, slot: Slot) -> Child:
        """Return the model's child, which may be asleep. Start it if there is none."""
        slot.last_used = monotonic()
        if slot.is_up and slot.child:
            return slot.child
        child = await self.acquire(slot)
        self.finish(slot)
        return child

    async def release(self, slot: Slot) -> None:
        """Free the model's memory, unless it is busy."""
        if slot.is_awake and not slot.is_busy:
            slot.is_releasing = True
            await asyncio.shield(self._spawn(self._release(slot)))

    async def settle(self) -> bool:
        """Wait until memory that was just released counts as free, and return whether any was."""
        if (seconds := self._freed_at + SETTLING_SECONDS - monotonic()) > 0:
            await asyncio.sleep(seconds)
        return seconds > 0

    async def watch(self) -> None:
        """Follow the children's own idle release, and end those that have slept long."""
        while not self._is_closed:
            await asyncio.sleep(min(1, self._settings.idle_seconds))
            if any(slot.child for slot in self.slots.values()):
                self._read_claims()
                self._end_sleepers()
                self._end_hung_starts()
                self._schedule()

    async def close(self) -> None:
        self._is_closed = True
        for slot in self.slots.values():
            _refuse_waiters(slot, shutting_down())
            if slot.child:
                slot.child.stop()
        await asyncio.gather(*self._tasks)

    def memory_status(self) -> dict[str, int]:
        others = sum(claim.total for claim in self._read_claims()[1])
        return {"total": self._working_set, "budget": self._budget, "others": others}

    def _read_room(self) -> Room:
        ours, others = self._read_claims()
        free = self._budget  # As in vLLM, the flag holds whatever is free.
        if self._settings.gpu_memory_utilization is None:
            free = free_memory() - sum(claim.total for claim in others if not claim.is_allocated)
            for slot in self.slots.values():
                claim = ours.get(slot)
                free += claim.total if claim and claim.is_allocated else slot.loaded
        return Room(self._working_set, self._budget, sum(claim.total for claim in others), free)

    # Decisions

    def _schedule(self) -> None:
        leavers = self._serve_queue() if any(slot.need for slot in self.slots.values()) else set()
        for slot in self.slots.values():
            slot.is_draining = slot in leavers
            while slot.waiters and slot.admits:
                slot.waiters.pop(0).set_result(self._admit(slot))
            if slot.child is None or slot.num_running:
                continue
            # A child that waits for its grant has no way to give its weights back but to end.
            if slot.is_stale or (slot.is_draining and slot.plan_request):
                slot.child.stop()
            elif slot.is_draining and slot.is_awake:
                logger.info("%s makes room for another model.", slot.model.id)
                slot.is_releasing = True
                self._spawn(self._release(slot))

    def _serve_queue(self) -> set[Slot]:
        """Give memory to the models that can have it now, and return those that must make room.

        A model passes an earlier one only if both will fit, so it never delays that one.
        """
        room, slots = self._read_room(), self.slots.values()
        held_now = {slot: slot.held for slot in slots if slot.held}
        held_soon = {slot: size for slot, size in held_now.items() if not slot.is_leaving}
        # One that has begun to drain goes on, or two busy models could take turns at it for ever.
        candidates = sorted(held_soon, key=lambda s: (s.is_busy, not s.is_draining, s.last_used))
        leavers: set[Slot] = set()
        for slot in sorted((slot for slot in slots if slot.need), key=lambda s: s.wanted_at):
            if slot in leavers or self._waits_for_a_start(slot):
                continue
            candidates = [other for other in candidates if other in held_soon and other is not slot]
            leaving = room.choose_leavers(held_soon | {slot: slot.need}, candidates)
            if leaving is None:
                continue
            leavers.update(leaving)
            held_soon = {s: size for s, size in held_soon.items() if s not in leavers}
            held_soon[slot] = slot.need
            if not leaving and room.fits(held_now | {slot: slot.need}):
                self._give_memory(slot, room.spare(held_now | held_soon, self._reserve(room)))
                held_now[slot] = held_soon[slot] = slot.held
        return leavers

    def _over_budget(self, slot: Slot) -> Refusal | None:
        """Refuse a model that cannot fit even alone, before any other makes room for it."""
        model = slot.model
        may_shrink = any(flag.startswith(("--dtype", "--quantization")) for flag in model.flags)
        if (least := slot.least or (0 if may_shrink else model.size)) <= self._budget:
            return None
        fix = "Choose a smaller model or a lower-bit quantization."
        if self._settings.gpu_memory_utilization:
            fix = "Raise --gpu-memory-utilization, or choose a smaller model or --max-model-len."
        slot.error = (
            f"{model.id} needs {gib(least)}, and the models have {gib(self._budget)}. {fix}"
        )
        return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, NO_ROOM, slot.error)

    def _waits_for_a_start(self, slot: Slot) -> bool:
        """Chat models start one at a time, since the first one's plan may leave no room."""
        is_starting = any(
            s.is_chat and s.child and s.waiters and not s.planned for s in self.slots.values()
        )
        return slot.is_chat and slot.child is None and is_starting

    def _give_memory(self, slot: Slot, spare: int) -> None:
        slot.held, slot.changed_at = slot.need, monotonic()
        if request := slot.plan_request:
            granted = min(request.wanted, request.least + spare) if slot.is_chat else request.wanted
            slot.held, slot.planned, slot.plan_request = granted, granted, None
            request.granted.set_result(granted)
        elif slot.child is None:
            answer = functools.partial(self._answer, slot)
            on_change = functools.partial(self._notice_change, slot)
            slot.child, slot.error = Child(slot.model.id, answer, on_change), None
            self._spawn(self._run(slot, slot.child))

    def _admit(self, slot: Slot) -> Child:
        assert slot.child
        slot.num_running += 1
        slot.last_used = monotonic()
        return slot.child

    def _reserve(self, room: Room) -> int:
        return room.reserve(self.catalog.models.values(), bool(self.catalog.named))

    def _end_sleepers(self) -> None:
        sleepers = [slot for slot in self.slots.values() if slot.is_asleep and not slot.waiters]
        for rank, slot in enumerate(sorted(sleepers, key=lambda slot: -slot.last_used)):
            slept = monotonic() - max(slot.last_used, slot.changed_at)
            if rank >= _MAX_ASLEEP or slept > _SLEEP_FACTOR * self._settings.idle_seconds:
                assert slot.child
                self._spawn(_stop_after_counting(slot, slot.child))

    def _end_hung_starts(self) -> None:
        for slot in self.slots.values():
            if (
                (child := slot.child)
                and slot.state is State.LOADING
                and monotonic() > max(child.logged_at, slot.changed_at) + HUNG_SECONDS
            ):
                child.give_up(
                    f"It made no progress for {HUNG_SECONDS:g} seconds. Check its drive, and "
                    "whether macOS is asking for a permission."
                )

    # What the children do

    async def _run(self, slot: Slot, child: Child) -> None:
        logger.info("Starting %s.", slot.model.id)
        await asyncio.to_thread(self.catalog.scan)  # Its files may have moved to a new snapshot.
        slot.model = self.catalog.models.get(slot.model.id, slot.model)
        await child.run(serve_command(slot.model, self._settings))
        if not child.was_stopped:
            slot.error = await child.cause()
            logger.error("%s", slot.error)
            if not child.is_ready:
                _refuse_waiters(slot, failed(slot.error))
        if slot.plan_request:
            slot.plan_request.granted.cancel()
        slot.counters += child.counters
        slot.child = slot.plan_request = None
        slot.held = slot.planned = slot.loaded = 0
        slot.is_stale = slot.has_claimed = False
        self._schedule()

    def _notice_change(self, slot: Slot) -> None:
        if slot.is_up and slot.child:
            logger.info("%s is ready, with %s.", slot.model.id, gib(slot.held))
            context, before = slot.child.max_model_len or 0, slot.max_model_len or 0
            if context < before:
                logger.warning(
                    "%s now has a context of %d tokens, down from %d. Start its agents again, or "
                    "fix it with --max-model-len in the config file.",
                    *(slot.model.id, context, before),
                )
            slot.max_model_len, slot.loaded = slot.child.max_model_len, 0
            slot.changed_at = slot.last_used = monotonic()
            slot.has_claimed = slot in self._read_claims()[0]
        self._schedule()

    async def _answer(self, slot: Slot, question: dict[str, int]) -> dict[str, int]:
        """Answer a question of memory/grants.py."""
        slot.loaded = question.get("loaded", slot.loaded)
        if "least" not in question:
            await self.settle()
            room = self._read_room()
            return room.to_plan_for(slot.model, self._reserve(room))
        least, wanted = question["least"], question["wanted"]
        granted = asyncio.get_running_loop().create_future()
        slot.plan_request = PlanRequest(least if slot.is_chat else wanted, wanted, granted)
        slot.least = least
        if (refusal := self._over_budget(slot)) and slot.child:
            logger.error("%s", refusal)
            _refuse_waiters(slot, refusal)
            slot.child.stop()
        self._schedule()
        return {"granted": await granted}

    async def _release(self, slot: Slot) -> None:
        child = slot.child
        assert child
        try:
            if await child.release():
                if child is slot.child:
                    slot.held = 0
                    slot.changed_at = self._freed_at = monotonic()
            else:
                await asyncio.sleep(_RETRY_SECONDS)
        except UNREACHABLE:
            child.end()
        slot.is_releasing = False
        self._schedule()

    def _read_claims(self) -> tuple[dict[Slot, Claim], list[Claim]]:
        """Return the children's claims and all others, and note who has fallen asleep or woken."""
        by_group = {slot.child.group: slot for slot in self.slots.values() if slot.child}
        ours, others = {}, []
        for claim in read_claims(claims_folder()).values():
            with suppress(OSError):
                if owner := by_group.get(os.getpgid(claim.pid)):
                    ours[owner] = claim
                else:
                    others.append(claim)
        for slot in by_group.values():
            if slot.is_up and slot.has_claimed and not (slot.num_running or slot.is_releasing):
                held = slot.planned if slot in ours else 0
                # A request that was just aborted may still wake the child.
                is_settled = held or monotonic() > slot.last_used + SETTLING_SECONDS
                if held != slot.held and is_settled:
                    slot.held, slot.changed_at = held, monotonic()
        return ours, others

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _refuse_waiters(slot: Slot, refusal: Refusal) -> None:
    while slot.waiters:
        slot.waiters.pop().set_exception(refusal)


async def _stop_after_counting(slot: Slot, child: Child) -> None:
    last_used = slot.last_used
    await child.read_counters()
    if slot.is_asleep and not slot.waiters and slot.last_used == last_used:
        child.stop()
