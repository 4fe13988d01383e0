"""What a decode step asks of a Mac: its kernel launches, and its waits."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest

from metal_plugin.kernels.tuning import ALL_FUSED
from metal_plugin.layers.submission import COMMAND_BUFFER_LIMITS
from metal_plugin.platform.config import _enlarge_command_buffers
from metal_plugin.worker.async_output import AsyncOutput
from tests.support.architectures import config_for
from tests.support.dry import decoding, dry_device, dry_engine, in_export, mlx_lm_launches
from tests.support.real_shapes import MODELS

QWEN3, HYBRID = (MODELS[name][0] for name in ("Qwen3-4B", "Qwen3.5-27B"))


def test_one_stream_launches_fewer_kernels_than_mlx_lm():
    def count():
        with dry_device() as device, dry_engine(QWEN3) as running:
            ours = device.launches(decoding(running, 1, 600, temperature=0))
            return ours.total(), mlx_lm_launches(device, QWEN3, 600).total()

    ours, theirs = in_export(count)
    print(f"{ours} launches, and {theirs} in mlx-lm")
    assert 36 * 10 < ours <= 0.9 * theirs


@pytest.mark.parametrize("config", [QWEN3, HYBRID], ids=["dense", "hybrid"])
def test_launches_do_not_grow_with_the_streams(config):
    def count():
        with dry_device() as device, dry_engine(config) as running:
            return [
                [device.launches(decoding(running, n, 20, **settings)) for n in (2, 64)]
                for settings in ({"temperature": 0}, {"top_p": 0.9, "top_k": 20})
            ]

    for few, many in in_export(count):
        assert few == many and few.total() > 36 * 10


def test_the_fused_kernels_halve_the_launches_of_a_mixture_of_experts():
    def count():
        config = MODELS["Qwen3.5-35B-A3B"][0]
        with dry_device() as device, dry_engine(config, ALL_FUSED) as running:
            return [device.launches(decoding(running, n, 600, temperature=0)) for n in (1, 4)]

    for launches in in_export(count):
        assert 40 * 10 < launches.total() <= 900 and not launches["Arange"]


def test_a_deep_model_is_submitted_while_it_is_built():
    def check():
        with dry_device() as device, dry_engine(QWEN3) as running:
            step = decoding(running, 1, 20, temperature=0)
            device.events.clear()
            step()
            assert [kind for kind, _ in device.events] == ["submit"] * (36 // 8 + 1) + ["wait"]

    in_export(check)


def test_only_a_text_generator_gets_larger_command_buffers():
    def limits(runner_type):
        model_config = SimpleNamespace(runner_type=runner_type, is_encoder_decoder=False)
        _enlarge_command_buffers(SimpleNamespace(model_config=model_config))
        return [os.environ.get(name) for name in COMMAND_BUFFER_LIMITS]

    with mock.patch.dict(os.environ, METAL_PLUGIN_BACKEND="metal", MLX_MAX_MB_PER_BUFFER="7"):
        assert limits("generate") == ["1000", "7"]
        assert limits("pooling") == [None, "7"]


SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "seed": 1},
    {"top_k": 5, "top_p": 0.3, "min_p": 0.1},
    {"repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": 0.5},
    {"logit_bias": {7: 2}, "allowed_token_ids": [5, 7], "min_tokens": 50},
    {"logprobs": 3},
]


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5", "gpt_oss"])
def test_a_step_waits_once_and_only_after_it_submits_the_next(model_type):
    def check():
        with (
            dry_device() as device,
            dry_engine(config_for(model_type)) as running,
            mock.patch.object(AsyncOutput, "_logprobs", return_value=None),  # submitted with tokens
        ):
            for settings in SETTINGS:
                step = decoding(running, 3, 20, **settings)
                for _ in range(3):
                    tokens, *_ = device.submitted
                    device.events.clear()
                    step()
                    (first, _), (second, (awaited,)) = device.events
                    assert (first, second) == ("submit", "wait") and awaited is tokens

    in_export(check)
