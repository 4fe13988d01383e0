"""Reads how much memory the device has, and sets MLX's memory limits."""

from dataclasses import dataclass

import mlx.core as mx
import psutil

from metal_plugin.log import logger

GIB = 2**30


@dataclass(frozen=True)
class Device:
    """The name of a device and the sizes of its memory, in bytes."""

    name: str
    free: int  # The memory that the system could hand out now without swapping.
    # The most memory that Metal recommends the GPU use. Without Metal, this is all the RAM.
    working_set: int
    max_buffer: int  # The size of the largest single buffer that the device can allocate.

    def per_worker(self, count: int) -> "Device":
        """Return one worker's equal share of the device, when `count` workers run on it."""
        name = f"{self.name}, shared by {count} workers," if count > 1 else self.name
        return Device(name, self.free // count, self.working_set // count, self.max_buffer)


def read_device() -> Device:
    """Return MLX's default device, with the memory that is free at this moment."""
    info, system = mx.device_info(), psutil.virtual_memory()
    return Device(
        name=str(info["device_name"]),
        free=system.available,
        working_set=int(info.get("max_recommended_working_set_size", system.total)),
        max_buffer=int(info.get("max_buffer_length", system.total)),
    )


def typical_mac(gigabytes: int) -> Device:
    """Return an imagined Mac with this much RAM and a desktop running, to plan for without one.

    Its free memory, working set and largest buffer are cautious guesses.
    """
    ram = gigabytes * GIB
    working_set = ram * 2 // 3 if gigabytes <= 32 else ram * 3 // 4
    return Device(f"a {gigabytes} GB Mac", ram - max(3 * GIB, ram // 8), working_set, ram // 2)


def set_limits(wired: int, total: int, buffer_cache: int) -> int:
    """Set MLX's memory limits, and return the wired limit, or 0 if it could not be set.

    `wired` is how many bytes to keep from being paged out, `total` is the size of the memory plan,
    and `buffer_cache` is how many bytes of freed buffers MLX may keep for reuse. Call this only
    once, because changing the wired limit under load has caused kernel panics on Macs.
    """
    mx.set_cache_limit(buffer_cache)
    if mx.default_device() == mx.gpu:
        # Beyond this limit, MLX waits for queued work to finish before it allocates more.
        mx.set_memory_limit(total + buffer_cache)
    mx.clear_cache()  # Otherwise freed buffers would use up the wired limit ahead of the pool.
    try:
        if wired:
            mx.set_wired_limit(wired)
    except (ValueError, RuntimeError) as error:
        logger.warning("Could not wire memory, so large models may run slowly: %s", error)
        return 0
    return wired


def gib(size: float) -> str:
    """Format a size in bytes for a message, such as "1.50 GiB"."""
    return f"{size / GIB:.2f} GiB"
