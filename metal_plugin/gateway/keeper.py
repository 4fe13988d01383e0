"""Runs one server, and leaves nothing of it behind when either it or the front ends.

Usage: python keeper.py FOLDER COMMAND...

macOS cannot signal a process when its parent dies. So this small process leads the server's
process group, and reads a pipe that only the front holds. That pipe closes however the front ends.
The front writes to it once the server is ready, and so may have conversations to save.
It imports only the standard library.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread
from typing import IO

ENDED = "The server has ended"  # This starts the last line, unless the server or this was killed.
_SAVING_SECONDS = 20  # An engine takes up to 15 seconds to save its conversations to the disk.
_LEAVING_SECONDS = 2  # The server's own children get this long to notice that it has ended.


def main(folder: str, *command: str) -> None:
    is_over, is_ready = Event(), Event()

    def watch_front() -> None:
        while sys.stdin.buffer.read(1):
            is_ready.set()

    def end_after(wait: Callable[[], object]) -> None:
        wait()
        is_over.set()

    try:
        signal.signal(signal.SIGTERM, lambda number, frame: is_over.set())
        server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        relay = Thread(target=_relay, args=[server.stdout])
        relay.start()
        for wait in (watch_front, server.wait):
            Thread(target=end_after, args=[wait]).start()
        is_over.wait()
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(_SAVING_SECONDS if is_ready.is_set() else 0)
        server.kill()
        status = server.wait()
        relay.join(_LEAVING_SECONDS)  # The output ends with the last process that shares it.
        if status != -signal.SIGKILL:
            _write(f"{ENDED}, with status {status}.\n".encode())
    except OSError as error:
        _write(f"error: {error}\n{ENDED}.\n".encode())
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)


def _relay(output: IO[bytes]) -> None:
    for line in output:
        _write(line)


def _write(line: bytes) -> None:
    with suppress(OSError):  # The server can still log, and shut down, once the front has gone.
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
