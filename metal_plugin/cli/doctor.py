"""`metal-plugin doctor`. It imports MLX and vLLM late, so that it can report them broken."""

import json
import os
import platform
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.metadata import PackageNotFoundError, version

from metal_plugin.backend import VARIABLE, is_active, selected_backend
from metal_plugin.cli.report import Report, as_text
from metal_plugin.platform.install import check_install

_PACKAGES = ("metal-plugin", "vllm", "mlx", "mlx-lm", "torch", "transformers")


def run(model: str | None, mac: int | None, as_json: bool, tuning: str | None = None) -> int:
    """Print the report, and return the exit code.

    `mac` is another Mac's memory in gigabytes. `tuning` is "redo" or "skip", for the tuner.
    """
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    report: Report = {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "versions": {name: _version(name) for name in _PACKAGES},
        "notes": [],
        "checks": {},
    }
    if not is_active():
        os.environ[VARIABLE] = "portable"
        report["notes"].append(f"The plugin is off. To serve, set {VARIABLE}=portable, as here.")

    def check(name: str, run_check: Callable[[], str]) -> bool:
        try:
            with redirect_stdout(sys.stderr):
                report["checks"][name] = {"ok": True, "detail": run_check()}
        except Exception as error:  # The doctor's job is to report whatever is wrong.
            # pydantic wraps the errors of vLLM's config hooks.
            detail = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
            report["checks"][name] = {"ok": False, "detail": detail.removeprefix("Value error, ")}
        return report["checks"][name]["ok"]

    if check("install", _install):
        check("shaders", _shaders)
        if model:
            check("plan", lambda: _plan(model, mac, report, tuning))
    print(json.dumps(report, indent=2) if as_json else as_text(report))
    return 0 if all(result["ok"] for result in report["checks"].values()) else 1


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _install() -> str:
    check_install()
    from metal_plugin.memory.device import read_device
    from metal_plugin.platform.registry import register_config_parser

    register_config_parser()  # This fails if vLLM chose another platform.
    return f"the {selected_backend()} backend, on {read_device().name}"


def _shaders() -> str:
    from metal_plugin.kernels.selfcheck.every_shader import check_every_shader

    backend = selected_backend()
    if backend == "portable":
        return "not used by this backend"
    check_every_shader(backend)
    return "they match their plain-MLX twins"


def _plan(model: str, mac: int | None, report: Report, tuning_action: str | None = None) -> str:
    from vllm import EngineArgs

    from metal_plugin.cli.planning import report_plan
    from metal_plugin.memory.claims import MemoryClaim
    from metal_plugin.memory.device import read_device, typical_mac

    device = typical_mac(mac) if mac else MemoryClaim().beside_others(read_device())
    # Offline, the constructor would take any name that is not a path for a Hugging Face id.
    arguments = EngineArgs(os.curdir)
    arguments.model = model
    report_plan(arguments, device, report, tuning_action, is_other_mac=bool(mac))
    return f"{model} fits {device.name}"
