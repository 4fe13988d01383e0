"""Runs the steps of a check on the shaders and on their twins, and compares the results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.kernels.interface import Pages, States, Storage
from metal_plugin.kernels.slabs import ShaderStorage

# The largest error allowed, relative to the largest expected value. Rounding a result to bfloat16
# costs up to 0.004, and the newest chips multiply even float32 matrices with 10-bit mantissas.
TOLERANCE = 0.05
# The steps are replayed this many times with one submission each, and then this many times as a
# single graph, which MLX divides into command buffers by itself.
_NUM_REPLAYS = 4
# A delay is a running sum of this many elements. MLX computes one in a single threadgroup, so it
# takes long and yet leaves the rest of the GPU free for any kernel that fails to wait.
_DELAY_ELEMENTS = 2**21

Store = TypeVar("Store", Pages, States)


class KernelMismatch(RuntimeError):
    """A shader's result differs from that of its plain-MLX twin by more than the tolerance."""


@dataclass(frozen=True)
class Cache(Generic[Store]):
    """One layer's pages or states, and the storage that holds them."""

    storage: Storage
    store: Store


@dataclass(frozen=True)
class Step(Generic[Store]):
    """Some operations on a cache, whose inputs are fixed so that they can be run again."""

    name: str  # This says in an error message what was being done.
    # This returns the arrays to compare, or None if the step only writes.
    operations: Callable[[Cache[Store]], Sequence[mx.array] | None]

    def run(self, cache: Cache[Store]) -> Sequence[mx.array]:
        """Add the step's operations to MLX's graph, and return the arrays to compare."""
        return self.operations(cache) or []


def random_array(rng: np.random.Generator, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """Return an array of standard normal values."""
    return mx.array(rng.standard_normal(shape, np.float32)).astype(dtype)


def compare_steps(
    backend: Backend,
    steps: Sequence[Step[Store]],
    cache: Cache[Store],
    twin: Cache[Store],
    subject: str,
) -> float:
    """Check the results of `steps` and then their order, and return the largest error.

    The steps must write everything that they read, so that a replay gives the same results. They
    should overwrite each other's data, so that a kernel which runs out of turn gives a wrong one.
    `subject` names the cache in an error message.
    """
    # The first run waits for each step, and compiles every kernel.
    expected: list[mx.array] = []
    errors = []
    for step in steps:
        results, twin_results = step.run(cache), step.run(twin)
        mx.eval(cache.storage.submit(*results))
        errors.append(require_close(results, twin_results, f"{step.name} in {subject}"))
        expected += twin_results
    if backend is Backend.EMULATED:  # The emulator finishes each kernel before it starts the next.
        return max(errors)

    replayed = _replay(steps, cache)
    description = f"running steps without waiting in {subject}"
    return max(*errors, require_close(replayed, expected * 2 * _NUM_REPLAYS, description))


def _replay(steps: Sequence[Step[Store]], cache: Cache[Store]) -> list[mx.array]:
    """Run compiled steps again and again without waiting, and return all their results.

    No step takes another's result as an input, so the fence is all that keeps a kernel behind
    those of earlier command buffers. A GPU could finish each of these small steps before the next
    is submitted, so every step is delayed in one replay, and the following steps queue behind it.
    """
    storage = cache.storage
    assert isinstance(storage, ShaderStorage)
    replayed: list[mx.array] = []
    for replay in range(_NUM_REPLAYS):
        for index, step in enumerate(steps):
            if index % _NUM_REPLAYS == replay:
                storage.launcher.fence = _delayed(storage.launcher.fence)
            results = step.run(cache)
            storage.submit(*results)
            replayed += results
    for _ in range(_NUM_REPLAYS):
        for step in steps:
            replayed += step.run(cache)
    mx.eval(storage.submit(*replayed))
    return replayed


def _delayed(fence: mx.array) -> mx.array:
    """Return a fence that is ready some time after `fence` is. No kernel uses a fence's value."""
    return mx.cumsum(mx.broadcast_to(fence[0], (_DELAY_ELEMENTS,)))[-fence.size :]


def require_close(
    results: Sequence[mx.array], expected: Sequence[mx.array], description: str
) -> float:
    """Return the largest relative error of `results`, or raise if it is beyond the tolerance."""
    errors = [mx.array(0.0)]
    for result, reference in zip(results, expected, strict=True):
        if reference.size:
            reference = reference.astype(mx.float32)
            scale = mx.maximum(mx.abs(reference).max(), 1e-6)  # A result may be all zeros.
            errors.append(mx.abs(result - reference).max() / scale)
    error = cast(float, mx.stack(errors).max().item())
    if not error <= TOLERANCE:  # The negation also catches an error of NaN.
        raise KernelMismatch(f"{description} is off by {error:.2g} of its scale")
    return error
