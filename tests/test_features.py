"""The interface between the runner and its features, and life without each of them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from metal_plugin import features
from metal_plugin.features.interface import Feature, LoadedFeature
from metal_plugin.interception import watching
from tests.support.engine import engine, prompt, reference_logits

ROOT = Path(__file__).parent.parent


class Tap(LoadedFeature):
    """Collects a layer's outputs, as a drafter that reads hidden states would."""

    def __init__(self, events):
        self.events, self.contexts = events, []

    def add_request(self, request, data):
        self.events.append("add")

    def prepare_inputs(self, step, batch, context):
        self.contexts.append(context)
        return batch

    def remove_request(self, req_id, finished):
        self.events.append("finish" if finished else "preempt")


@pytest.fixture
def events(monkeypatch):
    seen = []

    class TapFeature(Feature):
        @staticmethod
        def is_enabled(vllm_config):
            return True

        def validate_request(self, inputs, params, origin):
            if len(inputs["prompt_token_ids"]) == 13:
                raise VLLMValidationError("That is unlucky.")

        def load(self, model, checkpoint, device):
            seen.append("load")
            model.set_aux_hidden_state_layers([1])
            return Tap(seen)

        def add_memory_needs(self, profile):
            return profile._replace(weights=profile.weights + 2**24)

        def release(self):
            seen.append("release")

        def shutdown(self):
            seen.append("shutdown")

    classes = [*features.feature_classes(), TapFeature]
    monkeypatch.setattr(features, "feature_classes", lambda: classes)
    return seen


def test_a_new_feature_takes_part_in_the_whole_life_cycle(checkpoint, events):
    with engine(checkpoint("llama"), enable_sleep_mode=True) as running:
        assert 2**24 < running.worker.plan.weights < 2**24 + 2**21
        with pytest.raises(VLLMValidationError, match="unlucky"):
            running.generate([prompt(0, 13)])
        running.check([prompt(0, 5)])
        running.core.step_fn()  # This step tells the worker that the request has finished.
        running.llm.sleep()
        running.llm.wake_up()
    assert events == ["load", "add", "finish", "release", "load", "release", "shutdown"]


@pytest.mark.parametrize(("name", "tier"), [("llama", "paged"), ("stablelm", "per sequence")])
def test_a_feature_can_read_the_hidden_states_of_an_inner_layer(checkpoint, events, name, tier):
    prompts = [prompt(0, 3), prompt(1, 9)]
    with engine(checkpoint(name), async_scheduling=False) as running:
        assert running.model.tier == tier
        running.generate(prompts[::-1], max_tokens=1)
        (context,) = running.feature(Tap).contexts

    reference, outputs = load_model(checkpoint(name))[0], []

    def keep(layer, *args, **kwargs):
        outputs.append(layer(*args, **kwargs))
        return outputs[-1]

    with watching([(reference.layers[1], keep)]):
        for token_ids in prompts:
            reference(mx.array([token_ids]))
    expected = mx.concatenate(outputs, axis=1)[0]
    assert list(context.aux_hidden_states) == [1]
    np.testing.assert_allclose(context.aux_hidden_states[1][:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "stablelm"])  # There is one of each tier.
def test_the_feature_in_the_docs(checkpoint, monkeypatch, name):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    exec(code, namespace := {})
    monkeypatch.setattr(features, "feature_classes", lambda: [namespace["GainFeature"]])
    gains, prompts = (0.0, 3.0, 1.0), [prompt(0, 70), prompt(0, 66), prompt(1, 3)]
    greedy = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
    with engine(checkpoint(name)) as running:
        params = [SamplingParams(extra_args={"gain": gain}, **greedy) for gain in gains]
        outputs = running.generate(prompts, params)
        with pytest.raises(VLLMValidationError, match="must be a float"):
            running.generate([[5]], SamplingParams(extra_args={"gain": "high"}))
    for gain, token_ids, output in zip(gains, prompts, outputs, strict=True):
        reference = load_model(checkpoint(name))[0]
        reference.layers[0].mlp.down_proj.weight *= gain
        new = list(output.outputs[0].token_ids)
        expected = reference_logits(reference, token_ids + new, len(token_ids))
        actual = [logits[row] for logits, row in running.logits[output.request_id].values()]
        np.testing.assert_allclose(mx.stack(actual[:4]), expected, atol=1e-4)


SERVE = """import importlib, pkgutil, sys, metal_plugin
from tests.support.engine import engine, prompt
assert metal_plugin.__file__.startswith(sys.argv[2])
for module in pkgutil.walk_packages(metal_plugin.__path__, "metal_plugin."):
    importlib.import_module(module.name)
with engine(sys.argv[1]) as running:
    running.check([prompt(0, 20), prompt(1, 3)])
from metal_plugin.cli import main
main(["doctor", sys.argv[1]])"""


@pytest.mark.slow
@pytest.mark.parametrize("name", features.FEATURES, ids=lambda name: name.split(".")[2])
def test_the_plugin_serves_text_without_it(checkpoint, tmp_path, name):
    package = shutil.copytree(ROOT / "metal_plugin", tmp_path / "metal_plugin")
    shutil.rmtree(package / "features" / name.split(".")[2])
    listing = package / "features/__init__.py"
    listing.write_text(listing.read_text().replace(f'    "{name}",\n', ""))
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    command = [sys.executable, "-c", SERVE, checkpoint("qwen3_5"), tmp_path]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok      plan" in done.stdout
