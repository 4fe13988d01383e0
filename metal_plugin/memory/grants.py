"""How a child of `metal-plugin serve` gets its memory from the front.

Only the child can work out its plan, and only the front can make room for it. So the child asks
what to plan for, and then waits for a grant before it allocates its pool. Each question and each
answer is a line of JSON on a Unix socket. The front answers in gateway/fleet.py.
"""

import functools
import json
import os
import socket
from typing import TextIO

VARIABLE = "METAL_PLUGIN_FRONT"  # The front sets this to the socket's path.


def has_front() -> bool:
    return VARIABLE in os.environ


def ask_for_room(loaded: int) -> dict[str, int]:
    """Return the `free` and `claimed` bytes to plan for, with `loaded` bytes of weights read."""
    return _ask(loaded=loaded)


def wait_for_grant(least: int, wanted: int) -> int:
    """Return the size that the plan may have, between these two, once there is room for it."""
    return _ask(least=least, wanted=wanted)["granted"] if has_front() else wanted


def _ask(**question: int) -> dict[str, int]:
    print(json.dumps(question), file=_connection(), flush=True)
    if not (answer := _connection().readline()):
        raise SystemExit("`metal-plugin serve` has ended, so this server does too.")
    return json.loads(answer)


@functools.cache
def _connection() -> TextIO:
    """Return a connection that stays open, so that the front knows at once when an engine ends."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ[VARIABLE])
    return connection.makefile("rw")
