"""One model's view of the folder: look-ups, reads, and writes that keep it within its size."""

import errno
import hashlib
import os
import shutil
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from metal_plugin.disk_store import contents, entry
from metal_plugin.disk_store import folder as folders
from metal_plugin.disk_store.folder import UnusableFolder
from metal_plugin.disk_store.index import Index, Row, size_on_disk, updating
from metal_plugin.log import logger

MIN_LIMIT = 1 << 20
# The cache stops growing when the disk has less free than the smaller of these.
FREE_BYTES, FREE_SHARE = 4 << 30, 0.05
LOCK_SECONDS = 2.0  # A write waits this long for another process, which may have been suspended.
PAUSE_SECONDS = 5.0  # After a failure, nothing is written for this long.
_MAX_WAITING_TOUCHES = 64

_Result = TypeVar("_Result")
_warned: dict[Path, object] = {}


@dataclass
class Counters:
    """What one `DiskStore` has done. Bytes read and written are those of payloads."""

    reads: int = 0
    read_bytes: int = 0
    failed_reads: int = 0
    writes: int = 0
    written_bytes: int = 0
    dropped_writes: int = 0
    evictions: int = 0
    leftovers: int = 0  # These are unfinished files of killed writers, which were removed.
    size: int = 0  # This is the whole folder's, when this store last held its lock.


