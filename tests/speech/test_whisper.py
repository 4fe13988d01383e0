"""A tiny Whisper through the real engine, against transformers."""

import json
import shutil
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import SpeechToTextConfig
from vllm.config.speech_to_text import SpeechToTextParams
from vllm.exceptions import VLLMValidationError

from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.features.speech.feature import SpeechFeature
from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.families.speech.model import SpeechModule, build_speech_module
from metal_plugin.models.families.speech.prompts import EnglishSpeechModel, SpeechModel
from metal_plugin.models.families.speech.timestamps import Timestamps
from tests.speech.tiny_whisper import (
    END,
    RATE,
    START,
    ZERO,
    clip,
    save,
    their_logprobs,
    their_timestamp_rules,
)
from tests.support.backends import BACKENDS
from tests.support.engine import engine, prompt

OPTIONS = {"skip_tokenizer_init": False, "max_model_len": 96, "block_size": 16}
OPTIONS["logprobs_mode"] = "processed_logprobs"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    return folder, *save(folder)


def request(seed, length):
    return clip(seed), [START, *(token % 256 for token in prompt(seed, length - 1))]


def error(running, theirs, requests, max_tokens=6):
    """The largest difference from transformers, in the likeliest tokens' log-probabilities."""
    prompts = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (audio, RATE)}},
            "decoder_prompt": {"prompt_token_ids": tokens},
        }
        for audio, tokens in requests
    ]
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=5, ignore_eos=True)
    outputs, errors = running.llm.generate(prompts, params, use_tqdm=False), []
    for own, output in zip(requests, outputs, strict=True):
        reply = output.outputs[0]
        assert len(reply.token_ids) == max_tokens
        expected = their_logprobs(*theirs, *own, reply.token_ids)
        for row, top in zip(expected, reply.logprobs, strict=True):
            actual = np.array([entry.logprob for entry in top.values()])
            errors += list(actual.clip(-99) - row[list(top)].clip(-99))
    return np.abs(errors).max()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_ragged_batch_matches_transformers_through_preemption(saved, backend):
    folder, *theirs = saved
    requests = [request(seed, length) for seed, length in enumerate((1, 14, 4, 29, 12))]
    for _, tokens in requests[1::3]:
        tokens[-1] = ZERO
    with engine(folder, backend, num_gpu_blocks_override=8, **OPTIONS) as running:
        assert error(running, theirs, requests, max_tokens=24) < 1e-4
        assert running.num_preemptions
        lengths = [sorted(step.num_scheduled_tokens.values()) for step in running.steps]
        assert any(own[0] == 1 < own[-1] for own in lengths if own), "no step was mixed"
        (audio,) = running.runner.loaded_features
        assert audio.clips.keys() == running.runner.requests.keys()


def test_timestamp_rules_are_those_of_transformers():
    rng, tokens = np.random.default_rng(0), [ZERO, 7]
    running = Timestamps(END, ZERO, tokens)
    for _ in range(40):
        logits = rng.normal(0, 3, ZERO + 300).astype(np.float32)
        logits[ZERO:] += 4 - np.arange(300) / 10  # so that the times do not run out
        expected = their_timestamp_rules(tokens, torch.tensor(logits)).numpy()
        for ours in (running, Timestamps(END, ZERO, tokens)):  # The second has been preempted.
            np.testing.assert_array_equal(ours.apply(mx.array(logits), len(tokens)), expected)
        tokens.append(int(expected.argmax()))
        running.observe(mx.array(tokens[-1]))
    assert 4 < sum(token >= ZERO for token in tokens) < 36


def test_the_life_of_an_engine(saved):
    folder, *theirs = saved
    with engine(folder, **OPTIONS | {"max_num_seqs": 2, "enable_sleep_mode": True}) as running:
        assert running.worker.get_supported_tasks() == ("transcription",)
        with pytest.raises(VLLMValidationError, match="needs one audio clip"):
            running.generate([[START]])

        # A repeated clip is encoded once, and the next one is not mistaken for it.
        encode = SpeechModule.encode
        with mock.patch.object(SpeechModule, "encode", autospec=True, side_effect=encode) as spy:
            assert error(running, theirs, [request(0, 1), request(0, 4), request(1, 4)]) < 1e-4
        assert spy.call_count == 2

        assert running.worker.probe_forward() is None
        running.llm.sleep()
        running.llm.wake_up()
        assert error(running, theirs, [request(2, 4)]) < 1e-4


