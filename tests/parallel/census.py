"""Divides tiny random models between two processes, and compares them with the whole ones."""

import multiprocessing
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import torch
from vllm.config import ParallelConfig

from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.comparison import DummyRun, logits_error
from metal_plugin.models.loading import build_module
from metal_plugin.models.probe import probe_model
from metal_plugin.models.speedups import speed_up_if_exact
from metal_plugin.parallel.pipeline import PipelineStage
from metal_plugin.parallel.ranks import join_ranks
from metal_plugin.parallel.shard import Shard
from metal_plugin.parallel.tensor import TensorShard
from tests.support import tiny
from tests.support.architectures import VOCAB, WINDOW

CHUNKS = (WINDOW - 3, 9, 1, 1)


def logits(folder, shard):
    module = build_module(open_checkpoint(folder), mx.float32)
    shard.drop_other_weights(module)
    model = probe_model(module, folder.name, mx.float32, shard.make_model, shard.ranks.largest)
    shard.finish_probe()
    speed_up_if_exact(model)
    shard.connect()
    run, rows = DummyRun(model, max_len=sum(CHUNKS)), []
    for length in CHUNKS:
        (start,) = run.num_computed_tokens
        rows.append(
            run.step([(7 * position + 3) % VOCAB for position in range(start, start + length)])
        )
        mx.eval(run.pool.storage.submit(), rows[-1])
    return mx.concatenate(rows)


def verdict(folder, shard):
    try:
        expected = logits(folder, Shard())
    except ValueError:
        return "not served"
    try:
        error = logits_error(logits(folder, shard), expected)
    except ValueError as refusal:
        return f"refused: {refusal}"
    return "matches" if error < 1e-3 else f"WRONG: by {error:.2g}"


def run_rank(rank, scratch, names, results):
    ranks = join_ranks(
        ParallelConfig(pipeline_parallel_size=2), rank, rank, f"file://{scratch}/store"
    )
    for name in names:
        folder = Path(scratch, name)
        shards = {"pipeline": PipelineStage(ranks, 1)}
        if hasattr(build_module(open_checkpoint(folder), mx.float32), "shard"):
            shards["tensor"] = TensorShard(ranks)
        for kind, shard in shards.items():
            outcome = verdict(folder, shard)
            if rank:  # the last stage
                results.put((name, kind, outcome))
    ranks.gather(None)
    torch.distributed.destroy_process_group()  # or gloo's threads can abort the exit


class _Inbox:
    """The names that `run_rank` loops over, which reach its process one at a time.

    When the rank comes back for another name it has finished the last, so None goes to `results`.
    """

    def __init__(self, names, results):
        self.names, self.results = names, results

    def __iter__(self):
        for name in iter(self.names.get, None):
            yield name
            self.results.put(None)


class RankPair:
    """Two processes that divide one model after another, since starting them takes far longer."""

    def __init__(self, scratch):
        context = multiprocessing.get_context("spawn")
        self.scratch, self.results = scratch, context.SimpleQueue()
        self.inboxes = [_Inbox(context.SimpleQueue(), self.results) for _ in range(2)]
        self.processes = [
            context.Process(target=run_rank, args=(rank, scratch, inbox, self.results), daemon=True)
            for rank, inbox in enumerate(self.inboxes)
        ]
        for process in self.processes:
            process.start()

    @property
    def exit_codes(self):
        return [process.exitcode for process in self.processes]

    def divide(self, name):
        """Return the verdict for "pipeline", and for "tensor" if mlx-lm can shard the model."""
        tiny.save(Path(self.scratch, name), name)
        for inbox in self.inboxes:
            inbox.names.put(name)
        verdicts, num_finished, deadline = {}, 0, time.monotonic() + 600
        while num_finished < 2:
            assert self.exit_codes == [None, None], f"the ranks exited with {self.exit_codes}"
            assert time.monotonic() < deadline, f"the ranks hang on {name}"
            if self.results.empty():
                time.sleep(0.05)
            elif result := self.results.get():
                _, kind, outcome = result
                verdicts[kind] = outcome
            else:
                num_finished += 1
        return verdicts

    def finish(self):
        """Tell both ranks that no more models follow, and assert that they exit cleanly."""
        for inbox in self.inboxes:
            inbox.names.put(None)
        for process in self.processes:
            process.join(60)
        assert self.exit_codes == [0, 0], f"the ranks exited with {self.exit_codes}"

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()


@contextmanager
def dividing():
    """Yield a function that takes an architecture's name and returns `RankPair.divide`'s verdicts.

    After a rank has crashed or hung, the next call starts a new pair, so one fault fails one test.
    """
    pair = None

    def divide(name):
        nonlocal pair
        pair = pair or RankPair(tempfile.mkdtemp(dir=scratch))
        try:
            return pair.divide(name)
        except BaseException:
            pair.kill()
            pair = None
            raise

    with tempfile.TemporaryDirectory() as scratch:
        try:
            yield divide
            if pair:
                pair.finish()
        finally:
            if pair:
                pair.kill()


def survey(names):
    """Yield (name, "pipeline" or "tensor", the verdict) for each way to divide each model."""
    with dividing() as divide:
        for name in names:
            for kind, outcome in divide(name).items():
                yield name, kind, outcome
