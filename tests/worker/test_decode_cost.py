"""What a decode step asks of a Mac: its kernel launches, and its waits."""

from unittest import mock

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from metal_plugin.worker.async_output import AsyncOutput
from tests.support.architectures import config_for
from tests.support.dry import decoding, dry_device, dry_engine, hollow_module, in_export
from tests.support.real_shapes import MODELS

QWEN3, HYBRID = (MODELS[name][0] for name in ("Qwen3-4B", "Qwen3.5-27B"))


def mlx_lm_launches(device, config, context):
    """Its leanest loop: plain caches, and no log-probabilities."""
    model = hollow_module(config)
    cache, tokens = make_prompt_cache(model), [mx.ones((1, context), mx.int32)]

    def step():
        tokens.append(mx.argmax(model(tokens.pop(), cache=cache)[:, -1:], axis=-1))
        device.submit(tokens[-1])

    step()
    step()
    return device.launches(step)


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
