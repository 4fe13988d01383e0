"""The memory plan: a pure function of the device, the model and the flags. Sizes are in bytes."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from metal_plugin.memory.device import Device, gib

_STEPS = (2048, 1024, 512, 256, 128)  # tokens
_CONCURRENCIES = (64, 32, 16, 8, 4, 2, 1)
_SHORT_CONTEXT = 4096  # the least worth starting for
_SMALL_REQUEST = 1024  # tokens that each concurrent request counts as
_LONG_CONTEXT = 131_072  # what a coding agent may fill
_CONTEXTS = 8  # With no flags, the pool holds at most this many of the longest.
HEADROOM = 0.9  # of the working set, and of the memory that is free


@dataclass(frozen=True)
class Needs:
    """What a model takes."""

    weights: int
    max_context: int
    # Activations
    step_token: int  # for each token of a step
    sequence: int  # for each sequence of a step
    gathered_token: int = 0  # for each token of the longest context
    score_pair: int = 0  # for each token of a step times each of the longest context
    scratch: int = 0
    # The cache of one request
    full_token: int = 0  # for each token
    windows: tuple[tuple[int, int], ...] = ()  # (tokens in a window, bytes for each)
    in_flight: int = 2  # steps
    fixed: int = 0  # recurrent state, and blocks that are partly empty
    checkpoint_token: int = 0  # what it also leaves in the prefix cache, for each token

    @property
    def sliding_token(self) -> int:
        return sum(size for _, size in self.windows)

    def activations(self, step: int, concurrency: int, context: int) -> int:
        varying = step * self.step_token + concurrency * self.sequence
        return self.scratch + varying + context * (self.gathered_token + step * self.score_pair)

    def cache(self, context: int, step: int) -> int:
        """A sliding layer holds its window and the steps in flight."""
        sliding = sum(
            min(context, window + self.in_flight * step) * size for window, size in self.windows
        )
        return self.fixed + context * self.full_token + sliding


@dataclass(frozen=True)
class Flags:
    """None where the user gave none."""

    utilization: float | None = None
    pool: int | None = None
    context: int | None = None
    concurrency: int | None = None
    step: int | None = None


@dataclass(frozen=True)
class Plan:
    weights: int
    activations: int
    pool: int
    context: int
    concurrency: int
    step: int

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.pool


def check_weights_fit(device: Device, weights: int) -> None:
    if weights > device.working_set:
        raise ValueError(
            f"The model does not fit: its weights take {gib(weights)}, and {device.name} can use "
            f"{gib(device.working_set)}. Choose a smaller model or a lower-bit quantization."
        )


def plan_memory(device: Device, needs: Needs, flags: Flags) -> Plan:
    """`device` is as it was before the weights loaded."""
    check_weights_fit(device, needs.weights)
    ceiling = int((flags.utilization or 1) * device.working_set)
    if flags.pool is not None:  # which, as in vLLM, overrules the utilization
        ceiling = device.working_set
    least = _least(needs, flags, ceiling)
    budget = ceiling
    if flags.utilization is None and flags.pool is None:
        # Leave the desktop what it uses now, unless the model could not start otherwise.
        budget = max(least, int(HEADROOM * min(device.working_set, device.free)))

    # Speed may take a quarter of what the least plan leaves over. Context gets the rest.
    spare = budget - least

    def step_fits(step: int) -> bool:
        # Sliding layers hold several steps, which must not crowd the context out of a given pool.
        held = needs.cache(flags.context, step) if flags.context else 8 * step * needs.sliding_token
        return (step - _STEPS[-1]) * _per_step(needs) <= spare / 4 and held <= (flags.pool or held)

    step = flags.step or _first(_STEPS, step_fits)
    short = min(_SMALL_REQUEST, flags.context or needs.max_context)
    each = needs.sequence + needs.cache(short, 0) - needs.fixed // 2  # The other half is shared.
    concurrency = flags.concurrency or _first(
        _CONCURRENCIES,
        lambda n: (
            n <= step
            and (n - 1) * needs.sequence <= spare / 8
            and n * each <= (flags.pool or spare + each)
        ),
    )
    step = flags.step or max(step, concurrency)

    def room(context: int) -> int:
        return budget - needs.weights - needs.activations(step, concurrency, context)

    def fits(context: int) -> bool:
        return needs.cache(context, step) <= (flags.pool or room(context)) <= room(context)

    context = flags.context or max(1, _largest(needs.max_context, fits))
    pool = flags.pool or room(context)
    if flags.utilization is None and flags.pool is None:
        # A small model has no use for the whole machine.
        agent = min(context, _LONG_CONTEXT)
        wanted = max(needs.cache(agent, step) + agent * needs.checkpoint_token, concurrency * each)
        share = max(device.working_set // 2, 2 * needs.weights) - (budget - pool)
        useful = _CONTEXTS * (needs.cache(context, step) + context * needs.checkpoint_token)
        chosen = needs.cache(flags.context or 1, step)
        pool = min(pool, max(min(max(wanted, share), max(useful, concurrency * each)), chosen))
        context = flags.context or _largest(context, lambda n: needs.cache(n, step) <= pool)
    activations = needs.activations(step, concurrency, context)
    return Plan(needs.weights, activations, pool, context, concurrency, step)


def _least(needs: Needs, flags: Flags, ceiling: int) -> int:
    """The smallest plan that honours the flags. Raises, naming the one to change, if too large."""

    def total(own: Flags) -> int:
        concurrency = own.concurrency or 1
        step = own.step or max(_STEPS[-1], concurrency)
        context = own.context or min(_SHORT_CONTEXT, needs.max_context)
        pool = own.pool or needs.cache(context, step)
        if own.pool and not own.context:  # The context is then as long as that pool allows.
            context = _largest(needs.max_context, lambda n: needs.cache(n, step) <= pool)
        return needs.weights + needs.activations(step, concurrency, context) + pool

    def fits_with(name: str, value: int) -> bool:
        return total(replace(flags, **{name: value})) <= ceiling

    if flags.pool is not None and flags.pool <= 0:
        raise ValueError("--kv-cache-memory-bytes must be positive.")
    if total(flags) <= ceiling:
        return total(flags)
    summary = f"{gib(needs.weights)} of weights, in the {gib(ceiling)} that it may use"
    for name, flag in _FLAG_NAMES.items():
        value = getattr(flags, name)
        if value and (best := _largest(value, partial(fits_with, name))):
            raise ValueError(
                f"{flag} {value} does not fit beside {summary}. "
                f"The largest value that fits is {best}."
            )
    if total(Flags()) <= ceiling:
        given = ", ".join(flag for name, flag in _FLAG_NAMES.items() if getattr(flags, name))
        raise ValueError(f"{given} do not fit together beside {summary}. Lower or drop them.")
    fix = "Raise --gpu-memory-utilization, or choose" if flags.utilization else "Choose"
    raise ValueError(
        f"The model does not fit: it needs at least {gib(total(Flags()))}, with {summary}. "
        f"{fix} a smaller model or a lower-bit quantization."
    )


_FLAG_NAMES = {
    "pool": "--kv-cache-memory-bytes",
    "context": "--max-model-len",
    "step": "--max-num-batched-tokens",
    "concurrency": "--max-num-seqs",
}


def _per_step(needs: Needs) -> int:
    scores = needs.score_pair * min(needs.max_context, _LONG_CONTEXT)
    return needs.step_token + needs.in_flight * needs.sliding_token + scores


def _first(choices: tuple[int, ...], fits: Callable[[int], bool]) -> int:
    return next(filter(fits, choices), choices[-1])


def _largest(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest of 1 to `limit` that fits, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda n: not fits(n))
