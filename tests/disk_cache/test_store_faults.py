"""The disk store beside kills, other processes, a broken index and a full or read-only disk."""

import errno
import logging
import os
import random
import shutil
import signal
import sqlite3
import time
from contextlib import closing

import psutil
import pytest

from metal_plugin.disk_store import entry, index
from metal_plugin.disk_store import folder as folders
from metal_plugin.disk_store import store as stores
from metal_plugin.log import logger
from tests.support.disk_store import (
    MIB,
    folder_size,
    held,
    hit,
    key,
    open_store,
    put,
    start_child,
)


@pytest.fixture
def warnings(monkeypatch):
    found = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(stores, "PAUSE_SECONDS", 0)
    return found


def assert_it_works_within_its_size(folder):
    store = open_store(folder)
    for number in range(1000, 1012):
        assert put(store, number) and hit(store, number)
        assert folder_size(folder) <= MIB
    assert len(held(store, range(1000, 1012))) == 9 == len(list(folder.rglob("*.kv*")))


@pytest.mark.parametrize(
    ("call", "leftovers"), [("unlink", 0), ("ftruncate", 1), ("writev", 1), ("rename", 0)]
)
def test_a_kill_after_each_part_of_a_write(tmp_path, call, leftovers):
    code = f"""
store = open_store(folder)
for number in range(9):
    put(store, number)
original = os.{call}
os.{call} = lambda *a, **k: (original(*a, **k), os.kill(os.getpid(), 9))
put(store, 9)
"""
    with start_child(code, tmp_path) as child:
        assert child.wait() == -signal.SIGKILL
    assert folder_size(tmp_path) <= MIB
    store = open_store(tmp_path)
    assert store.counters.leftovers == leftovers and not list(tmp_path.rglob("*.part"))
    assert [n for n in range(10) if hit(store, n)] == [*range(1, 9), *[9] * (call == "rename")]
    assert_it_works_within_its_size(tmp_path)


CHURN = """
store, rng = DiskStore(folder, MIB, b"weights", "org/model"), random.Random({seed})
print("ready")
while os.getppid() == {parent}:
    rng.choice([put, put, hit])(store, rng.randrange(40))
    store.touch(keys(rng.sample(range(40), 3)))
"""


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3))])
def test_two_processes_share_the_bound_and_are_killed_at_random(tmp_path, seed):
    rng, store = random.Random(seed), open_store(tmp_path)
    children = [
        start_child(CHURN.format(seed=2 * seed + n, parent=os.getpid()), tmp_path) for n in (0, 1)
    ]
    try:
        assert [child.stdout.readline() for child in children] == ["ready\n"] * 2
        for child in children:
            for _ in range(20):
                time.sleep(rng.random() / 100)
                hit(store, rng.randrange(40))
                # Without the lock, a scan could count both a victim and the file that replaced it.
                with folders.opened(tmp_path / folders.NAME) as folder:
                    assert folders.lock(folder, 30) and folder_size(tmp_path) <= MIB
            time.sleep(rng.random() / 100)
            assert child.poll() is None
            child.kill()
    finally:
        for child in children:
            child.kill()
            child.communicate()
    present = held(store, range(40))
    assert present and all(hit(store, number) for number in present)
    assert_it_works_within_its_size(tmp_path)


def test_a_live_writer_keeps_its_file_and_its_room_through_a_rebuild(tmp_path):
    code = """
writev = os.writev
os.writev = lambda *call: (print("writing"), input(), writev(*call))[2]
assert put(open_store(folder), 99, size=500_000)
"""
    with start_child(code, tmp_path) as child:
        assert child.stdout.readline() == "writing\n"
        next(tmp_path.rglob(index.FILE_NAME)).unlink()
        store = open_store(tmp_path)
        assert not put(store, 99, size=500_000)
        assert all(put(store, number) for number in range(9))
        child.communicate("\n")
    assert child.returncode == 0 and store.counters.leftovers == 0
    assert hit(store, 99, 500_000) and folder_size(tmp_path) <= MIB


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)


def keeping_the_seal(damage):
    """Return the damage as failing hardware would do it, with no trace in the files' times."""

    def silently(path):
        before = {each: each.stat() for each in (path, path.parent)}
        damage(path)
        for each, status in before.items():
            os.utime(each, ns=(status.st_atime_ns, status.st_mtime_ns))

    return silently


def scramble(path):
    data = path.read_bytes()
    path.write_bytes(data[:8192] + random.Random(0).randbytes(len(data) - 8192))


BREAK = {
    "deleted": lambda path: path.unlink(),
    "cut": lambda path: os.truncate(path, 5000),
    "scrambled": scramble,
    "emptied": lambda path: sql(path, "DELETE FROM files"),
    "folder deleted": lambda path: shutil.rmtree(path.parents[1]),
    "silently scrambled": keeping_the_seal(scramble),
    "silently zeroed": keeping_the_seal(lambda path: path.write_bytes(bytes(9999))),
    "silently untyped": keeping_the_seal(lambda path: sql(path, "UPDATE files SET size = 'x'")),
    "silently renamed": keeping_the_seal(
        lambda path: sql(path, "UPDATE files SET name = '../' || name")
    ),
    "another version": keeping_the_seal(
        lambda path: (sql(path, "DELETE FROM files"), sql(path, "PRAGMA user_version = 2"))
    ),
    "power cut": keeping_the_seal(
        lambda path: (
            sql(path, "DELETE FROM files"),
            sql(path, f"UPDATE state SET boot = {psutil.boot_time() - 600}"),
        )
    ),
}


