"""The front's start and end, and what it leaves behind, with stand-in children."""

import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.gateway.support import (
    environment,
    fake_model,
    flag_of,
    front,
    is_gone,
    serve_command,
    wait_for,
)

pytestmark = pytest.mark.slow


def remains(served):
    """Return a function that lists the present children's processes and folders that are left."""
    processes = served.descendants()
    folders = [Path(flag_of(server, "--uds")).parent for server in served.servers().values()]
    assert folders and all(folder.stat().st_mode & 0o777 == 0o700 for folder in folders)
    assert all(len(os.fsencode(folder)) + 37 < 104 for folder in folders)
    return lambda: [*(p for p in processes if not is_gone(p)), *filter(Path.exists, folders)]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_the_front(tmp_path, number):
    fake_model(tmp_path / "models/streaming", has_helper=True)
    fake_model(tmp_path / "models/loading", has_helper=True, load_seconds=60)
    (long := tmp_path / ("long" * 20)).mkdir()
    with (
        front(tmp_path, "--models-dir=models", TMPDIR=long, KEEP_ALIVE_SECONDS=0.01) as served,
        served.stream("streaming", max_tokens=10**4, token_seconds=0.01) as streaming,
    ):
        served.wait_for_state("streaming", "ready")
        with served.stream("loading") as loading:
            wait_for(lambda: len(served.descendants()) == 6)
            left = remains(served)
            served.process.send_signal(number)
            if number == signal.SIGTERM:
                assert b"shutting down" in streaming.read() and b"shutting down" in loading.read()
                assert served.process.wait(10) == 0 and "Traceback" not in served.log
            wait_for(lambda: not left(), seconds=10)


def test_a_killed_child_or_keeper_leaves_nothing_and_an_idle_one_ends(tmp_path):
    folder = fake_model(tmp_path / "model", has_helper=True)
    with front(tmp_path, "model", "--idle-seconds=0.1", KEEP_ALIVE_SECONDS=0.01) as served:
        for is_loading, is_keeper in ((False, False), (False, True), (True, False)):
            if is_loading:
                (folder / "hold").touch()
            with served.stream("model", max_tokens=10**4, token_seconds=0.01) as stream:
                lines = stream.iter_lines()
                assert is_loading or any("word" in line for line in lines)
                wait_for(lambda: len(served.descendants()) == 3)
                left, server = remains(served), served.servers()["model"]
                (server.parent() if is_keeper else server).kill()
                assert "The server was killed" in "".join(lines)
            wait_for(lambda left=left: not left())
        (folder / "hold").unlink()
        assert served.chat().is_success
        left = remains(served)
        served.wait_for_state("model", "asleep")
        served.wait_for_state("model", "stopped")
        assert not left() and served.status("model")["counters"]["generation_tokens"] == 3

        # With no key, only names that no other site can have are taken.
        for host, status in (("example.com:8000", 403), ("localhost:1", 200), ("[::1]:1", 200)):
            assert served.http.get("/v1/models", headers={"host": host}).status_code == status
        assert psutil.Process(served.process.pid).memory_info().rss < 150 * 10**6


def test_a_start_that_hangs_fails_and_one_follows_files_that_moved(tmp_path):
    (fake_model(tmp_path / "first/hung") / "hold").touch()
    fake_model(tmp_path / "first/moved")
    fake_model(tmp_path / "second/moved")
    with front(tmp_path, "--models-dir=first", "--models-dir=second", HUNG_SECONDS=4) as served:
        assert "hung could not start: It made no progress" in served.chat("hung").text
        shutil.rmtree(tmp_path / "first/moved")
        assert served.chat("moved").is_success


@pytest.mark.parametrize(
    ("arguments", "config", "expected"),
    [
        (["model"], "version = 1", "is in use"),
        (["org/absent"], "version = 1", "hf download"),
        ([], "version = ", "config.toml"),
        ([], "version = 1\n[flags]\nmodel = '--additional-config 7'", "--additional-config"),
    ],
)
def test_a_mistake_gives_one_line(tmp_path, arguments, config, expected):
    fake_model(tmp_path / "model")
    (tmp_path / "config.toml").write_text(config)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = serve_command(*arguments, "--config=config.toml", f"--port={port}", real=True)
        options = {"cwd": tmp_path, "env": environment(tmp_path), "timeout": 60}
        result = subprocess.run(command, capture_output=True, text=True, **options)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1 and line.startswith("error: ") and expected in line
