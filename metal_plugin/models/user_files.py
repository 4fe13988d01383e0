"""Reads the small files that users edit or download, with errors that name the file and the fix."""

import codecs
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_LFS_POINTER = b"version https://git-lfs"


class ValueKinds(NamedTuple):
    """Patterns for the dotted keys of a JSON file that hold each kind of value."""

    integers: str
    numbers: str
    booleans: str


def is_present(file: Path) -> bool:
    """Return whether the folder has an entry of this name, which may be a dangling link."""
    return file.is_symlink() or file.exists()


def check_downloaded(file: Path) -> None:
    """Refuse a file that only stands in for its content, or that cannot be read."""
    if file.is_symlink() and not file.exists():
        raise ValueError(
            f"{file} is a link to {file.readlink()}, which is missing. Download it again, or copy "
            "the folder with `cp -RL`, which follows links."
        )
    try:
        with file.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
    except OSError as error:
        raise ValueError(f"Cannot read {file} ({error.strerror}). Make it readable.") from None
    if start == _LFS_POINTER:
        raise ValueError(f"{file} is only a Git LFS pointer. Run `git lfs pull` in its folder.")


def read_text(file: Path) -> str:
    """Return a file's text. transformers takes only UTF-8, with no byte-order mark."""
    check_downloaded(file)
    data = file.read_bytes()
    if data.startswith(codecs.BOM_UTF8):
        raise ValueError(f"{file} starts with a byte-order mark. Save it as UTF-8 without one.")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 ({error}). Save it as UTF-8.") from None


def read_json(file: Path, any_encoding: bool = False) -> dict[str, Any]:
    """Return a file's JSON object. `any_encoding` is for files that transformers never reads."""
    check_downloaded(file)
    content = file.read_bytes() if any_encoding else read_text(file)
    try:
        parsed = json.loads(content)
    except ValueError as error:
        cause = error if content.strip() else "it is empty"
        raise ValueError(
            f"{file} is not valid JSON ({cause}). Correct it, or download it again."
        ) from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{file} holds no JSON object. Correct it, or download it again.")
    return parsed


def check_values(source: object, config: dict[str, Any], kinds: ValueKinds) -> None:
    """Refuse a value of the wrong kind, such as a quoted number. Any value may be null."""
    for key, value in _leaves(config):
        if re.fullmatch(kinds.integers, key):
            wanted, fits = "an integer", isinstance(value, int)
        elif re.fullmatch(kinds.numbers, key):
            wanted, fits = (
                "a finite number",
                isinstance(value, int | float) and math.isfinite(value),
            )
        else:  # Python would take "false" for true.
            wanted = "true or false"
            fits = not (isinstance(value, str) and re.fullmatch(kinds.booleans, key))
        if not fits:
            quotes = ", with no quotes" if isinstance(value, str) else ""
            raise ValueError(f"{key} is {json.dumps(value)} in {source}. Make it {wanted}{quotes}.")


def _leaves(value: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value that is not null with its dotted key, which a list's items share."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, key)
    elif value is not None:
        yield key, value
