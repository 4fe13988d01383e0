"""Times candidates against each other, within a deadline."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import mlx.core as mx

# A workload builds a graph and returns its results. It may submit parts of it on the way.
Workload = Callable[[], object]

MIN_GAIN = 1.05  # A candidate replaces the default only if it is this many times as fast.
_MIN_ROUNDS, _MAX_ROUNDS = 3, 7
_ENOUGH_SECONDS = 1.0  # A race that has taken this long stops after `_MIN_ROUNDS`.


class Overlapped(NamedTuple):
    """The results of work that a server builds while the GPU runs what came before.

    Its time is that of building it or that of running it, whichever is longer.
    """

    arrays: list[mx.array]


def now() -> float:
    return time.perf_counter()


def run_once(name: str, workload: Workload) -> float:
    """Return the seconds that a workload takes. `name` says which candidate it is."""
    started = now()
    results = workload()
    built = now()
    mx.eval(results)
    if isinstance(results, Overlapped):
        return max(built - started, now() - built)
    return now() - started


def race(workloads: Mapping[str, Workload], deadline: float) -> dict[str, float]:
    """Return each workload's median time, or nothing if too few rounds fit before `deadline`.

    The rounds are interleaved, and alternate in direction, so that a GPU which is warming up or
    slowing down favours nobody. The first round compiles the kernels, and does not count.
    """
    names, started = list(workloads), now()
    seconds: dict[str, list[float]] = {name: [] for name in names}
    latest_round = 0.0
    for index in range(1 + _MAX_ROUNDS):
        is_enough = index > _MIN_ROUNDS and now() - started > _ENOUGH_SECONDS
        if is_enough or now() + latest_round > deadline:
            break
        for name in names[:: -1 if index % 2 else 1]:
            seconds[name].append(run_once(name, workloads[name]))
        latest_round = sum(times[-1] for times in seconds.values())
    if len(seconds[names[0]]) <= _MIN_ROUNDS:
        return {}
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def winner(seconds: Mapping[str, float], default: str) -> str:
    """Return the fastest candidate if it beats the default by enough, and otherwise the default."""
    best = min(seconds, key=seconds.__getitem__, default=default)
    return best if best == default or seconds[default] >= MIN_GAIN * seconds[best] else default
