"""How large the KV pool may be: a pure function of the device, the model and the flags."""

from dataclasses import dataclass

from metal_plugin.memory.device import Device, gib

DEFAULT_UTILIZATION = 0.9  # of the working set, and of the memory that is free
DEFAULT_CONTEXTS = 8  # With no flags, the pool holds at most this many of the longest contexts.


@dataclass(frozen=True)
class Needs:
    """Sizes in bytes."""

    weights: int
    activations: int  # of the largest step, at no context
    context: int  # the cache of one request of the greatest length
    gathered: int  # the further activations at that length
    checkpoints: int = 0  # what such a request also leaves in the prefix cache

    def gathered_for(self, pool: int) -> int:
        """A pool too small for the greatest length also bounds the activations."""
        return self.gathered * min(pool, self.context) // self.context

    def pool_within(self, room: int) -> int:
        """The largest pool that fits in `room` together with what is gathered from it."""
        return max(room - self.gathered, room * self.context // (self.context + self.gathered))


@dataclass(frozen=True)
class Plan:
    weights: int
    activations: int
    pool: int

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.pool


def plan_memory(
    device: Device, needs: Needs, utilization: float | None, pool_bytes: int | None
) -> Plan:
    """`device` is as it was before the weights loaded. The last two are vLLM's flags."""
    fixed = needs.weights + needs.activations
    room = needs.pool_within(device.working_set - fixed)
    summary = f"weights take {gib(needs.weights)} and activations {gib(needs.activations)}"
    if room <= 0:
        raise ValueError(
            f"The model does not fit: {summary}, and {device.name} can use "
            f"{gib(device.working_set)}. Choose a smaller model or a lower-bit quantization."
        )
    if pool_bytes is not None:
        if not 0 < pool_bytes <= room:
            raise ValueError(
                f"--kv-cache-memory-bytes {pool_bytes} does not fit: {summary}, of "
                f"{gib(device.working_set)}. Pass a positive value up to {room}, or leave it out."
            )
        return _plan(needs, pool_bytes)

    if utilization is not None:
        budget = int(utilization * device.working_set)
        limit, fix = f"--gpu-memory-utilization {utilization} allows", "Raise it"
    else:
        budget = int(DEFAULT_UTILIZATION * min(device.working_set, device.free))
        limit = "the memory that is free now allows"
        fix = "Close other apps, or claim memory from them with --gpu-memory-utilization"
    pool = needs.pool_within(budget - fixed)
    if pool <= 0:
        raise ValueError(
            f"No memory is left for the KV cache: {summary}, and {limit} {gib(budget)}. {fix}."
        )
    if utilization is None:
        pool = min(pool, DEFAULT_CONTEXTS * (needs.context + needs.checkpoints))
    return _plan(needs, pool)


def _plan(needs: Needs, pool: int) -> Plan:
    return Plan(needs.weights, needs.activations + needs.gathered_for(pool), pool)
