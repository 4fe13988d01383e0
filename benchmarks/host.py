"""The host's time for a decode step on the Metal path, with the shapes of Qwen3-4B.

Run from the repository's root: python -m benchmarks.host
"""

import statistics
import sys
import time
from contextlib import ExitStack

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator

from tests.support.dry import decoding, dry_device, dry_engine, hollow_module, in_export
from tests.support.engine import prompt
from tests.support.real_shapes import MODELS

CONFIG = MODELS["Qwen3-4B"][0]
ROUNDS, STEPS = 31, 8


def seconds(device, step, caches):
    """Between steps, arrays lose the graphs behind them, as evaluation would see to."""
    times = []
    for _ in range(STEPS):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
        for _, array in tree_flatten([device.submitted, caches()]):
            array[...] = mx.zeros_like(array)
    device.events.clear()
    return statistics.mean(times)


def measure():
    with dry_device() as device, ExitStack() as stack:
        generator = BatchGenerator(hollow_module(CONFIG), max_tokens=2000)
        generator.insert([prompt(0, 1000)])
        generator.next_generated()
        caches = generator._generation_batch.prompt_cache
        sides = [(generator.next_generated, lambda: [(c.keys, c.values, c.offset) for c in caches])]
        for streams, context in ((1, 1000), (64, 1000), (1, 100_000)):
            running = stack.enter_context(dry_engine(CONFIG, max_model_len=110_000))
            decoding(running, streams, context, temperature=0)
            sides.append((running.core.step_fn, list))  # the scheduler and the worker
        return [[seconds(device, *side) for side in sides] for _ in range(ROUNDS)]


def main():
    rounds, met = in_export(measure), []
    for title, first, second, most in (
        ("One stream, ours over mlx-lm's", 1, 0, 1.2),
        ("64 streams over one", 2, 1, 2.0),
        ("100,000 tokens of context over 1,000", 3, 1, 1.2),
    ):
        ratios = sorted(times[first] / times[second] for times in rounds)
        a, b = (1000 * statistics.median(times[i] for times in rounds) for i in (first, second))
        print(f"{title}: {a:.2f} ms over {b:.2f} ms, {statistics.median(ratios):.2f}", end=" ")
        print(f"({ratios[0]:.2f} to {ratios[-1]:.2f})")
        met.append(statistics.median(ratios) <= most)
    return 0 if all(met) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
