"""A warm agent turn's first token, against a bare prefill of the tokens that it recomputes.

Run from the repository's root: python -m benchmarks.agent
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx
from vllm import SamplingParams

from benchmarks.decode import DEVICE_BACKEND
from tests.support import tiny
from tests.support.conversations import MODELS, SYSTEM_TOKENS
from tests.support.engine import engine, prompt

TURNS, TURN_TOKENS, REPLY_TOKENS = 15, 400, 64


def warm_turns(running):
    """Yields the seconds to each turn's first token, and the batches of its prefill."""
    runner, batches = running.runner, []
    model, forward = runner.loaded.model, runner.loaded.model.forward
    model.forward = lambda batch, *rest: batches.append(batch) or forward(batch, *rest)
    params = SamplingParams(temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True)
    history = prompt(0, SYSTEM_TOKENS)
    for turn in range(1 + TURNS):
        history += prompt(1 + turn, TURN_TOKENS)
        engine = running.llm.llm_engine
        batches.clear()
        started = time.perf_counter()
        engine.add_request(str(turn), {"prompt_token_ids": history}, params)
        while not (outputs := engine.step()):
            pass
        first_token = time.perf_counter() - started
        chunks = [batch for batch in batches if batch.spans[0].num_computed_tokens < len(history)]
        while engine.has_unfinished_requests():
            outputs = engine.step() or outputs
        history += outputs[0].outputs[0].token_ids
        if turn:
            yield first_token, chunks


def main():
    met = []
    for name, changes in ({"qwen3": {"num_hidden_layers": 2}} | MODELS).items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = tiny.save(Path(scratch), name, max_position_embeddings=32768, **changes)
            options = {"record": False, "max_model_len": None, "max_num_batched_tokens": 2048}
            with engine(folder, DEVICE_BACKEND, **options) as running:
                turns = list(warm_turns(running))
                # Afterwards, since it overwrites recurrent states that later turns would hit.
                runner, measured = running.runner, []
                for first_token, chunks in turns:
                    started = time.perf_counter()
                    for batch in chunks:
                        logits = runner.loaded.model.logits(batch, runner.loaded.pool)
                        mx.eval(runner.loaded.pool.storage.submit(logits), logits)
                    measured.append(first_token / (time.perf_counter() - started))
        print(f"{name}: {statistics.median(measured):.2f}", end=" ")
        print(f"({min(measured):.2f} to {max(measured):.2f})", flush=True)
        met.append(statistics.median(measured) <= 1.2)
    return 0 if all(met) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
