"""What the disk cache saves, what it costs, and how much it writes.

Run from the repository's root: python -m benchmarks.disk_cache [restore] [cost] [bytes] [--smoke]
`benchmarks.disk_store` times start-up and look-ups in a folder of 100,000 entries.
"""

import fcntl
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from metal_plugin.features.disk_cache.restoring import Restorer
from tests.support.backends import DEFAULT_BACKEND
from tests.support.disk_cache import drain, entries, options, release
from tests.support.disk_writes import agent_session, caching_server
from tests.support.engine import engine, prompt
from tests.support.server import SMOL

IS_SMOKE = "--smoke" in sys.argv
RESTORED, PREFILLED, DECODED, ROUNDS = (256, 128, 8, 1) if IS_SMOKE else (8000, 768, 64, 7)
ENGINE = {"record": False, "max_model_len": 8192, "max_num_batched_tokens": 2048}
ENGINE |= {"num_gpu_blocks_override": 160, "enable_sleep_mode": True}
# The first prompt, and each turn's message and reply, in tokens.
SESSIONS = [(20_000, 600, 150), (14_000, 150, 50), (25_000, 1500, 300)]


def timed(function, *arguments):
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def report(name, figures, least):
    middle = statistics.median(figures)
    print(f"{name}: {middle:.2f} ({min(figures):.2f} to {max(figures):.2f}), target {least}")
    return middle >= least


def read_plainly(files, buffer):
    """Read files end to end into memory that is already mapped, as the pool's is."""
    view = memoryview(buffer)
    for file in files:
        with file.open("rb", buffering=0) as stream:
            if hasattr(fcntl, "F_NOCACHE"):  # The cache reads that way on macOS.
                fcntl.fcntl(stream, fcntl.F_NOCACHE, 1)
            view = view[stream.readinto(view) :]


def restore(folder):
    tokens, spent = prompt(0, RESTORED + 1), []

    def timing(method):
        def call(*arguments):
            seconds, result = timed(method, *arguments)
            spent.append(seconds)
            return result

        return call

    methods = {name: timing(getattr(Restorer, name)) for name in ("wants", "restore_wanted")}
    with (
        mock.patch.multiple(Restorer, **methods),
        engine(SMOL, DEFAULT_BACKEND, **ENGINE | options(folder)) as running,
    ):
        cold, (expected,) = timed(running.generate, [tokens], None, 1)
        over_prefill, over_reading = [], []
        for _ in range(ROUNDS):
            release(running)
            spent.clear()
            warm, (output,) = timed(running.generate, [tokens], None, 1)
            assert output.num_cached_tokens == RESTORED
            assert output.outputs[0].token_ids == expected.outputs[0].token_ids
            files = entries(folder)
            buffer = np.ones(sum(file.stat().st_size for file in files), np.uint8)
            over_prefill.append(cold / warm)
            over_reading.append(timed(read_plainly, files, buffer)[0] / sum(spent))
    print(f"{RESTORED} tokens, {buffer.nbytes / 1e6:.0f} MB: first token after {cold:.2f} s cold")
    print(f"and {warm:.3f} s from the disk, {sum(spent):.3f} s of which are the restore")
    return [
        report("Speed to the first token, over a prefill's", over_prefill, 20),
        report("Speed of the restore, over reading its files", over_reading, 0.5),
    ]


def cost(folder):
    def seconds(running, tokens, max_tokens):
        """Include the writes that follow the last token."""
        return timed(lambda: (running.generate([tokens], None, max_tokens), drain(running.core)))[0]

    with (
        engine(SMOL, DEFAULT_BACKEND, **ENGINE) as plain,
        engine(SMOL, DEFAULT_BACKEND, **ENGINE | options(folder)) as caching,
    ):
        ratios = {"Cold prefill": [], "Decode": []}
        for seed in range(ROUNDS + 1):  # The first round warms up.
            work = [(prompt(seed, PREFILLED), 1), (prompt(100 + seed, 8), DECODED)]
            for name, request in zip(ratios, work, strict=True):
                order = (plain, caching)[:: 1 if seed % 2 else -1]
                times = {running: seconds(running, *request) for running in order}
                ratios[name] += [times[plain] / times[caching]] if seed else []
    return [report(f"{name}, with the cache over without", x, 0.97) for name, x in ratios.items()]


def written(folder):
    met = []
    for drafts in (False, True):
        with caching_server("Qwen3.5-27B", drafts) as server:
            for session in SESSIONS[: 1 if IS_SMOKE else None]:
                for keeps in (True, False):
                    ratio = agent_session(server, *session, 2 if IS_SMOKE else 50, keeps)
                    print(
                        f"Bytes written over keys and values, {session} tokens, replies "
                        f"{'kept' if keeps else 'rewritten'}{', DFlash2' * drafts}: {ratio:.2f}"
                    )
                    met.append(ratio <= 2)
    return met


def main():
    parts, met = {"restore": restore, "cost": cost, "bytes": written}, []
    for name in [name for name in parts if name in sys.argv] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            met += parts[name](Path(scratch))
    return 0 if all(met) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
