"""The install script's checks, on pretended Macs."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("chip", "macos", "python", "message"),
    [
        ("0", "15.2", "echo x86_64", "Intel processor"),
        ("1", "14.7.1", "echo arm64", "Update to macOS 15"),
        ("1", "26.1", "echo x86_64", "Rosetta. Install a native Python"),
        ("1", "15.0", "exit 1", "no Python 3.11 to 3.14"),
    ],
)
def test_an_unsuitable_mac_gets_one_message(tmp_path, chip, macos, python, message):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    tools = {
        "uname": "echo Darwin",
        "sysctl": f"echo {chip}",
        "sw_vers": f"echo {macos}",
        "py": python,
    }
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "PYTHON": "py"}
    done = subprocess.run([tmp_path / "scripts/serve.sh"], env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert message in done.stderr
    assert done.stderr.count("\n") == 1
    assert not (tmp_path / ".venv").exists()
