"""Reads how much memory the system has free. This imports no MLX, so the gateway can use it."""

import subprocess
import sys

import psutil

from metal_plugin.log import logger
from metal_plugin.memory import macos

GIB = 2**30


def free_memory() -> int:
    """Return the memory that the system could hand out now without swapping."""
    if sys.platform == "darwin":
        try:
            return macos.reclaimable_bytes(macos.vm_stat())
        except (OSError, subprocess.SubprocessError, ValueError) as error:
            logger.warning("Could not read vm_stat, so the plan may be needlessly small: %s", error)
    return psutil.virtual_memory().available


def gib(size: float) -> str:
    """Format a size in bytes for a message, such as "1.50 GiB"."""
    return f"{size / GIB:.2f} GiB"
