"""The memory plan, which divides the device's memory among weights, activations and the KV pool.

The plan is a pure function of the device, the model's needs and the user's flags. It also settles
three of vLLM's limits: `context` is max_model_len, `concurrency` is max_num_seqs, and `step` is
max_num_batched_tokens. All sizes are in bytes.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from metal_plugin.memory.device import GIB, Device, gib

# The defaults to try for max_num_batched_tokens and for max_num_seqs, from best to worst.
_STEP_CHOICES = (2048, 1024, 512, 256, 128)
_CONCURRENCY_CHOICES = (64, 32, 16, 8, 4, 2, 1)
_MIN_CONTEXT = 4096  # Unless a flag says so, the server does not start with a shorter context.
AGENT_CONTEXT = 32_768  # A coding agent needs this much. Its first prompt alone has 14,000 tokens.
_SMALL_REQUEST = 1024  # In choosing the concurrency, each request counts as this many tokens.
_LONG_CONTEXT = 131_072  # A coding agent may fill a context of this many tokens.
_MAX_POOL_CONTEXTS = 8  # With no flags, the pool is capped at this many full-length contexts.
HEADROOM = 0.9  # The default budget is this fraction of the working set or of the free memory.
# However little memory is free, the plan has an agent's context, with the first of these steps and
# concurrencies that fits in its fraction of the working set.
_AGENT_LIMITS = ((1024, 4, HEADROOM), (512, 2, 1.0))
# The contexts that one piece of attention copies out of the pool take no more than this, or than
# the longest of them.
MIN_GATHER_BYTES = 2**25


@dataclass(frozen=True)
class Needs:
    """The memory that a model needs, as coefficients of the limits that the plan chooses."""

    weights: int
    max_context: int  # The longest context that the model may serve, in tokens.

    # These fields give the size of the activations.
    step_token: int  # Bytes per token of a step.
    sequence: int  # Bytes per sequence of a step.
    # In a small step, more layers are in flight. They hold this many more bytes per token of the
    # step, but no more than `max_held` together with the rest.
    held_token: int = 0
    max_held: int = 0
    gathered_token: int = 0  # Bytes per token of a context that attention copies out of the pool.
    prefill_token: int = 0  # Bytes per token of a context that the prefill of one span adds.
    score_pair: int = 0  # Bytes per pair of a token of a step and one of the longest context.
    scratch: int = 0  # Bytes that depend on none of the limits.
    step_unit: int = 1  # The scheduler cuts a prefill's chunks down to multiples of this.

    # These fields give the size of one request's cache.
    full_token: int = 0  # Bytes per token, over all the full-attention layers.
    # Each sliding-window or chunked layer has a (window in tokens, bytes per token) pair here.
    windows: tuple[tuple[int, int], ...] = ()
    in_flight: int = 2  # The number of steps that can be scheduled and not yet finished.
    fixed: int = 0  # Bytes of recurrent state and of partly filled blocks, at any length.
    # Bytes per token of the window and state checkpoints that a request leaves in the prefix cache.
    checkpoint_token: int = 0

    @property
    def sliding_token(self) -> int:
        """The bytes that one token takes over all the sliding-window layers."""
        return sum(token_bytes for _, token_bytes in self.windows)

    def activations(self, step: int, concurrency: int, context: int) -> int:
        """Return the peak size of the activations under these limits."""
        batch_bytes = step * self.step_token + concurrency * self.sequence
        held = min(step * self.held_token, max(0, self.max_held - step * self.step_token))
        one_context = context * self.gathered_token
        piece = max(one_context, min(concurrency * one_context, MIN_GATHER_BYTES))
        # Two pieces are in flight, or the last of one layer and the first of the next.
        scores = context * (self.prefill_token + step * self.score_pair)
        return self.scratch + batch_bytes + held + 2 * piece + scores

    def cache(self, context: int, step: int) -> int:
        """Return the bytes of pool that one request of `context` tokens needs.

        A sliding-window layer holds only its window and the tokens of the steps in flight.
        """
        sliding_bytes = sum(
            min(context, window + self.in_flight * step) * token_bytes
            for window, token_bytes in self.windows
        )
        return self.fixed + context * self.full_token + sliding_bytes


@dataclass(frozen=True)
class Flags:
    """The user's flags that constrain the plan. A field is None if its flag was not given."""

    utilization: float | None = None  # --gpu-memory-utilization
    pool: int | None = None  # --kv-cache-memory-bytes
    context: int | None = None  # --max-model-len
    concurrency: int | None = None  # --max-num-seqs
    step: int | None = None  # --max-num-batched-tokens


@dataclass(frozen=True)
class Plan:
    """The bytes set aside for weights, activations and the KV pool, and the limits they allow."""

    weights: int
    activations: int
    pool: int
    context: int  # The most tokens in one sequence, which is vLLM's max_model_len.
    concurrency: int  # The most sequences in one step, which is vLLM's max_num_seqs.
    step: int  # The most tokens in one step, which is vLLM's max_num_batched_tokens.

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.pool


