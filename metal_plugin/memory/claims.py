"""Lets one user's engines on one machine see each other's plans.

A plan is made long before its pool is allocated. Two servers that start together would each plan
for the same free memory, and each would wire most of the working set. So every worker keeps a
small file that says how much it has claimed.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from uuid import uuid4

from filelock import FileLock

from metal_plugin.log import logger
from metal_plugin.memory import grants
from metal_plugin.memory.device import Device
from metal_plugin.memory.ledger import Claim, claims_folder, read_claims, write_claim


class MemoryClaim:
    """One worker's claim, and its view of the others. Make it just before reading the device."""

    def __init__(self, engine: str = "", num_workers: int = 1) -> None:
        self._engine, self._num_workers = engine, num_workers
        self._folder = claims_folder()
        self._file = self._folder / f"{uuid4().hex}.json"
        self.count_allocated()

    def count_allocated(self) -> None:
        """Note the claims that the free memory, which is about to be read, will be without."""
        self._counted = {name: c.total for name, c in self._others().items() if c.is_allocated}

    def beside_others(self, device: Device) -> Device:
        """Return `device` less this worker's part of what other engines have claimed so far."""
        others = self._others()
        claimed = sum(claim.total for claim in others.values())
        uncounted = sum(claim.total for name, claim in others.items() if name not in self._counted)
        freed = sum(total for name, total in self._counted.items() if name not in others)
        free = max(0, device.free + (freed - uncounted) // self._num_workers)
        return replace(device, free=free, claimed=claimed // self._num_workers)

    def to_plan_for(self, device: Device, loaded: int = 0) -> Device:
        """Return what a plan may count on, once `loaded` bytes of its weights have been read.

        The front of `metal-plugin serve` answers for its children, whom it can ask to make room.
        """
        if grants.has_front():
            room = grants.ask_for_room(loaded)
            return replace(device, free=room["free"], claimed=room["claimed"])
        return self.beside_others(device)

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Keep other workers from planning during the block, which should end with `publish`."""
        lock = FileLock(self._folder / "lock", timeout=10)
        with suppress(OSError):  # A time-out is one too. `publish` reports an unusable folder.
            self._folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def publish(self, total: int, is_allocated: bool) -> None:
        try:
            write_claim(self._file, self._engine, total, is_allocated)
        except OSError as error:
            logger.warning("Other servers will not know of this one's memory plan: %s", error)

    def withdraw(self) -> None:
        with suppress(OSError):
            self._file.unlink()

    def _others(self) -> dict[str, Claim]:
        claims = read_claims(self._folder).items()
        return {name: claim for name, claim in claims if claim.engine != self._engine}
