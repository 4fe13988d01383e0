"""Keeps a second signal from ending the engine while it writes its last checkpoints.

Ctrl-C or a supervisor signals the server and its engine together. The engine then stops handling
signals and shuts down, just as the server passes its own signal on.
"""

import multiprocessing
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def leave_interrupts_to_parent() -> None:
    if _is_engine_process():
        signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ignore SIGTERM in an engine that is shutting down. The server kills one that takes long."""
    is_ending = _is_engine_process() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if is_ending:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        yield
    finally:
        if is_ending:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_engine_process() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and multiprocessing.current_process().name.startswith("EngineCore")
