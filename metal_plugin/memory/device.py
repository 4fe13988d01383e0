"""Reads how much memory the device has, and sets MLX's memory limits."""

import sys
from dataclasses import dataclass

import mlx.core as mx
import psutil

from metal_plugin.log import logger
from metal_plugin.memory.system import GIB, free_memory
from metal_plugin.memory.system import gib as gib


@dataclass(frozen=True)
class Device:
    """The name of a device and the sizes of its memory, in bytes."""

    name: str
    free: int  # The memory that the system could hand out now without swapping.
    # The most memory that Metal recommends the GPU use. Without Metal, this is all the RAM.
    working_set: int
    max_buffer: int  # The size of the largest single buffer that the device can allocate.
    claimed: int = 0  # The part of the working set that other engines have planned for.
    ram: int = 0  # All of a Mac's memory, if this worker has the Mac to itself, and otherwise 0.

    @property
    def largest_safe_working_set(self) -> int:
        """The most that `iogpu.wired_limit_mb` can give the GPU while macOS keeps enough."""
        return self.ram - max(4 * GIB, self.ram // 8)

    def per_worker(self, count: int) -> "Device":
        """Return one worker's equal share of the device, when `count` workers run on it."""
        if count == 1:
            return self
        name = f"{self.name}, shared by {count} workers,"
        return Device(name, self.free // count, self.working_set // count, self.max_buffer)


def read_device() -> Device:
    """Return MLX's default device, with the memory that is free at this moment."""
    info, system = mx.device_info(), psutil.virtual_memory()
    is_mac = sys.platform == "darwin"
    return Device(
        name=str(info["device_name"]),
        free=free_memory(),
        working_set=int(info.get("max_recommended_working_set_size", system.total)),
        max_buffer=int(info.get("max_buffer_length", system.total)),
        ram=system.total if is_mac else 0,
    )


def typical_mac(gigabytes: int) -> Device:
    """Return an imagined Mac in daily use with this much RAM, to plan for without one.

    Its free memory is fitted to `vm_stat` figures that owners have published. Its working set and
    largest buffer are cautious guesses.
    """
    ram = gigabytes * GIB
    working_set = ram * 2 // 3 if gigabytes <= 32 else ram * 3 // 4
    free = int(0.85 * ram - 5.5 * GIB)
    return Device(f"a {gigabytes} GB Mac", free, working_set, ram // 2, ram=ram)


def set_limits(wired: int, total: int, buffer_cache: int) -> int:
    """Set MLX's memory limits, and return the wired limit, or 0 if it could not be set.

    `wired` is how many bytes to keep from being paged out, `total` is the most that should be
    active, and `buffer_cache` is how many bytes of freed buffers MLX may keep for reuse. Call this
    only between steps, because changing the wired limit under load has caused kernel panics.
    """
    mx.set_cache_limit(buffer_cache)
    if mx.default_device() == mx.gpu:
        # Beyond this limit, MLX frees its cache, and waits for the command buffers in flight before
        # it encodes more. So however much those hold, the peak stays close to the plan.
        mx.set_memory_limit(total)
    mx.clear_cache()  # Otherwise freed buffers would use up the wired limit ahead of the pool.
    try:
        if wired:
            mx.set_wired_limit(wired)
    except (ValueError, RuntimeError) as error:
        logger.warning("Could not wire memory, so large models may run slowly: %s", error)
        return 0
    return wired


def unwire() -> None:
    """Take back the wired limit that `set_limits` has set, once the device is idle."""
    mx.synchronize()
    mx.set_wired_limit(0)
