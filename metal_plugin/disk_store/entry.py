"""The file of one entry: its payload, then a trailer that says what it is, and a checksum of both.

The payload comes first so that it starts on a page of the file, as uncached I/O prefers.
"""

import fcntl
import hashlib
import os
import re
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import xxhash

FORMAT_VERSION = 1
TRAILER_BYTES = 1024
PARTIAL = ".part"  # This ends an entry's file name until it has been written.
# Every format version must keep these names, so that each counts and evicts the others' entries.
FILE_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.kv(\.part)?")

_MAGIC = b"metal-kv"
_CHECKSUM_BYTES = 16
# The magic, version, identity, key, payload's length, position and model's name.
_FIELDS = struct.Struct("<8sI32s32sQq916s")
_MAX_BUFFERS = 1024  # This is IOV_MAX on macOS and Linux.
_MAX_CALL_BYTES = 1 << 30  # macOS refuses a call of 2 GiB.
_F_NOCACHE = getattr(fcntl, "F_NOCACHE", None)


class Address(NamedTuple):
    """The SHA-256 digests that an entry is filed under."""

    identity: bytes
    key: bytes

    @classmethod
    def of(cls, identity_digest: bytes, key: bytes) -> "Address":
        return cls(identity_digest, hashlib.sha256(key).digest())

    @property
    def file_name(self) -> str:
        return f"{self.identity[:8].hex()}-{self.key[:16].hex()}.kv"


class Label(NamedTuple):
    """What a trailer says beyond its address. Neither field decides a hit."""

    model: str
    position: int


def model_id(file_name: str) -> str:
    """Return the part of a file's name that all the entries of one identity share."""
    return file_name.partition("-")[0]


def as_bytes(buffers: Sequence[memoryview]) -> list[memoryview]:
    """Return flat views of the buffers that are not empty, without copying them."""
    return [memoryview(each).cast("B") for each in buffers if each.nbytes]


def open_for_reading(folder: int, file_name: str) -> int:
    """Open a file of the folder, without following a link or waiting on a pipe."""
    return os.open(file_name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)


def write(file: int, address: Address, label: Label, payload: list[memoryview]) -> None:
    name = label.model.encode(errors="replace")
    length = sum(map(len, payload))
    fields = _FIELDS.pack(_MAGIC, FORMAT_VERSION, *address, length, label.position, name)
    trailer = fields + _checksum(payload, fields)
    _transfer(os.writev, file, [*payload, memoryview(trailer)])


def read(file: int, address: Address, payload: list[memoryview]) -> bool:
    """Fill `payload` from the file, and return whether that was the whole entry of `address`."""
    length = sum(map(len, payload))
    if os.fstat(file).st_size != length + TRAILER_BYTES:
        return False
    trailer = memoryview(bytearray(TRAILER_BYTES))
    try:
        _transfer(os.readv, file, [*payload, trailer])
    except EOFError:
        return False
    fields, checksum = trailer[:-_CHECKSUM_BYTES], trailer[-_CHECKSUM_BYTES:]
    expected = (_MAGIC, FORMAT_VERSION, *address, length)
    return _FIELDS.unpack(fields)[:5] == expected and _checksum(payload, fields) == checksum


def read_label(folder: int, file_name: str) -> Label | None:
    """Return a file's label, unless its trailer is not that of its name in this version."""
    try:
        file = open_for_reading(folder, file_name)
        try:
            fields = os.pread(file, _FIELDS.size, os.fstat(file).st_size - TRAILER_BYTES)
        finally:
            os.close(file)
        magic, version, identity, key, _, position, name = _FIELDS.unpack(fields)
    except (OSError, struct.error):
        return None
    if (magic, version, Address(identity, key).file_name) != (_MAGIC, FORMAT_VERSION, file_name):
        return None
    return Label(name.rstrip(b"\0").decode(errors="replace"), position)


def _checksum(payload: list[memoryview], fields: bytes | memoryview) -> bytes:
    checksum = xxhash.xxh3_128()
    for view in payload:
        checksum.update(view)
    checksum.update(fields)
    return checksum.digest()


def _transfer(
    call: Callable[[int, list[memoryview]], int], file: int, views: list[memoryview]
) -> None:
    """Read or write all of `views`, in as few calls as the system allows."""
    if _F_NOCACHE is not None:
        # A copy in macOS's file cache would compete with the model for unified memory.
        fcntl.fcntl(file, _F_NOCACHE, 1)
    while views:
        batch = views[:_MAX_BUFFERS]
        if (wanted := sum(map(len, batch))) > _MAX_CALL_BYTES:
            batch = [views[0][:_MAX_CALL_BYTES]]
        if not (moved := call(file, batch)):
            raise EOFError
        views = views[_MAX_BUFFERS:] if moved == wanted else _after(views, moved)


def _after(views: list[memoryview], count: int) -> list[memoryview]:
    """Return what follows the first `count` bytes of the views."""
    for number, view in enumerate(views):
        if count < len(view):
            return [view[count:], *views[number + 1 :]]
        count -= len(view)
    return []
