"""Signals a real server while it loads or streams, and checks that all its processes end."""

import time

import psutil

from tests.support.server import SMOL

FLAGS = ("--dtype", "float32", "--tokenizer", SMOL)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stop(server, number):
    """Signal only the API server, and return the seconds until every process has ended."""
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
    assert "metal_plugin/" not in server.log, server.log[-3000:]  # A traceback would name it.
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
