"""The disk store's entries, its order of eviction and its privacy, in one process."""

import ctypes
import os
import random
import shutil
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from vllm import envs

from metal_plugin.disk_store import DiskStore, default_folder, entry, index
from metal_plugin.disk_store import folder as folders
from tests.support.disk_store import (
    MIB,
    SIZE,
    folder_size,
    held,
    hit,
    key,
    keys,
    open_store,
    payload,
    put,
)


def file_of(folder, number):
    (path,) = [p for p in folder.rglob("*.kv") if p.read_bytes().startswith(payload(number, 64))]
    return path


@pytest.mark.parametrize("most", [None, 777])
def test_an_entry_comes_back_however_it_is_split(tmp_path, monkeypatch, most):
    if most:  # The system may move fewer bytes than it was asked to.
        monkeypatch.setattr(os, "writev", lambda file, views: os.write(file, views[0][:most]))
        monkeypatch.setattr(entry, "_MAX_CALL_BYTES", most)
    pages = np.random.default_rng(0).random((1500, 4, 8), np.float32)
    assert open_store(tmp_path).write(b"k", [memoryview(b""), *map(memoryview, pages)], 16)
    store, copy = open_store(tmp_path), np.zeros_like(pages)
    assert store.contains([b"k", b"other"]) == [True, False]
    assert store.read_into(b"k", [memoryview(copy[:7]), memoryview(copy[7:])])
    assert (copy == pages).all()
    assert (store.counters.reads, store.counters.read_bytes) == (1, pages.nbytes)


def test_a_mac_keeps_no_copy_in_its_file_cache(tmp_path, monkeypatch):
    calls, store = [], open_store(tmp_path)
    monkeypatch.setattr(entry, "_F_NOCACHE", 48)
    monkeypatch.setattr(entry, "fcntl", SimpleNamespace(fcntl=lambda _, *call: calls.append(call)))
    assert put(store, 1) and hit(store, 1) and calls == [(48, 1)] * 2


def test_an_entry_is_written_once(tmp_path):
    store = open_store(tmp_path)
    assert put(store, 1) and put(store, 1) and put(open_store(tmp_path), 1)
    assert (store.counters.writes, store.counters.written_bytes) == (1, SIZE)