def test_the_plan_counts_a_clip_for_each_request(saved):
    folder = saved[0]
    config = EngineArgs(str(folder), dtype="float32").create_engine_config()
    shape = SpeechFeature(config).add_memory_needs(MemoryProfile([], 0, 0, 0))
    saved_config = config.model_config.hf_config.saved_config
    module = build_speech_module(open_checkpoint(folder), saved_config, mx.float32)
    mel = mx.ones((16, 100))
    mx.eval(module.parameters(), mel)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(keys := module.encode(mel))
    assert sum(x.nbytes for pair in keys for x in pair) == shape.sequence
    assert mx.get_peak_memory() - before <= shape.scratch + shape.sequence


def test_a_checkpoint_that_mlx_audio_quantized(saved, tmp_path):
    from mlx_audio.convert import convert

    folder, *theirs = saved
    # Left to guess the domain, it imports a speech synthesizer that downloads weights.
    convert(str(folder), str(tmp_path), True, q_group_size=32, q_bits=8, model_domain="stt")
    with engine(tmp_path, **OPTIONS) as running:
        assert running.worker.get_model().layers[0].cross_attn.key.bits == 8
        assert error(running, theirs, [request(0, 4), request(1, 9)]) < 0.15


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "--speculative-config with Whisper",
        ),
        ({"enable_lora": True}, "--enable-lora with Whisper"),
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size or .* with Whisper"),
        ({"enable_prefix_caching": True}, "--enable-prefix-caching with Whisper"),
        ({"language_model_only": True}, "--language-model-only"),
        ({"hf_overrides": {"num_mel_bins": 128}}, r"spectrograms of shape \(16, 100\)"),
        ({"hf_overrides": {"activation_function": "relu"}}, "other than GELU"),
    ],
)
def test_flags_are_refused_at_start_up(saved, options, cause):
    with pytest.raises(ValueError, match=cause):
        EngineArgs(str(saved[0]), **options).create_engine_config()


def test_checkpoints_are_refused_by_cause(saved, tmp_path):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    for changed, cause in (
        ({"model_type": "whisper", "n_mels": 16}, "mlx-whisper's format.*mlx_audio.convert"),
        (config | {"quantization_config": {"quant_method": "gptq"}}, "other than MLX's"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(changed))
        with pytest.raises(ValueError, match=cause):
            EngineArgs(str(tmp_path)).create_engine_config()


def test_a_missing_extra_is_named(saved):
    with (
        mock.patch.dict("sys.modules", mlx_audio=None),
        pytest.raises(ValueError, match=r"needs mlx_audio.*pip install 'metal-plugin\[audio\]'"),
    ):
        EngineArgs(str(saved[0])).create_engine_config()


def decoder_prompt(model, **fields):
    usual = {"audio": clip(0), "stt_config": SpeechToTextConfig(), "model_config": None}
    params = SpeechToTextParams(**usual | {"language": "en"} | fields)
    return model.get_generation_prompt(params)["decoder_prompt"]["prompt"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"audio": np.zeros(0)}, "empty"),
        ({"audio": np.array([0, np.nan])}, "NaN"),
        ({"hotwords": "MLX"}, "hotwords"),
        ({"task_type": "translate", "to_language": "de"}, "only into English"),
    ],
)
def test_requests_are_refused_by_cause(fields, cause):
    with pytest.raises(VLLMValidationError, match=cause):
        decoder_prompt(SpeechModel, **fields)


def test_an_english_only_prompt_has_no_language():
    assert "<|en|><|transcribe|>" in decoder_prompt(SpeechModel)
    assert decoder_prompt(EnglishSpeechModel) == "<|startoftranscript|><|notimestamps|>"
    with pytest.raises(VLLMValidationError, match="only English"):
        EnglishSpeechModel.validate_language("de")
