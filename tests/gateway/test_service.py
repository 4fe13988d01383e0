import os
import plistlib
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import httpx
import psutil
import pytest
from huggingface_hub import constants

from metal_plugin import cli
from metal_plugin.cli.service import LABEL
from tests.gateway.disk import write_model
from tests.gateway.support import environment, is_gone, wait_for


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A scratch home, whose stand-in launchctl comes first on the PATH, also on a Mac."""
    home = tmp_path / "Ann & <Bo>"
    for name in ("bin", "launchd", "work"):
        (home / name).mkdir(parents=True)
    command = shlex.join([sys.executable, str(Path(__file__).with_name("launchctl.py"))])
    (launchctl := home / "bin/launchctl").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    launchctl.chmod(0o755)
    monkeypatch.chdir(home / "work")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    variables = environment(home, PATH=home / "bin", HF_HUB_CACHE=home / "hub", SUDO_USER="")
    with mock.patch.dict(os.environ, variables, clear=True):
        yield home
        (home / "launchd/no_login").unlink(missing_ok=True)
        subprocess.run([launchctl, "bootout", f"gui/{os.getuid()}/{LABEL}"], capture_output=True)


@pytest.fixture
def service(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main(["service", *map(str, arguments)])
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def job_file(home):
    return home / f"Library/LaunchAgents/{LABEL}.plist"


def job_process(home):
    return psutil.Process(int((home / f"launchd/{LABEL}.pid").read_text()))


@pytest.mark.slow
def test_it_is_installed_replaced_and_removed(home, service, port):
    write_model(home / "work/my models/org/chat")
    (home / f"launchd/{LABEL}.disabled").touch()
    flags = ("--models-dir", "my models", "--port", port)
    code, output = service("install", *flags, "--api-key", "first-secret")
    assert (code, "secret" in output) == (0, False)
    assert f"answers at http://127.0.0.1:{port}" in output

    def ask(key):
        url, headers = f"http://127.0.0.1:{port}/v1/models", {"x-api-key": key}
        return httpx.get(url, headers=headers, trust_env=False)

    assert [card["id"] for card in ask("first-secret").json()["data"]] == ["org/chat"]
    first = job_process(home)
    assert "secret" not in " ".join(first.cmdline())

    job_file(home).chmod(0o644)
    os.environ["VLLM_API_KEY"] = "second-secret"
    assert service("install", *flags)[0] == 0
    assert is_gone(first)
    assert [ask(key).status_code for key in ("first-secret", "second-secret")] == [401, 200]
    holders = [
        file for file in home.rglob("*") if file.is_file() and b"secret" in file.read_bytes()
    ]
    assert [(file, file.stat().st_mode & 0o777) for file in holders] == [(job_file(home), 0o600)]

    second = job_process(home)
    assert service("uninstall") == (0, "The service is removed.\n")
    assert is_gone(second) and not list(job_file(home).parent.iterdir())
    assert service("status")[0] == 1


@pytest.mark.slow
def test_a_job_that_fails_at_login_shows_the_end_of_its_log(home, service, port):
    (home / "launchd/no_login").touch()
    Path("my.toml").write_text("version = 1")
    service("install", "--port", port, "--config", "my.toml")
    Path("my.toml").write_text("version = 7")
    (home / "launchd/no_login").unlink()
    subprocess.run(["launchctl", "bootstrap", f"gui/{os.getuid()}", job_file(home)], check=True)
    wait_for(lambda: (home / "Library/Logs/metal-plugin.log").read_text().endswith("\n"))
    code, output = service("status")
    assert code == 1
    assert "does not answer" in output and "Its version is 7" in output


def test_the_job_needs_neither_this_folder_nor_this_shell(home, service, port):
    """With nobody logged in at the screen, launchd refuses, and the job waits for a login."""
    (home / "launchd/no_login").touch()
    write_model(home / "work/mine"), write_model(home / "work/shelf/org/chat")
    Path("my.toml").write_text('version = 1\n[aliases]\ncoder = "org/chat"')
    os.environ["HF_TOKEN"] = "unrelated"
    flags = ("--config", "my.toml", "--models-dir", "shelf", "--kv-offloading-size", 0)
    code, output = service("install", "coder", "mine", *flags, "--port", port)
    assert code == 1 and "Could not find domain" in output

    job = plistlib.loads(job_file(home).read_bytes())
    assert Path(job["ProgramArguments"][0]).name == "metal-plugin"
    assert job["ProgramArguments"][1:] == [
        *("serve", "org/chat", f"{home}/work/mine", f"--models-dir={home}/work/shelf"),
        *(f"--port={port}", f"--config={home}/work/my.toml", "--kv-offloading-size=0.0"),
    ]
    assert job["EnvironmentVariables"]["HF_HUB_CACHE"] == str(home / "hub")
    assert "HF_TOKEN" not in job["EnvironmentVariables"]
    assert job["ProcessType"] == "Interactive"
    assert "not loaded" in service("status")[1]
    job_file(home).write_text("<plist")
    assert "damaged" in service("status")[1]
    assert service("uninstall") == (0, "The service is removed.\n")
    assert service("uninstall") == (0, "The service is not installed.\n")


def test_a_mistake_is_one_line_and_installs_nothing(home, service, port):
    Path("broken.toml").write_text("version =")

    def refusal(*arguments):
        code, output = service("install", "--port", port, *arguments)
        assert code == 1 and output.count("\n") == 1 and not job_file(home).exists()
        return output

    assert "hf download" in refusal("org/absent")
    assert "not valid TOML" in refusal("--config", "broken.toml")
    assert "empty --api-key" in refusal("--api-key", "")
    with socket.create_server(("127.0.0.1", port)):
        assert f"Port {port} is in use" in refusal()
    Path("broken.toml").write_text('version = 1\n[flags]\na = "--additional-config 7"')
    assert "flags of a" in refusal("--config", "broken.toml")
    for backend, cause in (("off", "is off"), ("metl", "not a backend")):
        os.environ["METAL_PLUGIN_BACKEND"] = backend
        assert cause in refusal()
    os.environ["SUDO_USER"] = "ann"
    assert "without sudo" in refusal()
    os.environ["PATH"] = str(home / "work")
    assert "needs macOS" in refusal()
