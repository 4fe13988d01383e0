"""The index, which knows the folder's size and the order of eviction without a scan.

The files are the truth: no look-up or read needs the index. Only the holder of the folder's lock
changes either of them. It ends by *sealing* them, which gives the folder and the index the same
modification time, in the past. Any other change to the index or to the folder's list of files
breaks the seal, as does a holder that dies halfway, and the next holder rebuilds the index from the
files. So the index needs no journal and no fsync. A power cut could leave a seal over lost writes,
so the index is also rebuilt once after each boot.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from metal_plugin.disk_store import entry
from metal_plugin.disk_store import folder as folders

INDEX_VERSION = 1
FILE_NAME = "index.sqlite3"

_BLOCK_BYTES = 4096
_SPARE_BYTES = 64 << 10  # This covers the tag, and what one operation adds to the index and folder.
_CLOCK_DRIFT_SECONDS = 10  # The time of the boot moves when the clock is corrected.
_MAX_PARAMETERS = 30_000
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
PRAGMA user_version = {INDEX_VERSION};
CREATE TABLE files (name TEXT PRIMARY KEY, size INT, used INT, position INT) WITHOUT ROWID;
CREATE INDEX by_rank ON files (used, position DESC);
CREATE INDEX unfinished ON files (name) WHERE name GLOB '*{entry.PARTIAL}';
CREATE TABLE state (size INT, boot REAL);
CREATE TRIGGER added AFTER INSERT ON files BEGIN UPDATE state SET size = size + new.size; END;
CREATE TRIGGER removed AFTER DELETE ON files BEGIN UPDATE state SET size = size - old.size; END;
COMMIT;
"""


class Row(NamedTuple):
    """One entry's file, whole or still being written."""

    name: str
    size: int  # This is in bytes, and counts whole blocks of the disk.
    used: int  # This is in nanoseconds since the epoch.
    position: int

    @property
    def rank(self) -> tuple[int, int]:
        """The entry with the lowest rank is evicted first."""
        return self.used, -self.position


def size_on_disk(length: int) -> int:
    return -(-length // _BLOCK_BYTES) * _BLOCK_BYTES


class Index:
    """The index and the files that it lists, for the holder of the folder's lock."""

    def __init__(self, folder: int, database: sqlite3.Connection) -> None:
        self.folder = folder
        self._database = database

    def size(self) -> int:
        """Return the folder's bytes, with unfinished entries at their full size."""
        entries, index = self._database.execute(
            "SELECT size, page_count * page_size FROM state, pragma_page_count, pragma_page_size"
        ).fetchone()
        return entries + index + os.fstat(self.folder).st_size + _SPARE_BYTES

    def add(self, row: Row) -> None:
        self._database.execute("INSERT INTO files VALUES (?, ?, ?, ?)", row)

    def rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self.folder, dst_dir_fd=self.folder)
        self._database.execute("UPDATE files SET name = ? WHERE name = ?", (new, old))

    def remove(self, name: str) -> None:
        if not entry.FILE_NAME.fullmatch(name):
            raise sqlite3.DatabaseError("The index lists a file that is no entry.")
        folders.remove_file(self.folder, name)
        self._database.execute("DELETE FROM files WHERE name = ?", (name,))

    def touch(self, names: list[str], used: int) -> None:
        """Raise the ranks of the entries of these names, whole or still being written."""
        writing = [name for name in self._unfinished() if name.removesuffix(entry.PARTIAL) in names]
        names = names + writing
        # A statement for each name would wait for the GIL as many times.
        for start in range(0, len(names), _MAX_PARAMETERS):
            some = names[start : start + _MAX_PARAMETERS]
            self._database.execute(
                f"UPDATE files SET used = ? WHERE +used < ? AND name IN ({_marks(len(some))})",
                (used, used, *some),
            )

    def lowest(self, size: int) -> list[Row]:
        """Return the whole entries of lowest rank that add up to `size` bytes, or all of them."""
        # Entries from before the clock was set back would otherwise outrank every new one.
        self._database.execute("UPDATE files SET used = 0 WHERE used > ?", (time.time_ns(),))
        found = []
        query = "SELECT * FROM files WHERE name GLOB '*.kv' ORDER BY used, position DESC"
        with closing(self._database.execute(query)) as rows:
            while size > 0 and (values := rows.fetchone()):
                found.append(Row(*values))
                size -= found[-1].size
        return found

    def remove_leftovers(self) -> int:
        """Remove and count the unfinished entries whose writers no longer hold their locks."""
        abandoned = list(filter(self._is_abandoned, self._unfinished()))
        for name in abandoned:
            self.remove(name)
        return len(abandoned)

    def _unfinished(self) -> list[str]:
        query = f"SELECT name FROM files WHERE name GLOB '*{entry.PARTIAL}'"
        return [name for (name,) in self._database.execute(query)]

    def _is_abandoned(self, name: str) -> bool:
        if not folders.file_status(self.folder, name):
            return True
        file = entry.open_for_reading(self.folder, name)
        try:
            return folders.lock(file)
        finally:
            os.close(file)


