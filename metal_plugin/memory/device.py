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

    def divided(self, count: int) -> "Device":
        """What each of that many workers has of it."""
        name = f"{self.name}, shared by {count} workers," if count > 1 else self.name
        return Device(name, self.free // count, self.working_set // count, self.max_buffer)


def read_device() -> Device:
    info, system = mx.device_info(), psutil.virtual_memory()
    return Device(
        name=info["device_name"],
        free=system.available,
        working_set=info.get("max_recommended_working_set_size", system.total),
        max_buffer=info.get("max_buffer_length", system.total),
    )


def typical_mac(gigabytes: int) -> Device:
    """A Mac with a desktop running. The shares are cautious guesses."""
    ram = gigabytes * GIB
    working_set = ram * 2 // 3 if gigabytes <= 32 else ram * 3 // 4
    return Device(f"a {gigabytes} GB Mac", ram - max(3 * GIB, ram // 8), working_set, ram // 2)


def set_limits(wired: int, total: int, buffer_cache: int) -> int:
    """Returns what is wired. Call it once: moving the limit under load has panicked Macs."""
    mx.set_cache_limit(buffer_cache)
    if mx.default_device() == mx.gpu:
        mx.set_memory_limit(total + buffer_cache)  # Past it, MLX waits for queued work.
    mx.clear_cache()  # Free buffers would take wired memory ahead of the pool.
    try:
        if wired:
            mx.set_wired_limit(wired)
    except (ValueError, RuntimeError) as error:
        logger.warning("Could not wire memory, so large models may run slowly: %s", error)
        return 0
    return wired


def gib(size: float) -> str:
    return f"{size / GIB:.2f} GiB"
