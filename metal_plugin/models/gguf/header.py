"""Reads the header of one GGUF file, from the disk or from the Hub.

The `gguf` package's reader needs a local file, takes ten seconds and half a gigabyte for a usual
vocabulary, and trusts every count. This one takes any stream, and refuses a damaged header quickly.
"""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_STRUCT_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
# No model comes near these limits.
_MAX_ENTRIES, _MAX_ITEMS, _MAX_STRING, _MAX_DIMS = 2**16, 2**22, 2**26, 4

Metadata = dict[str, Any]


class Tensor(NamedTuple):
    file: Path
    offset: int  # This counts from the start of the file.
    shape: tuple[int, ...]  # The axes are in MLX's order, which is the reverse of the file's.
    type_id: int


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, Tensor]
    file_size: int


class UnusableFile(ValueError):
    """A GGUF file cannot be served. The message names the file, the cause and the fix."""


def damaged(file: Path, cause: str) -> UnusableFile:
    return UnusableFile(
        f"{file} is truncated or damaged ({cause}). Delete it and download it again."
    )


def unsupported(file: Path, what: str) -> UnusableFile:
    return UnusableFile(
        f"{file} has {what}, which metal-plugin cannot serve from GGUF. Serve the model's MLX or "
        "safetensors release."
    )


def read_header(stream: BinaryIO, file: Path) -> Header:
    """Return all of the header in `stream`. Errors name `file`."""
    reader = _Reader(stream, file)
    metadata = dict(reader.entries())
    table = [reader.tensor() for _ in range(reader.num_tensors)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise damaged(file, f"its alignment is {alignment!r}")
    start = -(-stream.tell() // alignment) * alignment
    tensors = {name: tensor._replace(offset=start + tensor.offset) for name, tensor in table}
    if len(tensors) < len(table):
        raise damaged(file, "two of its tensors have one name")
    return Header(metadata, tensors, stream.seek(0, io.SEEK_END))


def read_settings(file: Path) -> Metadata:
    """Return the metadata that precedes the tokenizer's, which takes far longer to read."""
    with file.open("rb") as stream:
        return dict(_Reader(stream, file).entries(until="tokenizer."))


def has_magic(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(_MAGIC)) == _MAGIC


class _Reader:
    def __init__(self, stream: BinaryIO, file: Path) -> None:
        self._stream, self._file = stream, file
        if self._bytes(len(_MAGIC)) != _MAGIC:
            raise damaged(file, "it does not start as a GGUF file does")
        if (version := self._number("I")) not in _VERSIONS:
            raise ValueError(
                f"{file} is in version {version} of GGUF, and metal-plugin reads little-endian "
                "files of versions 2 and 3. Download another build of the model."
            )
        self.num_tensors = self._count("Q", _MAX_ENTRIES, "tensors")
        self._num_entries = self._count("Q", _MAX_ENTRIES, "settings")

    def entries(self, until: str | None = None) -> Iterator[tuple[str, Any]]:
        """Yield the metadata, up to the first key that starts with `until`."""
        for _ in range(self._num_entries):
            key = self._string()
            if until and key.startswith(until):
                return
            yield key, self._value(self._number("I"))

    def tensor(self) -> tuple[str, Tensor]:
        name, num_dims = self._string(), self._count("I", _MAX_DIMS, "axes in a tensor")
        shape = [self._count("Q", 2**31 - 1, "values along an axis") for _ in range(num_dims)]
        type_id, offset = self._number("I"), self._number("Q")
        return name, Tensor(self._file, offset, tuple(reversed(shape)), type_id)

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            value = self._numbers(self._code(kind), 1)[0]
            # A float32 has seven digits, so that 0.7 was stored as 0.699999988.
            return float(f"{value:.7g}") if self._code(kind) == "f" else value
        kind, count = self._number("I"), self._count("Q", _MAX_ITEMS, "items in a list")
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        return list(self._numbers(self._code(kind), count))

    def _code(self, kind: int) -> str:
        if kind not in _STRUCT_CODES:
            raise damaged(self._file, f"a setting has the unknown type {kind}")
        return _STRUCT_CODES[kind]

    def _string(self) -> str:
        return self._bytes(self._count("Q", _MAX_STRING, "bytes in a text")).decode(
            errors="replace"
        )

    def _count(self, code: str, limit: int, what: str) -> int:
        if (count := self._number(code)) > limit:
            raise damaged(self._file, f"its header claims {count:,} {what}")
        return count

    def _number(self, code: str) -> int:
        return int.from_bytes(self._bytes(struct.calcsize(code)), "little")

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._bytes(count * struct.calcsize(code)))

    def _bytes(self, size: int) -> bytes:
        if len(data := self._stream.read(size)) < size:
            raise damaged(self._file, "it ends within its header")
        return data