class DiskStore:
    """The entries of one identity, in a folder of at most `limit` bytes over all identities.

    Any thread may call any method, and any number of processes may share the folder. `contains`,
    `touch` and `discard` never wait for a lock. Trouble with the disk is a miss or a dropped write.

    Eviction takes the entry whose `used` is oldest, and of those the one with the highest
    `position`. So a conversation loses its end first, if each request touches its whole prefix and
    writes its new entries with a single value of `used`.
    """

    def __init__(self, folder: Path, limit: int, identity: bytes, name: str) -> None:
        if limit < MIN_LIMIT:
            raise ValueError(f"A disk cache of {limit} bytes is too small. Give it at least 1 MiB.")
        self._root, self._limit, self._name = folders.root_in(folder), limit, name
        self._identity = hashlib.sha256(identity).digest()
        self._counters, self._counting = Counters(), threading.Lock()
        self._touches: deque[tuple[list[bytes], int]] = deque()
        # These files failed and are not yet deleted. Each has a mark that a new file would lack.
        self._bad: dict[str, tuple[int, int]] = {}
        self._updating = threading.Lock()
        self._paused_until = 0.0
        self._closed = False
        try:
            with folders.opened(self._root, create=True):
                pass
        except OSError as error:
            self._fail(error)
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._tend, name="disk-store", daemon=True)
        self._thread.start()

    @property
    def counters(self) -> Counters:
        return replace(self._counters)

    def contains(self, keys: Iterable[bytes]) -> list[bool]:
        """Return whether each key has a file that has not failed. Only a read checks the file."""
        names = self._names(keys)
        with suppress(OSError, UnusableFolder), folders.opened(self._root) as folder:
            return [self._is_present(folder, name) for name in names]
        return [False] * len(names)

    def read_into(self, key: bytes, buffers: Sequence[memoryview]) -> bool:
        """Fill the buffers with an entry. If this returns False, they may hold anything."""
        address, payload = entry.Address.of(self._identity, key), entry.as_bytes(buffers)
        with suppress(OSError, UnusableFolder), folders.opened(self._root) as folder:
            file = entry.open_for_reading(folder, address.file_name)
            try:
                if entry.read(file, address, payload):
                    self._count(reads=1, read_bytes=sum(map(len, payload)))
                    return True
            finally:
                os.close(file)
        self._count(failed_reads=1)
        if self._condemn([key]):
            self.flush()
        return False

    def write(
        self, key: bytes, buffers: Sequence[memoryview], position: int, used: int | None = None
    ) -> bool:
        """Store the buffers end to end, and return whether the entry is there afterwards.

        `position` is where the entry ends in its conversation, and `used` is a `time.time_ns()`.
        An entry that is there already is only touched.
        """
        address, payload = entry.Address.of(self._identity, key), entry.as_bytes(buffers)
        used = time.time_ns() if used is None else used
        if self.contains([key])[0]:
            self.touch([key], used)
            return True
        length = sum(map(len, payload))
        file_length = length + entry.TRAILER_BYTES
        row = Row(address.file_name, size_on_disk(file_length), used, position)
        with ExitStack() as files:
            file = self._update(lambda index: self._reserve(index, row, file_length, files))
            if file is not None:
                try:
                    entry.write(file, address, entry.Label(self._name, position), payload)
                    os.utime(file, ns=(used, used))  # This ranks the entry if the index is lost.
                except OSError as error:
                    partial = row.name + entry.PARTIAL
                    self._update(lambda index: index.remove(partial), even_if_paused=True)
                    self._fail(error)
                else:
                    if self._update(lambda index: _publish(index, row, file), even_if_paused=True):
                        self._count(writes=1, written_bytes=length)
                        return True
        present = self.contains([key])[0]
        self._count(dropped_writes=not present)
        return present

    def touch(self, keys: Iterable[bytes], used: int | None = None) -> None:
        """Note, in the background, that entries were used. Absent keys are ignored."""
        self._touches.append((list(keys), time.time_ns() if used is None else used))
        self._wake.set()

    def discard(self, keys: Iterable[bytes]) -> None:
        """Stop counting entries as present, and delete them in the background."""
        if self._condemn(keys):
            self._wake.set()

    def clear(self) -> bool:
        """Delete this identity's entries, and return whether that worked. It scans the folder."""
        try:
            contents.clear(self._root.parent, entry.model_id(self._names([b""])[0]))
        except (OSError, UnusableFolder) as error:
            self._fail(error)
            return False
        return True

    def flush(self) -> None:
        """Apply the touches and discards, and bring the folder within its size."""
        self._update(self._trim)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _tend(self) -> None:
        self.flush()
        while True:
            self._wake.wait()
            self._wake.clear()
            closed = self._closed
            if self._touches or self._bad:
                self.flush()
            if closed:
                return

    def _names(self, keys: Iterable[bytes]) -> list[str]:
        return [entry.Address.of(self._identity, key).file_name for key in keys]

    def _is_present(self, folder: int, name: str) -> bool:
        mark = _mark(folder, name)
        return mark is not None and mark != self._bad.get(name)

    def _condemn(self, keys: Iterable[bytes]) -> bool:
        """Note the keys' files as bad, and return whether there are any."""
        marks = {}
        with suppress(OSError, UnusableFolder), folders.opened(self._root) as folder:
            marks = {name: mark for name in self._names(keys) if (mark := _mark(folder, name))}
        self._bad.update(marks)
        return bool(marks)

    def _update(
        self, change: Callable[[Index], _Result], even_if_paused: bool = False
    ) -> _Result | None:
        """Make a change under the folder's lock, or return None if that cannot be done now."""
        with self._updating:
            if time.monotonic() < self._paused_until and not even_if_paused:
                while len(self._touches) > _MAX_WAITING_TOUCHES:
                    self._touches.popleft()
                return None
            try:
                try:
                    return self._update_once(change)
                except (sqlite3.Error, FileNotFoundError, TypeError, ValueError):
                    # The index was damaged, or something was deleted meanwhile. This rebuilds it.
                    return self._update_once(change)
            except TimeoutError:
                logger.debug("Another process holds the disk cache's lock.")
                self._paused_until = time.monotonic() + PAUSE_SECONDS
            except (OSError, sqlite3.Error, UnusableFolder) as error:
                self._fail(error)
            return None

    def _update_once(self, change: Callable[[Index], _Result]) -> _Result:
        with folders.opened(self._root, create=True) as folder:
            folders.keep_private(folder)
            if not os.access(self._root, os.W_OK):
                raise PermissionError(errno.EACCES, "It is read-only")
            if not folders.lock(folder, LOCK_SECONDS):
                raise TimeoutError
            with updating(self._root, folder) as index:
                self._count(leftovers=index.remove_leftovers())
                for name, mark in self._bad.copy().items():
                    if _mark(folder, name) == mark:
                        index.remove(name)
                    del self._bad[name]
                for _ in range(len(self._touches)):
                    keys, used = self._touches.popleft()
                    index.touch(self._names(keys), used)
                result = change(index)
                self._counters.size = index.size()
            return result

    def _trim(self, index: Index) -> None:
        self._evict(index, index.lowest(index.size() - self._limit))

    def _evict(self, index: Index, rows: list[Row]) -> None:
        for row in rows:
            index.remove(row.name)
        self._count(evictions=len(rows))

    def _reserve(self, index: Index, row: Row, length: int, files: ExitStack) -> int | None:
        """Make room for an entry, and return its unfinished file, which `files` will close."""
        partial = row.name + entry.PARTIAL
        if _mark(index.folder, row.name) or _mark(index.folder, partial):
            return None
        excess = index.size() + row.size - self._limit
        disk, growth = shutil.disk_usage(self._root), row.size - max(excess, 0)
        if growth > 0 and disk.free - growth < min(FREE_BYTES, FREE_SHARE * disk.total):
            self._warn("The disk is nearly full")
            excess = row.size
        victims = index.lowest(excess)
        if sum(each.size for each in victims) < excess or (victims and victims[-1].rank > row.rank):
            return None
        self._evict(index, victims)
        folders.remove_file(index.folder, partial)
        file = folders.create_file(index.folder, partial)
        files.callback(os.close, file)
        folders.lock(file)
        index.add(row._replace(name=partial))
        try:
            # With its full length from the start, the file keeps its room through a rebuild.
            os.ftruncate(file, length)
        except OSError as error:
            index.remove(partial)
            self._fail(error)
            return None
        return file

    def _count(self, **amounts: int) -> None:
        with self._counting:
            for name, amount in amounts.items():
                setattr(self._counters, name, getattr(self._counters, name) + amount)

    def _fail(self, error: Exception) -> None:
        self._paused_until = time.monotonic() + PAUSE_SECONDS
        self._warn(error.strerror if isinstance(error, OSError) and error.strerror else str(error))

    def _warn(self, cause: str) -> None:
        """Warn once for each folder, however many threads and stores of this process use it."""
        token = object()
        if _warned.setdefault(self._root, token) is token:
            logger.warning(
                "The disk cache in %s cannot grow (%s). It still serves what it holds. Free some "
                "space, or give it a folder that you can write to.",
                *(self._root.parent, cause),
            )


def _mark(folder: int, name: str) -> tuple[int, int] | None:
    """Return what tells a file from a later one of the same name, or None if there is no file."""
    status = folders.file_status(folder, name)
    return status and (status.st_ino, status.st_ctime_ns)


def _publish(index: Index, row: Row, file: int) -> bool:
    """Give a written file its entry's name, unless the cache was cleared meanwhile."""
    partial = row.name + entry.PARTIAL
    status = folders.file_status(index.folder, partial)
    if not status or not os.path.samestat(status, os.fstat(file)):
        return False
    index.rename(partial, row.name)
    return True
