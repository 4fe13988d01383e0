"""Settings that mlx-lm's models ignore are followed as transformers follows them, or refused."""

import json

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from vllm import EngineArgs, SamplingParams

from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.hf_config import with_overrides
from metal_plugin.models.loading import build_module, check_config
from tests.support import transformers_models as models
from tests.support.architectures import FULL, SLIDING, config_for
from tests.support.engine import engine
from tests.support.transformers_models import TOKENS, TOLERANCE, YARN, error, scaled, with_text


def expected_logits(folder, config, weights):
    models.write_config(folder, config)
    return models.their_logits(folder, weights)


def assert_engine_matches(folder, expected, **options):
    """Compare the prompt's logprobs, from steps that are shorter than the prompt."""
    (tokens,), params = TOKENS, SamplingParams(max_tokens=1, prompt_logprobs=0)
    with engine(folder, record=False, max_num_batched_tokens=16, **options) as running:
        assert running.model.tier == "paged"
        rows = running.generate([tokens], params)[0].prompt_logprobs[1:]
    actual = [row[token].logprob for row, token in zip(rows, tokens[1:], strict=True)]
    logprobs = torch.tensor(expected[0]).log_softmax(-1)
    np.testing.assert_allclose(actual, logprobs[range(len(rows)), tokens[1:]], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "edits", "overrides"),
    [
        ("qwen3_moe", {"rope_scaling": YARN}, {}),
        ("qwen3_moe", {}, {"rope_scaling": YARN}),
        ("qwen3_5", {}, {"text_config": {"rope_parameters": YARN}}),
        ("qwen3_5", {}, {"rope_scaling": YARN}),
    ],
    ids=["in-the-file", "override", "partial-override", "override-outside-text-config"],
)
def test_the_engine_applies_yarn(tmp_path, name, edits, overrides):
    config, weights = models.save(tmp_path, name)
    expected = expected_logits(tmp_path, scaled(config, YARN), weights)
    assert error(expected_logits(tmp_path, config, weights), expected) > 10 * TOLERANCE
    models.write_config(tmp_path, with_text(config, **edits))
    assert_engine_matches(tmp_path, expected, hf_overrides=json.loads(json.dumps(overrides)))


@pytest.mark.parametrize("name", ["gemma2", "mistral"])
def test_the_engine_applies_a_sliding_window(tmp_path, name):
    config, weights = models.save(tmp_path, name)
    expected = expected_logits(tmp_path, config, weights)
    assert error(models.mlx_lm_logits(tmp_path), expected) > 10 * TOLERANCE
    assert_engine_matches(tmp_path, expected)


@pytest.mark.parametrize(
    ("name", "scaling"),
    [
        ("qwen3_5", YARN),
        ("qwen2_moe", YARN),
        ("gemma3_text", {"rope_type": "linear", "factor": 8.0}),
        ("gpt_oss", YARN | {"truncate": False}),
        ("llama", YARN | {"attention_factor": 1.3}),
    ],
)
def test_a_scaling_under_either_key(tmp_path, name, scaling):
    config, weights = models.save(tmp_path, name)
    expected = expected_logits(tmp_path, scaled(config, scaling), weights)
    assert error(models.our_logits(tmp_path), expected) < TOLERANCE
    models.write_config(tmp_path, with_text(config, rope_scaling=scaling))
    assert error(models.our_logits(tmp_path), expected) < TOLERANCE


@pytest.mark.parametrize("original", [32, 256], ids=["long", "short"])
def test_the_context_length_chooses_longropes_factors(tmp_path, original):
    config, weights = models.save(tmp_path, "phi3", original_max_position_embeddings=original)
    expected = expected_logits(tmp_path, scaled(config, models.longrope(config, original)), weights)
    assert error(models.our_logits(tmp_path), expected) < TOLERANCE