def check_weights_fit(device: Device, weights: int) -> None:
    """Raise if `weights` bytes alone exceed the device's working set."""
    if weights > device.working_set:
        # Nothing else is known of the model yet, so allow generously for the smallest plan.
        advice = _wired_limit_advice(device, weights + weights // 16 + 2 * GIB)
        raise ValueError(
            f"The model does not fit: its weights take {gib(weights)}, and {device.name} can use "
            f"{gib(device.working_set)}. Choose a smaller model or a lower-bit quantization."
            + advice
        )


def _wired_limit_advice(device: Device, needed: int) -> str:
    """Return a sentence on how to enlarge the working set, if a safe size holds `needed` bytes."""
    if needed > (limit := device.largest_safe_working_set):
        return ""
    return (
        f" Or close other apps, and let the GPU use {gib(limit)} until the Mac restarts: "
        f"sudo sysctl iogpu.wired_limit_mb={limit // 2**20}"
    )


def plan_memory(device: Device, needs: Needs, flags: Flags) -> Plan:
    """Return a plan that honours the flags and chooses every limit that they leave open.

    `device` must have been read before the weights were loaded, so that its free memory still
    includes theirs. Raise ValueError, with advice for the user, if no plan fits.
    """
    check_weights_fit(device, needs.weights)
    ceiling = int((flags.utilization or 1) * device.working_set)
    if flags.pool is not None:  # As in vLLM, a given pool size overrules the utilization.
        ceiling = device.working_set
    _check_flags_fit(device, needs, flags, ceiling)
    floor = _floor(needs, flags, min(ceiling, device.working_set - device.claimed))
    min_total = _total(needs, floor)
    budget = ceiling
    if flags.utilization is None and flags.pool is None:
        # Leave other apps the memory that they use now, unless the floor needs it.
        available = min(device.working_set - device.claimed, device.free)
        budget = max(min_total, int(HEADROOM * available))

    # Of what the floor leaves over, larger steps may take a quarter and the activations of
    # more sequences an eighth. The context gets the rest.
    spare = budget - min_total
    min_step, min_concurrency = _limits(floor)
    min_context = floor.context or 1

    def added_activations(step: int, concurrency: int) -> int:
        at_floor = needs.activations(min_step, min_concurrency, min_context)
        return needs.activations(step, concurrency, min_context) - at_floor

    def step_fits(step: int) -> bool:
        # Sliding-window layers also cache the tokens of the steps in flight, which must not crowd
        # the context out of a pool whose size the user gave.
        cache_bytes = (
            needs.cache(flags.context, step) if flags.context else 8 * step * needs.sliding_token
        )
        added_cache = (step - min_step) * _cache_and_scores_per_step_token(needs)
        extra_bytes = added_activations(step, min_concurrency) + added_cache
        return extra_bytes <= spare / 4 and cache_bytes <= (flags.pool or cache_bytes)

    whole_step = -(-_STEP_CHOICES[0] // needs.step_unit) * needs.step_unit
    step = flags.step or _first_fitting((whole_step, *_STEP_CHOICES), step_fits)
    request_len = min(_SMALL_REQUEST, flags.context or needs.max_context)
    # Half of `needs.fixed` is for the null block and for rounding, which all requests share.
    request_bytes = needs.sequence + needs.cache(request_len, 0) - needs.fixed // 2
    concurrency = flags.concurrency or _first_fitting(
        _CONCURRENCY_CHOICES,
        lambda num_seqs: (
            num_seqs <= step
            and added_activations(min_step, num_seqs) <= spare / 8
            and num_seqs * request_bytes <= (flags.pool or spare + min_concurrency * request_bytes)
        ),
    )
    step = flags.step or max(step, concurrency)

    def room_for_pool(context: int) -> int:
        return budget - needs.weights - needs.activations(step, concurrency, context)

    def context_fits(context: int) -> bool:
        room = room_for_pool(context)
        return needs.cache(context, step) <= (flags.pool or room) <= room

    context = flags.context or max(1, _largest_fitting(needs.max_context, context_fits))
    pool = flags.pool or room_for_pool(context)
    if flags.utilization is None and flags.pool is None:
        # A small model has no use for the whole machine, so the pool shrinks to the lower of two
        # caps, though never below one request of a context that the user asked for.
        all_requests = concurrency * request_bytes

        def cache_with_checkpoints(num_tokens: int) -> int:
            return needs.cache(num_tokens, step) + num_tokens * needs.checkpoint_token

        # The first cap keeps the whole plan within half the working set or twice the weights,
        # unless a coding agent's context or the concurrent requests need more.
        fair_share = max(device.working_set // 2, 2 * needs.weights) - (budget - pool)
        agent_bytes = cache_with_checkpoints(min(context, _LONG_CONTEXT))
        share_cap = max(agent_bytes, all_requests, fair_share)
        # The second cap is the most that the server is likely to fill.
        useful_cap = max(_MAX_POOL_CONTEXTS * cache_with_checkpoints(context), all_requests)
        required = needs.cache(flags.context or 1, step)
        pool = min(pool, max(min(share_cap, useful_cap), required))
        context = flags.context or _largest_fitting(
            context, lambda num_tokens: needs.cache(num_tokens, step) <= pool
        )
    activations = needs.activations(step, concurrency, context)
    return Plan(needs.weights, activations, pool, context, concurrency, step)


def _limits(flags: Flags) -> tuple[int, int]:
    """Return the smallest step and concurrency that honour the flags."""
    concurrency = flags.concurrency or 1
    return flags.step or max(_STEP_CHOICES[-1], concurrency), concurrency


def _total(needs: Needs, flags: Flags) -> int:
    """Return the size of the smallest plan that honours the flags."""
    step, concurrency = _limits(flags)
    context = flags.context or min(_MIN_CONTEXT, needs.max_context)
    pool = flags.pool or needs.cache(context, step)
    if flags.pool and not flags.context:
        # With a pool size but no context given, the context is as long as the pool allows.
        context = _largest_fitting(
            needs.max_context, lambda num_tokens: needs.cache(num_tokens, step) <= pool
        )
    return needs.weights + needs.activations(step, concurrency, context) + pool


def _floor(needs: Needs, flags: Flags, ceiling: int) -> Flags:
    """Return the flags, completed with as much of what a coding agent needs as `ceiling` holds."""
    if flags.pool is not None:
        return flags
    context = flags.context or min(AGENT_CONTEXT, needs.max_context)
    for step, concurrency, fraction in _AGENT_LIMITS:
        concurrency = flags.concurrency or min(concurrency, flags.step or step)
        step = flags.step or max(step, concurrency)
        floor = replace(flags, context=context, step=step, concurrency=concurrency)
        if _total(needs, floor) <= fraction * ceiling:
            return floor
    longest = _largest_fitting(
        context, lambda n: _total(needs, replace(flags, context=n)) <= ceiling
    )
    return replace(flags, context=flags.context or max(longest, min(_MIN_CONTEXT, context)))


def _check_flags_fit(device: Device, needs: Needs, flags: Flags, ceiling: int) -> None:
    """Raise if the smallest plan exceeds `ceiling`, and name a flag to change if one would do."""
    total = partial(_total, needs)

    def fits_with(name: str, value: int) -> bool:
        return total(replace(flags, **{name: value})) <= ceiling

    if flags.pool is not None and flags.pool <= 0:
        raise ValueError("--kv-cache-memory-bytes must be positive.")
    if total(flags) <= ceiling:
        return
    summary = f"{gib(needs.weights)} of weights, in the {gib(ceiling)} that it may use"
    for name, flag in _FLAG_NAMES.items():
        value = getattr(flags, name)
        if value and (best := _largest_fitting(value, partial(fits_with, name))):
            raise ValueError(
                f"{flag} {value} does not fit beside {summary}. "
                f"The largest value that fits is {best}."
            )
    if total(Flags()) <= ceiling:
        given = ", ".join(flag for name, flag in _FLAG_NAMES.items() if getattr(flags, name))
        raise ValueError(f"{given} do not fit together beside {summary}. Lower or drop them.")
    fix = "Raise --gpu-memory-utilization, or choose" if flags.utilization else "Choose"
    advice = "" if flags.utilization else _wired_limit_advice(device, total(flags))
    raise ValueError(
        f"The model does not fit: it needs at least {gib(total(Flags()))}, with {summary}. "
        f"{fix} a smaller model or a lower-bit quantization.{advice}"
    )


# The flag behind each field of `Flags`, in the order in which an error suggests lowering them.
_FLAG_NAMES = {
    "pool": "--kv-cache-memory-bytes",
    "context": "--max-model-len",
    "step": "--max-num-batched-tokens",
    "concurrency": "--max-num-seqs",
}


def _cache_and_scores_per_step_token(needs: Needs) -> int:
    """Return what one more token per step costs in sliding-window cache and long-context scores."""
    score_bytes = needs.score_pair * min(needs.max_context, _LONG_CONTEXT)
    return needs.in_flight * needs.sliding_token + score_bytes


def _first_fitting(choices: tuple[int, ...], fits: Callable[[int], bool]) -> int:
    """Return the first of `choices` that fits, or the last one if none does."""
    return next(filter(fits, choices), choices[-1])


def _largest_fitting(limit: int, fits: Callable[[int], bool]) -> int:
    """Return the largest integer from 1 to `limit` that fits, or 0 if none does.

    This is a binary search, so every integer below one that fits must fit too.
    """
    return bisect_left(range(1, limit + 1), True, key=lambda value: not fits(value))