@contextmanager
def updating(root: Path, folder: int) -> Iterator[Index]:
    """Yield the index of a locked folder, rebuilt if it must be, and seal it afterwards."""
    sealed = _is_sealed(folder)
    os.utime(folder)  # This breaks the seal, so that any failure from here on leads to a rebuild.
    if not (database := _connect_if_current(root) if sealed else None):
        _rebuild(root, folder)
        database = _connect(root)
    with closing(database):
        database.execute("BEGIN")
        yield Index(folder, database)
        database.execute("COMMIT")
    # Some file systems keep only even seconds.
    seal = (int(time.time()) // 2 - 2) * 2
    os.utime(FILE_NAME, (seal, seal), dir_fd=folder, follow_symlinks=False)
    os.utime(folder, (seal, seal))


def survey(root: Path, folder: int) -> list[Row]:
    """List the entries' files, with the ranks that the index has for them, if it can be read."""
    known = {}
    if folders.file_status(folder, FILE_NAME):
        with suppress(sqlite3.Error, ValueError), closing(_connect(root, "ro")) as database:
            if _version(database) == INDEX_VERSION:
                rows = database.execute("SELECT name, used, position FROM files")
                known = {name: rank for name, *rank in rows if set(map(type, rank)) == {int}}
    found = []
    for name in filter(entry.FILE_NAME.fullmatch, os.listdir(folder)):
        if status := folders.file_status(folder, name):
            if name not in known:
                label = entry.read_label(folder, name)
                known[name] = [status.st_mtime_ns, label.position if label else 0]
            found.append(Row(name, size_on_disk(status.st_size), *known[name]))
    return found


def _is_sealed(folder: int) -> bool:
    status, changed = folders.file_status(folder, FILE_NAME), os.fstat(folder).st_mtime_ns
    # A time with a fraction is no seal, but two changes within one tick of the clock.
    return status is not None and status.st_mtime_ns == changed and changed % (2 * 10**9) == 0


def _connect_if_current(root: Path) -> sqlite3.Connection | None:
    """Open the index, unless it is of another version or from before the last boot."""
    with ExitStack() as cleanup:
        database = cleanup.enter_context(closing(_connect(root)))
        if _version(database) == INDEX_VERSION:
            (boot,) = database.execute("SELECT boot FROM state").fetchone()
            if abs(boot - psutil.boot_time()) < _CLOCK_DRIFT_SECONDS:
                cleanup.pop_all()
                return database
    return None


def _rebuild(root: Path, folder: int) -> None:
    folders.exclude_from_backups(folder)
    rows = survey(root, folder)
    for suffix in ("", "-journal", "-wal", "-shm"):
        folders.remove_file(folder, FILE_NAME + suffix)
    os.close(folders.create_file(folder, FILE_NAME))
    with closing(_connect(root)) as database:
        database.executescript(_SCHEMA)
        database.execute("BEGIN")
        database.execute("INSERT INTO state VALUES (0, ?)", (psutil.boot_time(),))
        rows.sort()
        for start in range(0, len(rows), 1000):
            some = rows[start : start + 1000]
            database.execute(
                f"INSERT INTO files VALUES {_marks(len(some), '(?, ?, ?, ?)')}",
                [value for row in some for value in row],
            )
        database.execute("COMMIT")


def _connect(root: Path, mode: str = "rw") -> sqlite3.Connection:
    # The folder's lock stands in for SQLite's own, so no other program's lock can stop a server.
    address = f"{(root / FILE_NAME).as_uri()}?mode={mode}&nolock=1"
    database = sqlite3.connect(address, uri=True, isolation_level=None)
    try:
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA temp_store = MEMORY"
        )
    except BaseException:
        database.close()
        raise
    return database


def _version(database: sqlite3.Connection) -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]


def _marks(count: int, mark: str = "?") -> str:
    return ",".join([mark] * count)
