"""Writes blocks to the disk straight from the pool, once the device has filled them.

A block is noted in the step that fills it, gets a fence in the next, and goes to the writing thread
in the one after that. By then its fence has passed, so no step waits. Nothing pins the block. If
vLLM gives it away before it is written, its write comes first.
"""

from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import mlx.core as mx

from metal_plugin.cache.pool import KVPool
from metal_plugin.disk_store import DiskStore
from metal_plugin.kernels.host import HostPage, buffers


class Write(NamedTuple):
    key: bytes
    group: int
    block_id: int
    position: int
    used: int  # The time of its request, by which the store ranks it.
    is_whole: bool  # Whether every token of the block has been written.


class Writer:
    def __init__(self, store: DiskStore, pool: KVPool) -> None:
        self._store, self._pool = store, pool
        self._thread = ThreadPoolExecutor(1, "disk-cache-writer")
        self._noted: dict[bytes, Write] = {}
        self._fenced: dict[bytes, Write] = {}
        self._fence: mx.array | None = None
        self._started: dict[bytes, tuple[Write, Future[None]]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._noted or self._fenced or self._started)

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        """Return whether each key is on the disk or on its way there."""
        queues, on_disk = (self._noted, self._fenced, self._started), self._store.contains(keys)
        return [
            is_there or any(key in queue for queue in queues)
            for key, is_there in zip(keys, on_disk, strict=True)
        ]

    def add(self, writes: Sequence[Write]) -> list[bytes]:
        """Note those writes that are new, and return their keys."""
        present = self.has([write.key for write in writes]) if writes else []
        new = {w.key: w for w, is_there in zip(writes, present, strict=True) if not is_there}
        self._noted |= new
        return list(new)

    def advance(self) -> None:
        """Move every write on by a stage, between two steps."""
        while self._started and (first := next(iter(self._started.values())))[1].done():
            self._started.pop(first[0].key)[1].result()
        if self._fenced:
            mx.eval(self._fence)
            self._start(list(self._fenced.values()))
        self._fenced, self._noted = self._noted, {}
        self._fence = self._pool.storage.submit() if self._fenced else None

    def finish(self, block_ids: Collection[int]) -> None:
        """Complete the writes from these blocks now, since something is about to change them."""
        started = [w.key for w, _ in self._started.values() if w.block_id in block_ids]
        writes = self._take_back(started)
        for queue in (self._fenced, self._noted):
            if keys := [key for key, write in queue.items() if write.block_id in block_ids]:
                mx.eval(self._fence if queue is self._fenced else self._pool.storage.submit())
                writes += map(queue.pop, keys)
        self._write_now(writes)

    def cancel(self, keys: Iterable[bytes] | None = None) -> None:
        """Give up these writes, or all. One that is under way ends first."""
        for key in [*self._noted, *self._fenced, *self._started] if keys is None else keys:
            self._noted.pop(key, None)
            self._fenced.pop(key, None)
            self._take_back([key] if key in self._started else [])

    def close(self) -> None:
        """Complete every write, and let go of the pool's memory."""
        self.advance()
        self.advance()
        self._thread.shutdown()
        self.advance()

    def _take_back(self, keys: Sequence[bytes]) -> list[Write]:
        """Return those started writes that the thread has not reached, and wait for the others."""
        taken = [self._started.pop(key) for key in keys]
        waiting = [write for write, future in taken if future.cancel()]
        for _, future in taken:
            if not future.cancelled():
                future.result()
        return waiting

    def _start(self, writes: list[Write]) -> None:
        if not self._pool.storage.is_in_place:
            return self._write_now(writes)
        for write, block in zip(writes, self._blocks(writes), strict=True):
            self._started[write.key] = (write, self._thread.submit(self._write, write, block))

    def _write_now(self, writes: list[Write]) -> None:
        for write, block in zip(writes, self._blocks(writes), strict=True):
            self._write(write, block)

    def _blocks(self, writes: list[Write]) -> list[list[HostPage]]:
        return self._pool.host_blocks([(write.group, write.block_id) for write in writes])

    def _write(self, write: Write, block: list[HostPage]) -> None:
        # A NaN spreads to the earlier positions of its step, long before any logits show it.
        if not write.is_whole or self._pool.has_finite_keys(write.group, block):
            self._store.write(write.key, buffers(block), write.position, write.used)
