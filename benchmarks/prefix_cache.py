"""What prefix caching costs when nothing is shared, and what it reuses when much is.

Run from the repository's root: python -m benchmarks.prefix_cache
"""

import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support import tiny
from tests.support.conversations import MODELS, SYSTEM_TOKENS, chat
from tests.support.engine import engine, prompt

ROUNDS = 15
SERVER = {"record": False, "max_model_len": None, "max_num_batched_tokens": 2048}


def cost(name, folder):
    seeds = itertools.count()
    with (
        engine(folder, **SERVER) as cached,
        engine(folder, enable_prefix_caching=False, **SERVER) as uncached,
    ):

        def seconds(running, tokens):
            started = time.perf_counter()
            running.generate([tokens], max_tokens=64)
            return time.perf_counter() - started

        prompts = (prompt(next(seeds), 3000) for _ in range(ROUNDS))
        ratios = sorted(seconds(cached, p) / seconds(uncached, p) for p in prompts)
    print(f"{name}: time with caching over without: {statistics.median(ratios):.2f}", end=" ")
    print(f"({ratios[0]:.2f} to {ratios[-1]:.2f})", flush=True)
    return statistics.median(ratios) < 1.05


def reuse(name, folder):
    for keeps in (True, False):
        with engine(folder, **SERVER) as running:
            system = prompt(0, SYSTEM_TOKENS)
            turns = list(chat(running, system, 1, 10, keeps))[1:]
            second, third = (next(chat(running, system, seed, 1, keeps))[0] for seed in (2, 3))
        print(
            f"{name}, thinking {'kept' if keeps else 'dropped'}: "
            f"worst later turn {min(cached / shared for cached, shared in turns):.1%}, "
            f"second conversation {second / SYSTEM_TOKENS:.1%}, third {third / SYSTEM_TOKENS:.1%}",
            flush=True,
        )


def main():
    met = []
    for name, changes in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = tiny.save(Path(scratch), name, max_position_embeddings=32768, **changes)
            met.append(cost(name, folder))
            reuse(name, folder)
    return 0 if all(met) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
