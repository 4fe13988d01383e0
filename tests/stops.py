"""Signals a real server, while it loads and in mid-stream. It takes some minutes.

python -m tests.stops
"""

import signal
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import tiny
from tests.support.server import SMOL, started

FLAGS = ("--dtype", "float32", "--tokenizer", SMOL)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stop(server, number):
    """Signals the API server alone. Returns the seconds until every process has ended."""
    parent = psutil.Process(server.process.pid)
    family = [parent, *parent.children(recursive=True)]
    assert len(family) > 1
    began = time.monotonic()
    parent.send_signal(number)
    while (left := [p for p in family if not gone(p)]) and time.monotonic() < began + 10:
        time.sleep(0.05)
    for process in left:
        process.kill()
    assert not left, f"{left} outlived {number.name}:\n{server.log[-3000:]}"
    assert "metal_plugin/" not in server.log, server.log[-3000:]  # as in a traceback of ours
    return time.monotonic() - began


def stop_in_stream(server, number):
    server.wait_until_ready()
    options = {"max_tokens": 900, "stream": True, "extra_body": {"ignore_eos": True}}
    with server.client.completions.create(model="model", prompt=[5, 6], **options) as stream:
        next(iter(stream))
        return stop(server, number)


def stop_in_load(server, number):
    deadline = time.monotonic() + 300
    while "Loading weights" not in server.log:
        assert time.monotonic() < deadline, server.log
        time.sleep(0.02)
    return stop(server, number)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        small = tiny.save(Path(scratch), "qwen3_5")
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            for moment, model in ((stop_in_load, SMOL), (stop_in_stream, small)):
                with started(model, "portable", *FLAGS) as server:
                    print(
                        f"{number.name}, {moment.__name__}: {moment(server, number):.1f} s",
                        flush=True,
                    )
