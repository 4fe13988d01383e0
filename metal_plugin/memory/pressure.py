"""Says so when the system runs short of memory, which otherwise shows only as slowness."""

import ctypes
import functools
import sys
import threading
import time

import psutil

from metal_plugin.log import logger
from metal_plugin.memory.device import gib

_LOW, _RECOVERED = 0.05, 0.10  # shares of the RAM that are available
_SECONDS = 10


def check_pressure(warned: bool, pool: int) -> bool:
    """Warns once for each spell of pressure. Returns whether one is going on."""
    system = psutil.virtual_memory()
    short = system.available < system.total * (_RECOVERED if warned else _LOW)
    short = short or _macos_reports_pressure()
    if short and not warned:
        logger.warning(
            "The system is short of memory, with %s available, and may swap. Close other apps, "
            "or restart with a smaller pool, such as --kv-cache-memory-bytes %d.",
            gib(system.available),
            pool // 2,
        )
    return short


def _macos_reports_pressure() -> bool:
    """macOS compresses and swaps long before the available memory looks low."""
    if sys.platform != "darwin":
        return False
    level, size = ctypes.c_int(0), ctypes.c_size_t(4)
    name = b"kern.memorystatus_vm_pressure_level"  # 1 is normal, 2 a warning, 4 critical
    ctypes.CDLL(None).sysctlbyname(
        name, ctypes.byref(level), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return level.value >= 2


@functools.cache
def watch_pressure(pool: int) -> None:
    def watch() -> None:
        warned = False
        while True:
            time.sleep(_SECONDS)
            warned = check_pressure(warned, pool)

    threading.Thread(target=watch, name="memory pressure", daemon=True).start()
