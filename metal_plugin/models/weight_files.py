"""Decides which of a folder's safetensors files hold the model. It needs no MLX."""

import json
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError, safe_open

from metal_plugin.log import logger
from metal_plugin.models.user_files import check_downloaded

WEIGHTS = "model*.safetensors"  # These are the files that mlx-lm reads.
INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")
# A file with such a name holds a whole model or an adapter, so it is never a sidecar.
_WHOLE = re.compile(r"model(\W+(copy|\d).*|.*-of-\d+)?\.safetensors|.*(consolidated|adapter).*")
_UNFINISHED = (".incomplete", ".part", ".partial", ".crdownload", ".download", ".aria2", ".icloud")
_SAMPLE_BYTES = 1024

Header = dict[str, dict[str, Any]]  # Each tensor's `dtype`, `shape` and `data_offsets`.


def model_files(folder: Path) -> list[Path]:
    """Return the files that the index names, or without a valid index, all of `WEIGHTS`.

    A converted checkpoint often carries its source's index, none of whose files is there.
    """
    present, indexed = _safetensors(folder), set(indexed_names(folder))
    files = [file for file in present if file.name in indexed]
    return files or [file for file in present if fnmatch(file.name, WEIGHTS)]


def indexed_names(folder: Path) -> list[str]:
    """Return the model's files according to the index, without any sidecars that it lists."""
    try:
        names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        return [name for name in names if fnmatch(name, WEIGHTS)] or names
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []  # mlx-lm needs no index.


def sidecar_files(folder: Path, tensors: re.Pattern[str]) -> list[Path]:
    """Return the files beside the model's own that hold tensors with matching names."""
    found = []
    for file in sorted(set(_safetensors(folder)) - set(model_files(folder))):
        if _WHOLE.fullmatch(file.name):
            continue
        try:
            if any(map(tensors.search, read_header(file))):
                found.append(file)
        except ValueError as error:
            logger.warning("Leaving a file out: %s", error)
    return found


def check_complete(folder: Path) -> list[Path]:
    """Return the model's files, or raise an error that names one that is missing or damaged."""
    files = model_files(folder)
    names = {file.name for file in files}
    if names & set(indexed := indexed_names(folder)):
        missing = [name for name in indexed if _SHARD.fullmatch(name) and name not in names]
    else:
        missing = _missing_shards(names)
    if missing or not files:
        problem = f"{folder} has no {WEIGHTS} files"
        problem = f"{folder / missing[0]} is missing" if missing else problem
        if unfinished := sorted(f.name for f in folder.iterdir() if f.suffix in _UNFINISHED):
            problem += f", and {unfinished[0]} is an unfinished download"
        fix = "Download the checkpoint again (with the network on)"
        convert = ", or convert it: mlx_lm.convert --hf-path SOURCE --mlx-path FOLDER"
        raise ValueError(f"{problem}. {fix}{'.' if missing else convert}")
    check_unambiguous(files)
    return files


def check_unambiguous(files: Sequence[Path]) -> None:
    """Refuse files that give one tensor two values. A plain copy of a file does no harm."""
    first: dict[str, tuple[Path, Header]] = {}
    for file in files:
        header = read_header(file)
        for name, tensor in header.items():
            other, theirs = first.setdefault(name, (file, header))
            if other != file and sample(file, [tensor]) != sample(other, [theirs[name]]):
                raise ValueError(
                    f"{other} and {file.name} hold different weights for {name}. Move the one "
                    "that is left over out of the folder."
                )


def read_header(file: Path) -> Header:
    """Return a file's tensors by name, or raise an error that names the file."""
    check_downloaded(file)
    try:
        with safe_open(file, "numpy"):  # MLX does not notice a short file.
            pass
    except (SafetensorError, OSError) as error:
        raise ValueError(
            f"{file} is truncated or damaged ({error}). Delete it and download it again."
        ) from None
    with file.open("rb") as stream:
        header: Header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
    header.pop("__metadata__", None)
    return header


def sample(file: Path, tensors: Sequence[dict[str, Any]]) -> bytes:
    """Return the type, shape, start, middle and end of some of the tensors in a file's header."""
    parts = []
    with file.open("rb") as stream:
        base = 8 + int.from_bytes(stream.read(8), "little")
        for tensor in tensors:
            parts.append(f"{tensor['dtype']}{tensor['shape']}".encode())
            start, stop = tensor["data_offsets"]
            parts.append(sample_range(stream, base + start, stop - start))
    return b"".join(parts)


def sample_range(stream: BinaryIO, start: int, size: int) -> bytes:
    """Return the start, middle and end of a range of a file."""
    parts = []
    for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
        stream.seek(start + offset)
        parts.append(stream.read(min(_SAMPLE_BYTES, size - offset)))
    return b"".join(parts)


def _safetensors(folder: Path) -> list[Path]:
    """List the files that are not hidden. On exFAT, macOS writes a `._NAME` beside each file."""
    return sorted(f for f in folder.iterdir() if fnmatch(f.name, "[!.]*.safetensors"))


def _missing_shards(names: set[str]) -> list[str]:
    for shard in filter(None, map(_SHARD.fullmatch, sorted(names))):
        prefix, digits, suffix, count = shard.groups()
        # Some checkpoints count their shards from 0.
        series = [f"{prefix}{i:0{len(digits)}}{suffix}" for i in range(int(count) + 1)]
        if len(names.intersection(series)) < int(count):
            return [name for name in series[1:] if name not in names]
    return []
