"""Keeps the tuner's results on the disk, in one small file for each contest on each Mac."""

import functools
import hashlib
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import mlx.core as mx
from pydantic import BaseModel, ValidationError
from vllm import envs

from metal_plugin.backend import selected_backend
from metal_plugin.kernels import shaders
from metal_plugin.log import logger


class Result(BaseModel):
    """What one file holds."""

    format_version: Literal[1] = 1
    mac: dict[str, str]
    contest: str  # This says what was timed, and on which shapes.
    choice: str
    milliseconds: dict[str, float] = {}  # This is empty if the candidates were not timed.
    note: str = ""  # This says why they were not, or why one was left out.


def this_mac() -> dict[str, str]:
    """Return everything but a model's shapes that a timing depends on."""
    return {
        "chip": str(mx.device_info()["device_name"]),
        "macos": platform.mac_ver()[0],
        "mlx": version("mlx"),
        "backend": selected_backend(),
        "shaders": _shaders_digest(),
    }


def load(contest: str) -> Result | None:
    """Return this Mac's result of a contest, or None if there is none that can be read."""
    path = _path(contest)
    try:
        result = Result.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValidationError):
        logger.warning("Ignoring %s, which is damaged or from another release of the plugin.", path)
        return None
    return result if (result.mac, result.contest) == (this_mac(), contest) else None


def save(result: Result) -> None:
    """Store a result. A file that is cut short is only a miss, so the write need not be atomic."""
    path = _path(result.contest)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(result.model_dump_json(indent=2), encoding="utf-8")
    except OSError as error:
        _warn_once(path.parent, error.strerror)


def forget(contest: str) -> None:
    _path(contest).unlink(missing_ok=True)


@functools.cache
def _warn_once(folder: Path, cause: str | None) -> None:
    logger.warning(
        "Could not keep the tuner's results in %s (%s), so the next start will time them again. "
        "Set VLLM_CACHE_ROOT to a folder that you can write to.",
        *(folder, cause),
    )


def _path(contest: str) -> Path:
    name = hashlib.sha256(repr([*map(str, this_mac().values()), contest]).encode()).hexdigest()
    return Path(envs.VLLM_CACHE_ROOT, "metal_tuning", f"{name[:32]}.json")


@functools.cache
def _shaders_digest() -> str:
    names = sorted(path.stem for path in Path(shaders.__file__).parent.glob("[!.]*.metal"))
    return hashlib.sha256("".join(map(shaders.source, names)).encode()).hexdigest()[:16]
