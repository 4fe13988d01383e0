"""The disk cache's folder by itself: its costs with 1,000 and 100,000 entries, and its reads.

Run from the repository's root: python -m benchmarks.disk_store [FOLDER]
It works in a temporary folder inside FOLDER, and needs about 1 GiB there.
"""

import os
import statistics
import sys
import time
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from metal_plugin.disk_store import DiskStore, index
from metal_plugin.disk_store.folder import NAME
from tests.support.disk_store import keys, open_store

LIMIT = 1 << 40


def milliseconds(call, repeats=9):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def time_a_full_folder(folder, entries):
    store, block = open_store(folder, LIMIT), [memoryview(bytes(1024))]
    for position, key in enumerate(keys(range(entries))):
        assert store.write(key, block, position)
    limit, numbers = store.counters.size, count(entries)
    present, absent = keys(range(0, entries, entries // 1000)), keys(range(-1000, 0))
    assert all(store.contains(present))
    times = {
        "start-up, with its background work": milliseconds(lambda: open_store(folder, limit)),
        "look up 1,000 hits": milliseconds(lambda: store.contains(present)),
        "look up 1,000 misses": milliseconds(lambda: store.contains(absent)),
        "touch 1,000, in the background": milliseconds(
            lambda: (store.touch(present), store.flush())
        ),
    }
    full = open_store(folder, limit)
    times["write and evict"] = milliseconds(lambda: full.write(b"%d" % next(numbers), block, 0), 99)
    assert full.counters.evictions >= 99
    times["rebuild after a kill or a boot"] = milliseconds(
        lambda: (os.utime(folder / NAME), full.flush()), 3
    )
    times["rebuild a lost index"] = milliseconds(
        lambda: ((folder / NAME / index.FILE_NAME).unlink(), full.flush()), 3
    )
    return times


def time_reads(folder, size, parts):
    """Compare restoring 320 MB with plain reads of the same files into the same memory."""
    store, names = DiskStore(folder, LIMIT, b"", ""), keys(range(320_000_000 // size))
    memory, part = memoryview(bytearray(os.urandom(len(names) * size))), size // parts
    pages = [memory[start : start + part] for start in range(0, len(memory), part)]
    buffers = [pages[start : start + parts] for start in range(0, len(pages), parts)]

    def write():
        assert all(store.write(key, each, 0) for key, each in zip(names, buffers, strict=True))

    def restore():
        assert all(store.read_into(key, each) for key, each in zip(names, buffers, strict=True))

    def read():
        for path, each in zip(paths, buffers, strict=True):
            with path.open("rb", buffering=0) as file:
                assert os.readv(file.fileno(), each) == size

    written = milliseconds(write, 1)
    paths = list(folder.rglob("*.kv"))
    restored, plain = milliseconds(restore), milliseconds(read)
    store.close()
    speeds = (len(memory) / each / 1e6 for each in (written, restored, plain))
    print(
        f"{size / 1e6:>6g} MB in {parts:>2} buffers:",
        "write {:.2f}, restore {:.2f}, plain read {:.2f} GB/s;".format(*speeds),
        f"restore / read {plain / restored:.2f}",
    )


def main():
    parent, results = sys.argv[1] if sys.argv[1:] else None, []
    for size, parts in ((100_000, 10), (600_000, 30), (4_000_000, 16), (160_000_000, 50)):
        with TemporaryDirectory(dir=parent) as folder:
            time_reads(Path(folder), size, parts)
    for entries in (1000, 100_000):
        with TemporaryDirectory(dir=parent) as folder:
            results.append(time_a_full_folder(Path(folder), entries))
    print(f"\n{'Milliseconds, with entries':<38}{'1,000':>10}{'100,000':>10}")
    for name in results[0]:
        print(f"{name:<38}{results[0][name]:>10.2f}{results[1][name]:>10.2f}")


if __name__ == "__main__":
    main()
