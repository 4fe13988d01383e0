"""Runs each check in a process of its own, and writes the report.

A wrong shader can crash or hang a process, and that must cost only its own entry.
"""

import argparse
import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypedDict

from metal_plugin.backend import VARIABLE, Backend, is_active, selected_backend
from metal_plugin.cli.mac_report.checks import CHECKS, OUT_OF_REACH, Outcome, Status
from metal_plugin.cli.mac_report.privacy import Redactor
from metal_plugin.models.families.defaults import REPORT_MODEL
from metal_plugin.models.stores import full_path
from metal_plugin.network import LOOPBACK

FORMAT_VERSION = 1  # Raise this when a documented key is removed, or changes its meaning.
_PACKAGES = ("metal-plugin", "vllm", "mlx", "mlx-lm", "mlx-vlm", "torch", "transformers", "psutil")
_MAX_LOG_LINES = 80
_ENVIRONMENT = {
    "VLLM_HOST_IP": LOOPBACK,
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "INFO",
    "VLLM_LOGGING_COLOR": "0",
    "PYTHONUNBUFFERED": "1",  # A process that is killed would otherwise lose the end of its log.
    "TQDM_DISABLE": "1",
}


class Entry(TypedDict):
    """One check in the report. `log` has the log's end if it failed, and otherwise any warnings."""

    status: Status
    summary: str
    figures: object
    seconds: float
    log: list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    help_text = "a model, as `vllm serve` takes it (default: %(default)s)"
    add("model", nargs="?", default=REPORT_MODEL, help=help_text)
    help_text = "the file to write (default: %(default)s)"
    add("--output", type=Path, default="metal-report.json", metavar="FILE", help=help_text)
    help_text = f"run only these, of {', '.join(CHECKS)}"
    add("--checks", nargs="+", choices=CHECKS, default=CHECKS, metavar="NAME", help=help_text)
    help_text = "for each check, with any download (default: %(default)s)"
    add("--time-limit", type=_seconds, default=900, metavar="SECONDS", help=help_text)


def run(options: argparse.Namespace) -> int | str:
    """Run the checks and write the report. The result is meant for `sys.exit`."""
    try:
        backend = selected_backend() if is_active() else Backend.PORTABLE
    except ValueError as error:
        return f"metal-plugin report: {error}"
    model, is_folder = options.model, Path(options.model).exists()
    if is_folder:
        model = str(full_path(Path(model)))
    elif not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(:[\w.-]+)?", model):
        return f"metal-plugin report: {model} is neither a folder nor a Hugging Face id."
    redactor = Redactor([model] if is_folder else [])
    notes = [] if is_active() else [f"The plugin is off here, so this used {VARIABLE}={backend}."]
    skipped = dict.fromkeys(CHECKS, "the command was interrupted") | OUT_OF_REACH
    skipped |= {name: "--checks left it out" for name in CHECKS if name not in options.checks}
    entries = {name: _entry(Outcome("not run", why), redactor) for name, why in skipped.items()}
    report = {
        "format_version": FORMAT_VERSION,
        "system": redactor.text(f"{platform.platform()}, Python {platform.python_version()}"),
        "versions": {name: _version(name) for name in _PACKAGES},
        "backend": backend,
        "model": "a local folder" if is_folder else redactor.text(model),
        "notes": notes,
        "checks": entries,
    }

    def save() -> None:
        options.output.write_text(json.dumps(report, indent=2) + "\n")

    try:
        save()
    except OSError as error:
        return f"metal-plugin report: Cannot write the report ({error}). Choose another --output."
    environment = os.environ | _ENVIRONMENT | {VARIABLE: backend}
    for line in notes:
        print(line)
    for name in entries:
        if name in options.checks:
            command = [sys.executable, "-m", __package__, name, model]
            entries[name] = run_check(command, environment, options.time_limit, redactor)
            save()  # A kernel panic or Ctrl-C then leaves the checks so far.
        print(f"{entries[name]['status']:<8} {name}: {entries[name]['summary']}", flush=True)
    print(f"Wrote {options.output}. Please read it, and attach it to an issue.", file=sys.stderr)
    return int(any(entry["status"] == "failed" for entry in entries.values()))


def run_check(
    command: Sequence[str], environment: Mapping[str, str], time_limit: int, redactor: Redactor
) -> Entry:
    """Run `command` with one more argument, the file in which it is to save its `Outcome`."""
    started = time.perf_counter()
    with TemporaryDirectory() as folder:
        outcome_file, log_file = Path(folder, "outcome.json"), Path(folder, "log")
        with log_file.open("wb") as log:
            # In a session of its own, the check can be ended together with its engine and workers.
            process = subprocess.Popen(
                [*command, str(outcome_file)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            exit_code = process.wait(time_limit)
        except subprocess.TimeoutExpired:
            exit_code = None
        finally:
            # For a group that has only ended processes, macOS raises the second error.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        lines = log_file.read_text(errors="replace").strip().splitlines()
        outcome = Outcome("failed", "it saved no outcome")
        with suppress(FileNotFoundError, json.JSONDecodeError):
            outcome = Outcome(**json.loads(outcome_file.read_text()))
    # A crash at exit fails a check too, since that is where torch's device calls have crashed.
    if exit_code != 0:
        outcome = Outcome("failed", _why_it_ended(exit_code, time_limit, lines), outcome.figures)
    if outcome.status != "failed":
        lines = [line for line in lines if re.search(r"\b(WARNING|ERROR)\b", line)]
    return _entry(outcome, redactor, time.perf_counter() - started, lines[-_MAX_LOG_LINES:])


def _why_it_ended(exit_code: int | None, time_limit: int, log: Sequence[str]) -> str:
    if exit_code is None:
        return f"it did not end within {time_limit} s, which --time-limit can raise"
    if exit_code < 0:
        return f"it crashed with signal {-exit_code} ({signal.strsignal(-exit_code)})"
    errors = [line for line in log if re.match(r"[\w.]+(Error|Exception|Model|Mismatch): ", line)]
    return errors[-1] if errors else f"it exited with code {exit_code}"


def _entry(
    outcome: Outcome, redactor: Redactor, seconds: float = 0.0, log: Sequence[str] = ()
) -> Entry:
    return {
        "status": outcome.status,
        "summary": redactor.text(outcome.summary),
        "figures": redactor.tree(outcome.figures),
        "seconds": round(seconds, 1),
        "log": [redactor.text(line) for line in log],
    }


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _seconds(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds")
    return int(text)
