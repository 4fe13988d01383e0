"""The host's time for a decode step on the Metal path, with the shapes of Qwen3-4B.

Run from the repository's root: python -m benchmarks.host
"""

import statistics
import sys
import time
from contextlib import ExitStack
from functools import partial

from mlx_lm.generate import BatchGenerator

from metal_plugin.kernels.tuning import UNTUNED
from metal_plugin.layers.attention import patch_attention
from tests.support.dry import (
    carried_over,
    decoding,
    dry_device,
    dry_engine,
    forget_graphs,
    hollow_module,
    in_export,
)
from tests.support.engine import prompt
from tests.support.real_shapes import MODELS

CONFIG = MODELS["Qwen3-4B"][0]
ROUNDS, STEPS = 31, 8


def seconds(device, step, carried_over, num_steps=STEPS):
    """Between steps, arrays lose the graphs behind them, as evaluation would see to."""
    times = []
    for _ in range(num_steps):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
        forget_graphs([device.events, carried_over()])
        device.events.clear()
    return statistics.mean(times)


def mlx_lm(config):
    """Return mlx-lm's decode step, and a function that returns the arrays that it carries over."""
    patch_attention()
    generator = BatchGenerator(hollow_module(config), max_tokens=2000)
    generator.insert([prompt(0, 1000)])
    generator.next_generated()
    caches = generator._generation_batch.prompt_cache
    return generator.next_generated, lambda: [list(vars(c).values()) for c in caches]


def measure(config=CONFIG, tuning=UNTUNED, loads=((1, 1000), (64, 1000), (1, 100_000))):
    """Return each round's times: mlx-lm's, and ours for each (streams, context) of `loads`."""
    with dry_device() as device, ExitStack() as stack:
        sides = [mlx_lm(config)]
        for streams, context in loads:
            running = stack.enter_context(dry_engine(config, tuning, max_model_len=110_000))
            decoding(running, streams, context, temperature=0)
            # This is the scheduler and the worker.
            sides.append((running.core.step_fn, partial(carried_over, running)))
        return [[seconds(device, *side) for side in sides] for _ in range(ROUNDS)]


def over_mlx_lm(config, tuning):
    rounds = in_export(partial(measure, config, tuning, [(1, 1000)]))
    return statistics.median(ours / theirs for theirs, ours in rounds)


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