@pytest.mark.parametrize("fault", BREAK)
def test_a_broken_index_is_rebuilt_under_a_running_store(tmp_path, warnings, fault):
    store = open_store(tmp_path)
    assert all(put(store, number) for number in range(9))
    BREAK[fault](next(tmp_path.rglob(index.FILE_NAME)))
    assert hit(store, 8) == (fault != "folder deleted")
    assert put(store, 9) and folder_size(tmp_path) <= MIB
    assert_it_works_within_its_size(tmp_path)
    assert not warnings


def test_entries_that_are_copied_in_count_and_a_rebuild_keeps_the_order(tmp_path):
    store, other = open_store(tmp_path / "a"), open_store(tmp_path / "b")
    for number in range(9):
        put(other, 100 + number), put(store, number)
    store.touch([key(0)])
    store.flush()
    for path in (tmp_path / "b").rglob("*.kv"):
        shutil.copy2(path, tmp_path / "a" / folders.NAME)
    store.flush()
    assert held(store, range(200)) == [0, 5, 6, 7, 8, 105, 106, 107, 108]


def test_a_lock_on_the_index_stops_nothing(tmp_path):
    open_store(tmp_path)
    with closing(sqlite3.connect(next(tmp_path.rglob(index.FILE_NAME)))) as database:
        database.execute("BEGIN EXCLUSIVE")
        assert_it_works_within_its_size(tmp_path)


def test_a_suspended_server_costs_writes_but_no_hits(tmp_path, warnings, monkeypatch):
    store = open_store(tmp_path)
    put(store, 1), put(store, 2)
    with folders.opened(tmp_path / folders.NAME) as folder, monkeypatch.context() as patch:
        assert folders.lock(folder)
        patch.setattr(stores, "LOCK_SECONDS", 0.01)
        assert not put(store, 3)
        patch.setattr(folders, "lock", lambda *_: pytest.fail("It waited for the lock."))
        store.touch([key(1)])
        store.discard([key(2)])
        assert held(store, [1, 2]) == [1] and hit(store, 1)
    assert put(store, 3) and not warnings


@pytest.mark.parametrize("call", ["writev", "ftruncate", "rename"])
def test_a_full_disk_costs_one_warning(tmp_path, warnings, monkeypatch, call):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    store, second = open_store(tmp_path), open_store(tmp_path)
    put(store, 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, full)
        assert not any(put(each, number) for number in (1, 2, 3) for each in (store, second))
        assert hit(store, 0) and held(store, range(4)) == [0]
    assert len(warnings) == 1 and "No space left" in warnings[0]
    assert store.counters.dropped_writes == 3
    assert_it_works_within_its_size(tmp_path)


@pytest.mark.parametrize("most", [0, 5000, 50_000])
def test_a_limit_on_the_size_of_files_costs_one_warning(tmp_path, most):
    put(open_store(tmp_path), 0)
    code = f"""
import logging, resource
from metal_plugin.disk_store import store as stores
logging.basicConfig(stream=sys.stdout)
stores.PAUSE_SECONDS = 0
resource.setrlimit(resource.RLIMIT_FSIZE, ({most}, {most}))
store = open_store(folder)
assert not any(put(store, number) for number in (1, 2, 3)) and hit(store, 0)
"""
    with start_child(code, tmp_path) as child:
        output = child.communicate()[0]
    assert child.returncode == 0 and output.count("WARNING") == 1
    assert_it_works_within_its_size(tmp_path)


def test_writes_pause_after_a_failure(tmp_path, monkeypatch):
    def fail(*_):
        attempts.append(1)
        raise OSError(errno.EIO, "Input/output error")

    store, attempts = open_store(tmp_path), []
    monkeypatch.setattr(stores, "PAUSE_SECONDS", 600)
    monkeypatch.setattr(entry, "write", fail)
    assert not put(store, 1) and not put(store, 2)
    assert len(attempts) == 1 and not list(tmp_path.rglob("*.part"))


def test_on_a_nearly_full_disk_it_stops_growing(tmp_path, warnings, monkeypatch):
    store = open_store(tmp_path)
    assert all(put(store, number) for number in range(3))
    usage = shutil.disk_usage(tmp_path)._replace(total=500 << 30, free=3 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert put(store, 3) and put(store, 4)
    assert held(store, range(5)) == [2, 3, 4] and len(warnings) == 1


def test_a_read_only_folder_still_gives_hits(tmp_path, warnings, monkeypatch):
    store, root = open_store(tmp_path), tmp_path / folders.NAME
    put(store, 1)
    os.truncate(next(root.glob("*.kv")), 10)
    put(store, 2)
    root.chmod(0o500)
    if os.geteuid() == 0:  # No mode stops root.
        monkeypatch.setattr(os, "access", lambda *_: False)
    store, scheduler = open_store(tmp_path), open_store(tmp_path)
    assert not put(store, 3) and not put(store, 4) and hit(store, 2) and not hit(store, 1)
    scheduler.discard([key(1)])
    assert held(store, range(5)) == held(scheduler, range(5)) == [2]
    assert len(list(root.glob("*.kv"))) == 2 and len(warnings) == 1
    root.chmod(0o700)
