"""`metal-plugin service`, which has launchd run `metal-plugin serve` at each login.

Only launchctl's exit statuses are read, since Apple says that its output may change at any time.
"""

import argparse
import os
import plistlib
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from metal_plugin.backend import VARIABLE, is_active, selected_backend
from metal_plugin.cli import models, serve
from metal_plugin.log import printable
from metal_plugin.network import LOOPBACK

LABEL = "metal-plugin.serve"
_KEY = "VLLM_API_KEY"
# launchd reads no shell profile, so the job gets the variables that start like these.
_VARIABLES = (
    *("METAL_PLUGIN_", "VLLM_", "MLX_", "DO_NOT_TRACK"),
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"),
)
_START_SECONDS = 20
_STOP_SECONDS = 40  # launchd kills the job this long after its SIGTERM.

Job = dict[str, Any]  # The contents of a launchd.plist(5).


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_subparsers(dest="action", required=True).add_parser
    serve.add_arguments(add("install", help="serve now and at each login, with these arguments"))
    add("uninstall", help="stop the server, and no longer start it at login")
    add("status", help="say whether it is installed, and whether it answers")


def run(options: argparse.Namespace) -> int:
    """Carry out the action, and return the exit status."""
    try:
        if not shutil.which("launchctl"):
            raise ValueError("A service needs macOS's launchd. Here, run `metal-plugin serve`.")
        if options.action == "install":
            return _install(options)
        return _uninstall() if options.action == "uninstall" else _status()
    except (OSError, ValueError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1


def _install(options: argparse.Namespace) -> int:
    """Check the arguments before anything is changed, and then replace any earlier job."""
    from metal_plugin.gateway.server import listen

    if os.getenv("SUDO_USER"):
        raise ValueError("The service belongs to your own login. Run this without sudo.")
    if options.port == 0 or options.api_key == "":
        raise ValueError("A service needs a --port other than 0, and no empty --api-key.")
    if not is_active():
        raise ValueError(f"The plugin is off. Unset {VARIABLE}, or set it to portable.")
    selected_backend()  # This refuses an unknown one.
    job, old = _make_job(options), _read_job()
    content = plistlib.dumps(job)
    if not (old and _is_loaded() and _address(old)[1] == options.port):
        listen(options.host, options.port).close()  # Another server would pass for the service.
    _stop()

    for folder in (_job_file().parent, _log_file().parent):
        folder.mkdir(parents=True, exist_ok=True)
    _log_file().touch(0o600)
    # A temporary file is made with mode 0600, which keeps the key from other users.
    with tempfile.NamedTemporaryFile(dir=_job_file().parent, delete=False) as file:
        file.write(content)
    Path(file.name).replace(_job_file())

    _launchctl("enable", _target())  # launchd remembers a `disable`, even of a deleted job.
    if (result := _launchctl("bootstrap", _domain(), str(_job_file()))).returncode:
        raise ValueError(
            f"The service is installed, but launchd did not start it ({_cause(result)}). Log in at "
            "the Mac's screen, and allow it under Login Items in System Settings."
        )
    _wait(lambda: _answers(job), _START_SECONDS)
    return _status()


def _uninstall() -> int:
    was_installed = _job_file().exists() or _is_loaded()
    _stop()
    _job_file().unlink(missing_ok=True)
    print("The service is removed." if was_installed else "The service is not installed.")
    return 0


def _status() -> int:
    if not (job := _read_job()):
        state = f"damaged, in {_job_file()}" if _job_file().exists() else "not installed"
        print(f"The service is {state}. Run `metal-plugin service install`.")
        return 1
    host, port = _address(job)
    url, is_up = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", False
    if not _is_loaded():
        print("The service is not loaded. Allow it under Login Items, and install it again.")
    elif is_up := _answers(job):
        print(f"The service answers at {url}, and starts at each login.")
    else:
        print(f"The service does not answer at {url}. Its log ends: {_last_log_line()}")
    print(f"  Command  {printable(shlex.join(job['ProgramArguments']))}")
    print(f"  Key      {'required' if _key(job) else 'none'}")
    print(f"  Job      {_job_file()}\n  Log      {_log_file()}")
    return 0 if is_up else 1


def _make_job(options: argparse.Namespace) -> Job:
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    if options.api_key:  # Other users can see a process's arguments, but not its environment.
        variables[_KEY] = options.api_key
    # System Settings names a login item after its program, so that should not be Python.
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not (program := shutil.which("metal-plugin", path=folders)):
        raise ValueError("The metal-plugin command is not on the PATH. Add its folder.")
    return {
        "Label": LABEL,
        "ProgramArguments": [str(Path(program).absolute()), "serve", *_serve_arguments(options)],
        "EnvironmentVariables": variables,
        "WorkingDirectory": str(Path.home()),
        "KeepAlive": {"SuccessfulExit": False},  # This also starts it at login.
        "ProcessType": "Interactive",  # launchd throttles any other job's CPU and disk.
        "ExitTimeOut": _STOP_SECONDS,
        "StandardOutPath": str(_log_file()),
        "StandardErrorPath": str(_log_file()),
    }


def _serve_arguments(options: argparse.Namespace) -> list[str]:
    """Check the models and the config file, and return arguments that work from any folder."""
    on_disk = models.read_catalog(options)
    named = models.read_catalog(options, options.models).models.values() if options.models else ()
    arguments = [
        model.id if model.id in on_disk.models else str(Path(model.id).expanduser().absolute())
        for model in named
    ]
    arguments += [f"--models-dir={folder}" for folder in options.models_dirs]
    for name, default in vars(_parse_serve([])).items():
        value = getattr(options, name)
        if value != default and name not in ("models", "models_dirs", "api_key"):
            arguments.append(f"--{name.replace('_', '-')}={value}")
    return arguments


def _parse_serve(arguments: list[str]) -> argparse.Namespace:
    serve.add_arguments(parser := argparse.ArgumentParser(exit_on_error=False))
    return parser.parse_known_args(arguments)[0]


def _read_job() -> Job | None:
    try:
        job: Job = plistlib.loads(_job_file().read_bytes())
        _address(job)
    except Exception:  # plistlib, its XML parser and argparse each fail in their own ways.
        return None
    return job


def _address(job: Job) -> tuple[str, int]:
    options = _parse_serve(job["ProgramArguments"][2:])
    host = {"": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}.get(options.host, options.host)
    return host, options.port


def _key(job: Job) -> str | None:
    return job.get("EnvironmentVariables", {}).get(_KEY)


def _answers(job: Job) -> bool:
    """Return whether the job's port has a front. Even its refusal for want of a key says so."""
    from http.client import HTTPConnection, HTTPException

    try:
        with closing(HTTPConnection(*_address(job), timeout=2)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().getheader("Server") == "metal-plugin"
    except (OSError, HTTPException):
        return False


def _stop() -> None:
    """Unload the job, if it is loaded. `bootout` returns before the job has ended."""
    if _is_loaded():
        result = _launchctl("bootout", _target())
        if not _wait(lambda: not _is_loaded(), _STOP_SECONDS + 5):
            raise ValueError(f"launchd has not stopped the service ({_cause(result)}). Try again.")


def _is_loaded() -> bool:
    return _launchctl("print", _target()).returncode == 0


def _launchctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["launchctl", *arguments], capture_output=True, text=True)


def _cause(result: subprocess.CompletedProcess[str]) -> str:
    return result.stderr.strip().partition("\n")[0] or f"exit status {result.returncode}"


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return holds


def _last_log_line() -> str:
    try:
        with _log_file().open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 4096))
            return printable(log.read().decode(errors="replace").splitlines()[-1])
    except (OSError, IndexError):
        return "(nothing)"


def _domain() -> str:
    return f"gui/{os.getuid()}"


def _target() -> str:
    return f"{_domain()}/{LABEL}"


def _job_file() -> Path:
    return Path.home() / f"Library/LaunchAgents/{LABEL}.plist"


def _log_file() -> Path:
    return Path.home() / "Library/Logs/metal-plugin.log"
