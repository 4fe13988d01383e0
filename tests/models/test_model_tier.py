"""`--additional-config '{"model_tier": ...}'`, and images on the tier that a demotion leads to."""

import json
import logging
import re

import mlx.core as mx
import pytest
import transformers
from vllm import EngineArgs

from metal_plugin.models.probe import probe_model
from metal_plugin.models.seam import Tier
from metal_plugin.models.tracing import UnsupportedModel
from metal_plugin.options import AUTO_TIER, TIER_CHOICES
from tests.support import pictures, rounding, tiny
from tests.support.architectures import config_for
from tests.support.engine import engine, prompt
from tests.vision.test_images import OPTIONS, RED, TALL, check


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm.metal_plugin"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("vllm.metal_plugin"), "propagate", False)
    return caplog


def advised(message):
    return json.loads(re.search(r"--additional-config '(.*?)'", message)[1])


def probe(name, tier_option):
    return probe_model(tiny.build(config_for(name)), name, mx.float32, tier_option=tier_option)


def test_every_tier_is_a_choice():
    assert (AUTO_TIER, *Tier) == TIER_CHOICES


@pytest.mark.parametrize("value", ["fast", True, ["paged"]], ids=str)
def test_another_value_is_refused(checkpoint, value):
    with pytest.raises(ValueError, match=r"model_tier=.*takes one of.*per sequence"):
        engine(checkpoint("llama"), additional_config={"model_tier": value}).__enter__()


def test_the_option_that_a_refusal_names_starts_the_model(checkpoint, monkeypatch, log):
    with monkeypatch.context() as broken:
        rounding.break_states(broken)
        with pytest.raises(UnsupportedModel) as refusal:
            probe("qwen3_5", AUTO_TIER)
        with engine(
            checkpoint("qwen3_5"), additional_config=advised(str(refusal.value))
        ) as running:
            broken.undo()
            assert running.model.tier == "paged" and "answers may be wrong" in log.text
            running.check([prompt(0, 9)])


def test_the_option_that_a_demotion_names_undoes_it(monkeypatch, log):
    rounding.break_positions(monkeypatch, "all zero")
    assert probe("llama", AUTO_TIER).tier == "per sequence"
    (warning,) = (record for record in log.records if record.levelno == logging.WARNING)
    model = probe("llama", advised(warning.getMessage())["model_tier"])
    assert model.tier == "paged" and all(layer.attn_variants for layer in model.layers)


def test_the_slower_tier_can_be_chosen(log):
    assert probe("llama", "per sequence").tier == "per sequence"
    assert "may be wrong" not in log.text


def test_an_encoder_refuses_the_option(tmp_path):
    transformers.BertConfig(architectures=["BertModel"]).save_pretrained(tmp_path)
    options = {"runner": "pooling", "skip_tokenizer_init": True}
    arguments = EngineArgs(str(tmp_path), additional_config={"model_tier": "paged"}, **options)
    with pytest.raises(ValueError, match="An encoder has no tiers"):
        arguments.create_engine_config()


def test_a_tier_on_which_the_model_cannot_run_is_neither_advised_nor_taken(log):
    assert probe("stablelm", AUTO_TIER).tier == "per sequence"
    assert "slower tier" in log.text and "model_tier" not in log.text
    with pytest.raises(UnsupportedModel, match=r"paged: .*Take model_tier out"):
        probe("stablelm", "paged")


def test_every_rank_follows_one_that_fails():
    worst = iter([1.0, 0.0])
    module = tiny.build(config_for("llama"))
    model = probe_model(module, "llama", mx.float32, max_over_ranks=lambda error: next(worst))
    assert model.tier == "per sequence"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "qwen3_5" else pytest.mark.slow)
        for name in pictures.MODELS
        if "moe" not in name
    ],
)
def test_a_demoted_model_serves_text_and_images(tmp_path, monkeypatch, name):
    reference, mark, words = pictures.save(tmp_path, name), pictures.MODELS[name][1], pictures.words
    with monkeypatch.context() as broken:
        rounding.break_positions(broken, "all zero")
        with engine(tmp_path, max_num_batched_tokens=80, **OPTIONS) as running:
            broken.undo()
            assert running.model.tier == "per sequence"
            # Steps end inside an image, or before it where it must stay whole.
            one = f"{words(0, 37)} {mark} {words(1, 40)}"
            two = f"{words(2, 3)} {mark} {words(3, 2)} {mark} {words(4, 5)}"
            check(running, reference, (one, [RED]), (words(5, 9), []), (two, [TALL, RED]))
