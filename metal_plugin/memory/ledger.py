"""The files in which one user's engines on one machine record their memory plans.

A file that cannot be read, is of another version, or belongs to a process that has ended counts
for nothing. The gateway reads these files too, so this module imports neither vLLM nor MLX.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_VERSION = 1
# psutil shifts a process's start time when the system's clock is adjusted, and on macOS by a
# different amount in each process that asks. Times within this many seconds count as the same.
_CLOCK_SLACK = 60


class Claim(NamedTuple):
    engine: str  # The workers of one engine have divided the memory already.
    pid: int
    started: float  # When that process started, since its id can be used again.
    total: int  # The bytes of the worker's plan.
    is_allocated: bool


def claims_folder() -> Path:
    """Return the claims' place under vLLM's cache root."""
    caches = Path(os.getenv("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.getenv("VLLM_CACHE_ROOT", caches / "vllm"), "metal_plans").expanduser()


def write_claim(file: Path, engine: str, total: int, is_allocated: bool) -> None:
    """Record a claim of this process, in one step."""
    claim = Claim(engine, os.getpid(), psutil.Process().create_time(), total, is_allocated)
    unfinished = file.with_suffix(".tmp")
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished.write_text(json.dumps({"version": _VERSION, "claim": claim._asdict()}))
    unfinished.replace(file)


def read_claims(folder: Path) -> dict[str, Claim]:
    """Return the claims of the workers that are running, by the names of their files."""
    claims = {}
    for file in folder.glob("*.json"):
        with suppress(OSError, ValueError, TypeError, KeyError, psutil.Error):
            saved = json.loads(file.read_bytes())
            if saved["version"] != _VERSION:
                continue
            claim = Claim(**saved["claim"])
            if _is_running(claim):
                claims[file.name] = claim._replace(total=int(claim.total))
            else:
                file.unlink()
    return claims


def _is_running(claim: Claim) -> bool:
    try:
        process = psutil.Process(claim.pid)
        is_same = abs(process.create_time() - claim.started) <= _CLOCK_SLACK
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
