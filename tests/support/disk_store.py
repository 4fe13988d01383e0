"""Entries with known contents for the disk store's tests. Their child processes import this too."""

import os
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from metal_plugin.disk_store import DiskStore

MIB = 1 << 20
SIZE = 100_000  # Nine of these fit in a folder of 1 MiB.


def key(number):
    return str(number).encode()


def keys(numbers):
    return [key(number) for number in numbers]


def payload(number, size=SIZE):
    return random.Random(number).randbytes(size)


def open_store(folder, limit=MIB, identity=b"weights", name="org/model"):
    """Return a store whose work in the background at its start is over."""
    store = DiskStore(folder, limit, identity, name)
    store.close()
    return store


def put(store, number, used=None, size=SIZE):
    return store.write(key(number), [memoryview(payload(number, size))], number, used)


def hit(store, number, size=SIZE):
    """Return whether an entry is a hit, and fail if it is a wrong one."""
    buffer = bytearray(size)
    found = store.read_into(key(number), [memoryview(buffer)])
    assert not found or buffer == payload(number, size)
    return found


def held(store, numbers):
    return [n for n, there in zip(numbers, store.contains(keys(numbers)), strict=True) if there]


def folder_size(folder):
    """Return the bytes of everything in a folder, by length or by blocks, whichever is more."""
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            status = path.lstat()
            total += max(status.st_size, status.st_blocks * 512)
    return total


def start_child(code, folder):
    """Run `code` in a new process, where it has this module's names and `folder`."""
    prelude = f"from tests.support.disk_store import *\nfolder = Path({str(folder)!r})\n"
    return subprocess.Popen(
        [sys.executable, "-u", "-c", prelude + code],
        cwd=Path(__file__).parents[2],
        env=os.environ,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
