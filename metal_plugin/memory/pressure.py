"""Says so when the system runs short of memory, which otherwise shows only as slowness."""

import ctypes
import sys
import threading

import psutil

from metal_plugin.log import logger
from metal_plugin.memory.device import gib

# Pressure starts when less than the first share of the RAM is available, and ends at the second.
_LOW, _RECOVERED = 0.05, 0.10
_SECONDS = 10


def is_short(was_short: bool = False) -> bool:
    """Return whether the system is short of memory."""
    system = psutil.virtual_memory()
    is_low = system.available < system.total * (_RECOVERED if was_short else _LOW)
    return is_low or macos_pressure_level() >= 2


def check_pressure(warned: bool, pool: int) -> bool:
    """Return whether memory is short, and log a warning unless the user was `warned` already."""
    short = is_short(warned)
    if short and not warned:
        logger.warning(
            "The system is short of memory, with %s available, and may swap. Close other apps, "
            "or restart with a smaller pool, such as --kv-cache-memory-bytes %d.",
            gib(psutil.virtual_memory().available),
            pool // 2,
        )
    return short


def macos_pressure_level() -> int:
    """Ask macOS, which compresses and swaps long before the available memory looks low.

    The level is 1 when all is normal, 2 for a warning, 4 when critical, and 0 if it is unknown.
    """
    if sys.platform != "darwin":
        return 0
    level, size = ctypes.c_int(0), ctypes.c_size_t(4)
    name = b"kern.memorystatus_vm_pressure_level"
    ctypes.CDLL(None).sysctlbyname(
        name, ctypes.byref(level), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return level.value


def watch_pressure(pool: int, stopped: threading.Event) -> None:
    """Check for memory pressure in the background, until `stopped` is set."""

    def watch() -> None:
        warned = False
        while not stopped.wait(_SECONDS):
            warned = check_pressure(warned, pool)

    threading.Thread(target=watch, name="memory pressure", daemon=True).start()