def test_another_identity_misses_even_under_the_right_file_name(tmp_path):
    put(open_store(tmp_path / "a"), 1)
    assert not hit(open_store(tmp_path / "a", identity=b"other"), 1)
    other = open_store(tmp_path / "b", identity=b"other")
    put(other, 1)
    shutil.copy(file_of(tmp_path / "a", 1), file_of(tmp_path / "b", 1))
    assert not hit(other, 1)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "deleted": lambda path, other: path.unlink(),
    "emptied": lambda path, other: os.truncate(path, 0),
    "cut": lambda path, other: os.truncate(path, SIZE),
    "grown": lambda path, other: path.write_bytes(path.read_bytes() + b"\0"),
    "zeroed": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "swapped": lambda path, other: shutil.copy(other, path),
    "pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
    "link": lambda path, other: path.symlink_to(path.rename(path.parents[1] / "moved")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(tmp_path, damage):
    store = open_store(tmp_path)
    put(store, 1), put(store, 2)
    DAMAGE[damage](file_of(tmp_path, 1), file_of(tmp_path, 2))
    assert not hit(store, 1) and store.counters.failed_reads == 1
    assert held(open_store(tmp_path), [1, 2]) == [2]
    assert put(store, 1) and hit(store, 1) and hit(store, 2)


def test_a_flipped_bit_anywhere_is_a_miss(tmp_path):
    store, rng = open_store(tmp_path), random.Random(0)
    for offset in [0, *rng.sample(range(SIZE), 10), *range(SIZE, SIZE + 96, 4), -17, -1]:
        assert put(store, 1)
        flip(next(tmp_path.rglob("*.kv")), offset)
        assert not hit(store, 1) and not held(store, [1])


def test_another_length_or_version_is_a_miss(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    put(store, 1), put(store, 2)
    assert not hit(store, 1, SIZE - 1)
    monkeypatch.setattr(entry, "FORMAT_VERSION", 2)
    assert not hit(store, 2) and not held(store, [1, 2])


def test_the_least_recently_used_goes_first_over_all_models(tmp_path):
    one, other = open_store(tmp_path), open_store(tmp_path, identity=b"other")
    for number in range(9):
        assert put(one, number)
    one.touch(keys([0, 2, 99]))
    one.touch(keys([0]), used=1)  # An earlier use changes nothing.
    one.flush()
    for number in range(3):
        assert put(other, number)
    assert held(one, range(9)) == [0, 2, 5, 6, 7, 8] and other.counters.evictions == 3


@pytest.mark.parametrize("lose_index", [False, True])
def test_a_conversation_loses_its_end_first(tmp_path, lose_index):
    store = open_store(tmp_path)
    for used, turn in ((1, range(3)), (2, range(3, 6)), (3, range(6, 9)))[2 * lose_index :]:
        store.touch(keys(range(turn.start)), used)
        for number in range(turn.stop):
            assert put(store, number, used)
    if lose_index:
        next(tmp_path.rglob(index.FILE_NAME)).unlink()
    for count in range(1, 5):
        assert put(store, 100 + count)
        assert held(store, range(9)) == list(range(9 - count))


def test_a_conversation_larger_than_the_folder_keeps_its_start(tmp_path):
    store = open_store(tmp_path)
    assert [put(store, number, 5) for number in range(12)] == [True] * 9 + [False] * 3
    assert not put(store, 50, size=2 * MIB)
    assert held(store, range(51)) == list(range(9)) and store.counters.dropped_writes == 4


def test_a_touch_reaches_an_entry_that_is_being_written(tmp_path, monkeypatch):
    store, writev = open_store(tmp_path), os.writev
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", lambda *call: store.touch([key(0)], 9) or writev(*call))
        put(store, 0, 1)
    for number in range(1, 12):
        put(store, number, 5)
    assert held(store, [0]) == [0]


def test_a_clock_that_was_set_back_does_not_freeze_the_cache(tmp_path):
    store = open_store(tmp_path)
    for number in range(9):
        put(store, number, time.time_ns() + 10**15)
    assert put(store, 9)


def test_the_background_trims_touches_and_discards(tmp_path):
    large = open_store(tmp_path, 4 * MIB)
    for number in range(20):
        put(large, number)
    store = DiskStore(tmp_path, MIB, b"weights", "org/model")
    store.discard([key(19)])
    assert not held(store, [19])
    store.touch([key(12)])
    store.close()
    assert folder_size(tmp_path) <= store.counters.size <= MIB and not held(large, [19])
    for number in range(30, 38):
        put(large := open_store(tmp_path), number)
    assert held(large, range(20)) == [12]


def test_a_store_clears_only_its_own_identity(tmp_path):
    one, other = open_store(tmp_path), open_store(tmp_path, identity=b"other")
    assert put(one, 1) and put(other, 1) and one.clear()
    assert not held(one, [1]) and hit(other, 1) and put(one, 1)


def test_threads_share_a_store(tmp_path):
    store = DiskStore(tmp_path, MIB, b"weights", "org/model")

    def work(seed):
        rng = random.Random(seed)
        for _ in range(40):
            rng.choice([put, put, hit])(store, rng.randrange(20))
            store.touch(keys(rng.sample(range(20), 3)))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    store.close()
    assert sum(hit(store, number) for number in range(20)) == 9
    assert folder_size(tmp_path) <= MIB and store.counters.leftovers == 0


def test_the_bound_counts_the_index_and_the_list_of_files(tmp_path):
    store = open_store(tmp_path)
    for number in range(300):
        assert put(store, number, size=3000)
    assert 0.9 * MIB < folder_size(tmp_path) <= store.counters.size <= MIB


def test_a_sound_folder_is_never_scanned(tmp_path, monkeypatch):
    put(open_store(tmp_path), 0)
    monkeypatch.setattr(index, "survey", lambda *_: pytest.fail("The folder was scanned."))
    store = open_store(tmp_path)
    assert all(put(store, number) and hit(store, number) for number in range(12))


def test_only_the_owner_can_read_it_and_backups_skip_it(tmp_path):
    before = os.umask(0)
    try:
        put(open_store(tmp_path / "new"), 1)
    finally:
        os.umask(before)
    for path in tmp_path.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    root = file_of(tmp_path, 1).parent
    assert root.suffix == ".noindex"
    assert (root / "CACHEDIR.TAG").read_text()[:43] == "Signature: 8a477f597d28d172789f06886806bc55"
    root.chmod(0o755)
    open_store(tmp_path / "new")
    assert stat.S_IMODE(root.stat().st_mode) == 0o700


def test_a_mac_gets_the_attribute_that_tmutil_sets(tmp_path, monkeypatch):
    calls = []
    libc = SimpleNamespace(fsetxattr=lambda *call: calls.append(call))
    monkeypatch.setattr(folders, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: libc)
    open_store(tmp_path)
    ((_, name, value, size, position, options),) = calls
    assert name == b"com.apple.metadata:com_apple_backup_excludeItem"
    assert value.startswith(b"bplist00_\x10\x11com.apple.backupd\x08")
    assert (len(value), size.value, position, options) == (61, 61, 0, 0)


@pytest.mark.skipif(sys.platform != "darwin", reason="Only macOS has Time Machine.")
def test_the_attribute_is_on_the_folder(tmp_path):
    open_store(tmp_path)
    path, name = bytes(tmp_path / folders.NAME), b"com.apple.metadata:com_apple_backup_excludeItem"
    assert ctypes.CDLL(None).getxattr(path, name, None, ctypes.c_size_t(0), 0, 0) == 61


def test_what_is_not_ours_is_left_alone(tmp_path):
    tmp_path.chmod(0o755)
    store, root = open_store(tmp_path), tmp_path / folders.NAME
    theirs = [tmp_path / "notes.kv", tmp_path / index.FILE_NAME, root / "notes.kv"]
    for path in theirs:
        path.write_text("mine")
    for name in (index.FILE_NAME, "CACHEDIR.TAG", f"{'0' * 16}-{'0' * 32}.kv"):
        (root / name).unlink(missing_ok=True)
        (root / name).symlink_to(theirs[0])
    assert all(put(store, number) for number in range(12))
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_an_unusable_folder_is_refused_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / folders.NAME).symlink_to(tmp_path / "elsewhere")
    for folder in (tmp_path / "file", tmp_path / "file/below", tmp_path):
        with pytest.raises(ValueError, match="name another folder"):
            open_store(folder)
    assert not list((tmp_path / "elsewhere").iterdir())
    with pytest.raises(ValueError, match="at least 1 MiB"):
        open_store(tmp_path / "small", 1000)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ValueError, match="another user"):
        open_store(tmp_path / "theirs")


@pytest.mark.parametrize("variable", [None, "XDG_CACHE_HOME", "VLLM_CACHE_ROOT"])
def test_the_default_is_under_the_cache_root_of_vllm(monkeypatch, variable):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("VLLM_CACHE_ROOT", raising=False)
    if variable:
        monkeypatch.setenv(variable, "~/somewhere")
    assert str(default_folder().parent) == envs.environment_variables["VLLM_CACHE_ROOT"]()
