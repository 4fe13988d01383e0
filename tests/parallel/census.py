"""Divides tiny random models between two processes, and compares them with the whole ones.

python -m tests.parallel.census            every architecture
python -m tests.parallel.census qwen3 ...  only these
"""

import multiprocessing
import sys
import tempfile
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from vllm.config import ParallelConfig

from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.models.loading import build_module
from metal_plugin.models.probe import distance, fit_model, probe_pool
from metal_plugin.models.tuning import tune
from metal_plugin.parallel.pipeline import Stage
from metal_plugin.parallel.ranks import ALONE, join
from metal_plugin.parallel.share import Share
from metal_plugin.parallel.tensor import Slice
from tests.support import tiny
from tests.support.architectures import VOCAB, WINDOW, architectures

CHUNKS = (WINDOW - 3, 9, 1, 1)


def logits(folder, share):
    module = build_module(folder, mx.float32, {}, False)
    share.take(module)
    model = fit_model(module, folder.name, mx.float32, share.serve, share.ranks.largest)
    share.fitted()
    tune(model)
    share.connect()
    pool, rows, position = probe_pool(model, 12), [], 0
    for length in CHUNKS:
        span = Span(position, length, [np.arange(1, 12, dtype=np.int32)], 0)
        tokens = (7 * mx.arange(position, position + length) + 3) % VOCAB
        rows.append(model.forward(InputBatch.pack([span], tokens, [1]), pool))
        mx.eval(pool.storage.submit(rows[-1]), rows[-1])
        position += length
    return mx.concatenate(rows)


def verdict(folder, share):
    try:
        expected = logits(folder, Share(ALONE))
    except ValueError:
        return "not served"
    try:
        error = distance(logits(folder, share), expected)
    except ValueError as refusal:
        return f"refused: {refusal}"
    return "matches" if error < 1e-3 else f"WRONG: by {error:.2g}"


def run_rank(rank, scratch, names, results):
    ranks = join(ParallelConfig(pipeline_parallel_size=2), rank, rank, f"file://{scratch}/store")
    for name in names:
        folder = Path(scratch, name)
        shares = {"pipeline": Stage(ranks, 1)}
        if hasattr(build_module(folder, mx.float32, {}, False), "shard"):
            shares["tensor"] = Slice(ranks)
        for kind, share in shares.items():
            outcome = verdict(folder, share)
            if rank:  # the last stage
                results.put((name, kind, outcome))
    ranks.gather(None)
    torch.distributed.destroy_process_group()  # or gloo's threads can abort the exit


def survey(names):
    """Yields (name, "pipeline" or "tensor", the outcome)."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            tiny.save(Path(scratch, name), name)
        results = context.SimpleQueue()
        ranks = [
            context.Process(target=run_rank, args=(rank, scratch, names, results), daemon=True)
            for rank in range(2)
        ]
        for rank in ranks:
            rank.start()
        while any(rank.is_alive() for rank in ranks) or not results.empty():
            codes = [rank.exitcode for rank in ranks]
            assert not any(codes), f"the ranks exited with {codes}"
            if results.empty():
                ranks[1].join(0.1)
            else:
                yield results.get()


def main(names):
    counts = Counter()
    for name, kind, outcome in survey(names or architectures()):
        print(name, kind, outcome, flush=True)
        counts[kind, outcome.partition(":")[0]] += 1
    print(*(f"{kind}: {count} {word}" for (kind, word), count in sorted(counts.items())), sep="\n")
    return sum(count for (_, word), count in counts.items() if word == "WRONG")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
