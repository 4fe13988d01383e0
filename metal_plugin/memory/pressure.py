"""Says so when the system runs short of memory, which otherwise shows only as slowness."""

import functools
import threading
import time

import psutil

from metal_plugin.log import logger
from metal_plugin.memory.device import gib

_LOW, _RECOVERED = 0.05, 0.10  # shares of the RAM that are available
_SECONDS = 10


def check_pressure(warned: bool) -> bool:
    """Warns once for each spell of pressure. Returns whether one is going on."""
    system = psutil.virtual_memory()
    short = system.available < system.total * (_RECOVERED if warned else _LOW)
    if short and not warned:
        logger.warning(
            "The system has only %s of memory available, and may swap. Close other apps, or "
            "restart with a lower --gpu-memory-utilization or --kv-cache-memory-bytes.",
            gib(system.available),
        )
    return short


@functools.cache
def watch_pressure() -> None:
    def watch() -> None:
        warned = False
        while True:
            time.sleep(_SECONDS)
            warned = check_pressure(warned)

    threading.Thread(target=watch, name="memory pressure", daemon=True).start()
