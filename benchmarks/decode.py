"""Decode speed through the real engine against the pool's size.

Run from the repository's root: python -m benchmarks.decode
"""

import math
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import mlx.core as mx
from vllm import SamplingParams

from tests.support import tiny
from tests.support.backends import BACKENDS
from tests.support.engine import engine, prompt

ROUNDS = 15
DEVICE_BACKEND = "metal" if mx.metal.is_available() else "portable"


def ours(running, tokens, count, streams=1, **first):
    """The first stream's tokens, and the seconds for a step. `first` sets its sampling."""
    llm_engine = running.llm.llm_engine
    for stream in range(streams):
        options = {"temperature": 0} | (first if stream == 0 else {})
        params = SamplingParams(max_tokens=count, ignore_eos=True, **options)
        llm_engine.add_request(str(stream), {"prompt_token_ids": tokens}, params)
    times, new = [], []
    while llm_engine.has_unfinished_requests():
        for output in llm_engine.step():
            if output.request_id == "0":
                new = list(output.outputs[0].token_ids)
                times.append(time.perf_counter())
    return new, steady(times)


def steady(times):
    """The engine runs a step ahead, so the first and last intervals are not whole steps."""
    return statistics.median(later - earlier for earlier, later in pairwise(times[3:-3]))


def compare(title, first, second, least=0.0, most=math.inf, same=True):
    """Interleaved rounds. Prints both medians, and the first's time over the second's."""
    rounds = [(first(), second()) for _ in range(ROUNDS + 1)][1:]
    agree = not same or all(a[0] == b[0] for a, b in rounds)
    ratios = sorted(a[1] / b[1] for a, b in rounds)
    a, b = (1000 * statistics.median(pair[side][1] for pair in rounds) for side in range(2))
    print(
        f"{title}: {a:.2f} ms over {b:.2f} ms a step, ratio {statistics.median(ratios):.2f} "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f}){'' if agree else ', DIFFERENT tokens'}",
        flush=True,
    )
    return agree and least <= statistics.median(ratios) <= most


def main():
    met = []
    with tempfile.TemporaryDirectory() as scratch:
        small = tiny.save(
            Path(scratch), "llama", hidden_size=256, head_dim=64, intermediate_size=512
        )
        for backend in BACKENDS:
            with ExitStack() as stack:
                runs = [
                    partial(
                        ours,
                        stack.enter_context(
                            engine(small, backend, record=False, kv_cache_memory_bytes=size)
                        ),
                        prompt(0, 64),
                        128,
                    )
                    for size in (2**30, 2**25)
                ]
                met.append(compare(f"{backend}, 4 layers, 1 GiB over 32 MiB", *runs, most=1.1))
    return 0 if all(met) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
