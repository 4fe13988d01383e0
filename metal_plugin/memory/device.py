"""Facts about the device, and MLX's limits on it."""

from dataclasses import dataclass

import mlx.core as mx
import psutil

from metal_plugin.log import logger

GIB = 2**30


@dataclass(frozen=True)
class Device:
    """Sizes in bytes."""

    name: str
    free: int  # what the system could hand out now without swapping
    working_set: int  # what Metal recommends that the GPU use at most; elsewhere, all the RAM
    max_buffer: int


def read_device() -> Device:
    info, system = mx.device_info(), psutil.virtual_memory()
    return Device(
        name=info["device_name"],
        free=system.available,
        working_set=info.get("max_recommended_working_set_size", system.total),
        max_buffer=info.get("max_buffer_length", system.total),
    )


def set_limits(wired: int, buffer_cache: int) -> None:
    """Call once, before the pool is allocated: moving the limit under load has panicked Macs."""
    mx.set_cache_limit(buffer_cache)
    mx.clear_cache()  # Free buffers would take wired memory ahead of the pool.
    try:
        mx.set_wired_limit(wired)
    except (ValueError, RuntimeError) as error:
        logger.warning("Could not wire memory, so large models may run slowly: %s", error)
    else:
        logger.info("Wired memory limit: %s", gib(wired))


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"