def test_a_dynamic_scaling_past_the_trained_length(tmp_path):
    config, weights = models.save(tmp_path, "qwen3_moe", max_position_embeddings=16)
    plain, dynamic = models.our_logits(tmp_path), {"rope_type": "dynamic", "factor": 4.0}
    expected = expected_logits(tmp_path, scaled(config, dynamic), weights)
    assert error(models.our_logits(tmp_path), expected) < TOLERANCE < error(plain, expected)


@pytest.mark.parametrize("name", ["ernie4_5_moe", "glm", "jamba", "mamba2", "recurrent_gemma"])
def test_a_fault_of_mlx_lm_is_corrected(tmp_path, name):
    expected = expected_logits(tmp_path, *models.save(tmp_path, name))
    assert error(models.our_logits(tmp_path), expected) < TOLERANCE


def test_the_checks_do_not_repeat_transformers_warnings(caplog, monkeypatch):
    monkeypatch.setattr(transformers.logging.get_logger(), "handlers", [caplog.handler])
    config = config_for("qwen3", rope_scaling=YARN | {"attn_factor": 0.9})
    check_config(config, trust_remote_code=False)
    assert "attn_factor" not in caplog.text
    transformers.Qwen3Config(rope_scaling=config["rope_scaling"])
    assert "attn_factor" in caplog.text


def test_overrides_keep_what_they_do_not_name():
    base = {"rope_theta": 5.0, "partial_rotary_factor": 0.5}
    config = {"rope_parameters": base | YARN | {"beta_fast": 8}}
    linear = {"type": "linear", "factor": 2.0}
    for overrides, expected in [
        ({"rope_scaling": linear}, base | linear),
        ({"rope_scaling": None}, base | {"rope_type": "default"}),
        ({"rope_scaling": {"factor": 8.0}}, config["rope_parameters"] | {"factor": 8.0}),
        ({"rope_theta": 7.0}, config["rope_parameters"] | {"rope_theta": 7.0}),
    ]:
        assert with_overrides(config, overrides)["rope_parameters"] == expected


def test_a_scaling_in_the_file_keeps_the_positions_of_images(tmp_path):
    config, _ = models.save(tmp_path, "qwen3_5")
    models.write_config(tmp_path, with_text(config, rope_scaling=YARN))
    parsed = transformers.AutoConfig.from_pretrained(tmp_path).text_config
    assert "mrope_section" not in parsed.rope_parameters
    arguments = EngineArgs(str(tmp_path), skip_tokenizer_init=True, language_model_only=True)
    assert arguments.create_engine_config().model_config.uses_mrope


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_for("qwen3", rope_scaling={"rope_type": "yarn"}), "yarn needs 'factor'. Add"),
        (config_for("qwen3", rope_scaling=YARN | {"factor": "4"}), "cannot use.*Correct"),
        (config_for("qwen3", rope_scaling=YARN | {"factor": -4}), "not positive.*Correct"),
        (config_for("qwen3", rope_scaling="yarn"), "Make it a JSON object"),
        (config_for("qwen3_5") | {"rope_scaling": YARN}, "outside text_config.*Move it"),
        (config_for("llama", hidden_act="relu"), "hidden_act to 'relu'.*only computes 'silu'"),
        (config_for("olmoe", clip_qkv=8.0), "clip_qkv to 8.0"),
    ],
)
def test_a_config_is_refused_before_the_download(config, message):
    with pytest.raises(ValueError, match=message):
        check_config(config, trust_remote_code=False)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("qwen3_moe", {"rope_scaling": {"type": "yarm", "factor": 4}}, "ignores.*Choose a rope_t"),
        ("nanochat", {"rope_scaling": YARN}, "no rotary module.*Remove it"),
        ("gemma4_text", {"rope_scaling": YARN | {"partial_rotary_factor": 0.5}}, "cannot combine"),
        ("gemma3_text", {"layer_types": [SLIDING, FULL, FULL, FULL]}, "ignores its layer_types"),
    ],
)
def test_a_model_is_refused_as_it_is_built(checkpoint, name, overrides, message):
    with pytest.raises(ValueError, match=message):
        build_module(open_checkpoint(checkpoint(name)), mx.float32, overrides)
