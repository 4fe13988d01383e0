"""The report's checks of the machine and the install.

Each imports its libraries late, so that a broken one fails only the checks that need it.
"""

import io
import json
import re
import shutil
import subprocess
from contextlib import redirect_stdout
from dataclasses import asdict

import psutil

from metal_plugin.cli import doctor
from metal_plugin.cli.mac_report.checks import Outcome, verdict

# The report takes only these facts from MLX, in case a later release adds one that is private.
_DEVICE_KEYS = (
    *("device_name", "architecture", "memory_size", "max_buffer_length"),
    *("max_recommended_working_set_size", "resource_limit"),
)


def check_memory(model: str) -> Outcome:
    """Record the device's facts, and check the plugin's readings of free memory and pressure."""
    import mlx.core as mx

    from metal_plugin.memory.device import gib, read_device
    from metal_plugin.memory.pressure import macos_pressure_level

    device, info, system = read_device(), mx.device_info(), psutil.virtual_memory()
    figures: dict[str, object] = {
        "mlx": {key: info[key] for key in _DEVICE_KEYS if key in info},
        "device": asdict(device),
        "psutil": system._asdict(),
    }
    if not shutil.which("vm_stat"):
        return Outcome("not run", "only macOS has vm_stat", figures)
    text = _output("vm_stat")
    page_size = int(re.findall(r"page size of (\d+) bytes", text)[0])
    counts = {name: int(count) for name, count in re.findall(r'(?m)^"?(.+?)"?: +(\d+)\.$', text)}
    figures["vm_stat"] = {"page size": page_size, **counts}
    figures["sysctl"] = _output(
        "/usr/sbin/sysctl", "iogpu.wired_limit_mb", "kern.memorystatus_level", "vm.swapusage"
    ).splitlines()
    # Free pages change from one reading to the next, so the lower bound has some slack.
    least = counts["Pages free"] * page_size // 2
    most = system.total - counts["Pages wired down"] * page_size
    figures["pressure_level"] = level = macos_pressure_level()
    summary = (
        f"the plan takes {gib(device.free)} as free, {gib(most)} is not wired, and the pressure "
        f"level is {level or 'unknown'}"
    )
    return verdict(least <= device.free <= most and level > 0, summary, figures)


def _output(*command: str) -> str:
    """Return what a program prints, or nothing if this machine does not have it."""
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True).stdout


def check_doctor(model: str) -> Outcome:
    """Run the doctor, which checks the install and the shaders, and plans from the config."""
    with redirect_stdout(io.StringIO()) as output:
        exit_code = doctor.run(model, mac=None, as_json=True)
    findings = json.loads(output.getvalue())
    details = (f"{name}: {result['detail']}" for name, result in findings["checks"].items())
    return verdict(exit_code == 0, "; ".join(details), findings)


def check_torch(model: str) -> Outcome:
    """Pass tensors between torch and MLX, and then make vLLM's device calls at shutdown."""
    import torch
    from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

    import shim_torch

    matches = {}
    devices = dict.fromkeys([torch.device("cpu"), shim_torch.default_device()])
    for device in devices:
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.bool):
            tensor = (1.5 * torch.arange(12).reshape(3, 4)).to(dtype).to(device).T
            array = shim_torch.to_mlx(tensor)
            back = shim_torch.to_torch(array[::-1], device)
            matches[f"{device} {dtype}"] = array.tolist() == tensor.tolist() == back.tolist()[::-1]
    shim_torch.guard_device_calls()
    cleanup_dist_env_and_memory()
    summary = f"{sum(matches.values())} of {len(matches)} round trips keep their values, on "
    return verdict(all(matches.values()), summary + " and ".join(map(str, devices)), matches)
