"""Lets one user's engines on one machine see each other's plans.

A plan is made long before its pool is allocated. Two servers that start together would each plan
for the same free memory, and each would wire most of the working set. So every worker keeps a
small file that says how much it has claimed. A file that cannot be read, is of another version, or
belongs to a process that has ended counts for nothing.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import psutil
from filelock import FileLock
from vllm import envs

from metal_plugin.log import logger
from metal_plugin.memory.device import Device

_VERSION = 1
# psutil shifts a process's start time when the system's clock is adjusted, and on macOS by a
# different amount in each process that asks. Times within this many seconds count as the same.
_CLOCK_SLACK = 60


class Claim(NamedTuple):
    engine: str  # The workers of one engine have divided the memory already.
    pid: int
    started: float  # When that process started, since its id can be used again.
    total: int  # The bytes of the worker's plan.
    is_allocated: bool


def read_claims(folder: Path) -> dict[str, Claim]:
    """Return the claims of the workers that are running, by the names of their files."""
    claims = {}
    for file in folder.glob("*.json"):
        with suppress(OSError, ValueError, TypeError, KeyError, psutil.Error):
            saved = json.loads(file.read_bytes())
            if saved["version"] != _VERSION:
                continue
            claim = Claim(**saved["claim"])
            if _is_running(claim):
                claims[file.name] = claim._replace(total=int(claim.total))
            else:
                file.unlink()
    return claims


def _is_running(claim: Claim) -> bool:
    try:
        process = psutil.Process(claim.pid)
        is_same = abs(process.create_time() - claim.started) <= _CLOCK_SLACK
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class MemoryClaim:
    """One worker's claim, and its view of the others. Make it just before reading the device."""

    def __init__(self, engine: str = "", num_workers: int = 1) -> None:
        self._engine, self._num_workers = engine, num_workers
        self._folder = Path(envs.VLLM_CACHE_ROOT, "metal_plans")
        self._file = self._folder / f"{uuid4().hex}.json"
        self.count_allocated()

    def count_allocated(self) -> None:
        """Note the claims that the free memory, which is about to be read, will be without."""
        self._counted = {name for name, claim in self._others().items() if claim.is_allocated}

    def beside_others(self, device: Device) -> Device:
        """Return `device` less this worker's part of what other engines have claimed so far."""
        others = self._others()
        claimed = sum(claim.total for claim in others.values())
        uncounted = sum(claim.total for name, claim in others.items() if name not in self._counted)
        free = max(0, device.free - uncounted // self._num_workers)
        return replace(device, free=free, claimed=claimed // self._num_workers)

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
        claim = Claim(
            self._engine, os.getpid(), psutil.Process().create_time(), total, is_allocated
        )
        unfinished = self._file.with_suffix(".tmp")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            unfinished.write_text(json.dumps({"version": _VERSION, "claim": claim._asdict()}))
            unfinished.replace(self._file)
        except OSError as error:
            logger.warning("Other servers will not know of this one's memory plan: %s", error)

    def withdraw(self) -> None:
        with suppress(OSError):
            self._file.unlink()

    def _others(self) -> dict[str, Claim]:
        claims = read_claims(self._folder).items()
        return {name: claim for name, claim in claims if claim.engine != self._engine}
