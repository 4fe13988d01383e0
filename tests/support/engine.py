"""A real vLLM engine in this process, with its logits recorded."""

import os
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from vllm import LLM, SamplingParams

from metal_plugin.features.interface import Speculator
from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.families.corrections import correct_model
from tests.support.architectures import VOCAB

DEFAULTS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_seqs": 16,
    "use_tqdm_on_load": False,
}


def prompt(seed, length):
    return np.random.default_rng(seed).integers(3, VOCAB, length).tolist()


def reference_model(folder):
    """mlx-lm's model, but for the few faults that the comparison with transformers has shown."""
    model, config = load_model(folder)
    correct_model(model, config, open_checkpoint(folder).weights)
    return model


def reference_logits(model, tokens, num_prompt):
    """mlx-lm's logits for each token after the prompt, from its own caches."""
    cache = make_prompt_cache(model)
    pieces = [tokens[:num_prompt], *([token] for token in tokens[num_prompt:-1])]
    rows = [model(mx.array([piece]), cache=cache)[0, -1] for piece in pieces]
    return np.array(mx.stack(rows).astype(mx.float32))


class Engine:
    def __init__(self, llm, folder):
        self.llm, self.folder = llm, Path(folder)
        self.core = llm.llm_engine.engine_core.engine_core
        self.worker = self.core.model_executor.driver_worker.worker
        self.steps = []  # the scheduler's outputs
        self.logits = defaultdict(dict)  # request id: position: row
        self.reference = None

    @property
    def runner(self):
        return self.worker.model_runner

    @property
    def model(self):
        return self.runner.loaded.model

    @property
    def drafter(self):
        return self.feature(Speculator).drafter

    def feature(self, kind):
        """Return the loaded feature of that class, or None."""
        return next((f for f in self.runner.loaded_features if isinstance(f, kind)), None)

    def record(self):
        runner = self.runner
        execute, sample = runner.execute_model, runner.sampler.sample

        def recording(logits, rows, positions, grammar):
            for row, (own, position) in enumerate(zip(rows, positions, strict=True)):
                self.logits[own.req_id.partition("-")[0]][position] = (logits, row)
            return sample(logits, rows, positions, grammar)

        runner.execute_model = lambda step: self.steps.append(step) or execute(step)
        runner.sampler.sample = recording

    @property
    def num_preemptions(self):
        return sum(len(step.preempted_req_ids or ()) for step in self.steps)

    def generate(self, prompts, params=None, max_tokens=4):
        params = params or SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        inputs = [{"prompt_token_ids": tokens} for tokens in prompts]
        return self.llm.generate(inputs, params, use_tqdm=False)

    def check(self, prompts, max_tokens=4, tolerance=1e-4):
        """Generate, and hold every step's logits to mlx-lm's."""
        self.reference = self.reference or reference_model(self.folder)
        outputs = self.generate(prompts, max_tokens=max_tokens)
        for tokens, output in zip(prompts, outputs, strict=True):
            new = list(output.outputs[0].token_ids)
            assert len(new) == max_tokens
            expected = reference_logits(self.reference, tokens + new, len(tokens))
            recorded = self.logits[output.request_id]
            rows = [recorded[len(tokens) + index] for index in range(max_tokens)]
            actual = np.array([np.array(logits[row].astype(mx.float32)) for logits, row in rows])
            error = np.abs(actual - expected).max() / np.abs(expected).max()
            assert error <= tolerance, f"logits are off by {error:.2g} of their scale"
            assert new == actual.argmax(-1).tolist()
        return outputs


@contextmanager
def engine(folder, backend="portable", record=True, tuning=None, **options):
    """With `tuning`, the engine uses that in place of the tuner's choices."""
    tune = mock.patch("metal_plugin.worker.worker.tune", lambda *_: tuning)
    with (
        mock.patch.dict(os.environ, METAL_PLUGIN_BACKEND=str(backend)),
        tune if tuning else nullcontext(),
    ):
        llm = LLM(str(folder), **DEFAULTS | options)
    try:
        running = Engine(llm, folder)
        assert running.worker.backend == backend, "the plugin fell back"
        if record:
            running.record()
        yield running
    finally:
        llm.llm_engine.engine_core.shutdown()
