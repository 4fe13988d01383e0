"""Decides whether a worker that has released its memory may take it again."""

from dataclasses import replace

from vllm.config import CacheConfig

from metal_plugin.memory.device import Device, gib
from metal_plugin.memory.plan import HEADROOM, Plan

# The system may take a moment to count the GPU's freed buffers as free memory.
JUST_RELEASED_SECONDS = 2.0


def with_own_memory(device: Device, plan: Plan, released_for: float) -> Device:
    """Count a plan that was released only just now as free, whatever the system says.

    So a request that races the release is served, as it would have been a moment earlier.
    """
    if released_for >= JUST_RELEASED_SECONDS:
        return device
    return replace(device, free=max(device.free, plan.total))


def shortfall(plan: Plan, at_start: Device, now: Device, cache_config: CacheConfig) -> str | None:
    """Return why the plan no longer fits, or None if it does.

    Both devices were read with none of the plan allocated, and are less other engines' claims.
    """
    # Waking puts up with claims that are no larger than those which start-up put up with.
    if plan.total > (room := now.working_set - now.claimed) and now.claimed > at_start.claimed:
        return (
            f"it needs {gib(plan.total)}, and other vLLM engines on this machine have left "
            f"{gib(max(room, 0))}. Stop one of them or let it go idle, and try again."
        )
    # At start-up, free memory bounds neither a plan that a flag sizes nor the smallest plan.
    is_sized = (
        cache_config.gpu_memory_utilization
        or cache_config.kv_cache_memory_bytes
        or cache_config.num_gpu_blocks_override
    )
    if not is_sized and now.free < plan.total <= HEADROOM * at_start.free:
        return (
            f"it needs {gib(plan.total)}, and {gib(now.free)} is free. Close other apps and try "
            "again, or restart the server for a smaller plan."
        )
    return None
