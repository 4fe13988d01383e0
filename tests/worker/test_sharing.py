"""A server keeps its streams decoding while a long prompt is prefilled."""

import pytest
from vllm import SamplingParams

from metal_plugin.options import SHARE
from tests.support.arguments import serve_arguments
from tests.support.engine import engine, prompt

DECODE_COST = 4  # On the fake clock, a step takes as long as this many tokens of prefill do.
OPTIONS = {"max_model_len": 4096, "max_num_batched_tokens": 2048, "record": True}
SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 4096}


def prefill_steps(running, has_decoder, seed):
    """Return the tokens of a long prompt in each step, from its first chunk to its last."""
    llm_engine = running.llm.llm_engine
    params = SamplingParams(max_tokens=1000, ignore_eos=True, detokenize=False)
    if has_decoder:
        llm_engine.add_request("decoder", {"prompt_token_ids": prompt(0, 5)}, params)
        llm_engine.step()
    running.steps.clear()
    llm_engine.add_request("long", {"prompt_token_ids": prompt(seed, 3000)}, params)
    while not any(output.request_id == "long" for output in llm_engine.step()):
        pass
    llm_engine.abort_request(["decoder", "long"])
    counts = [
        sum(n for name, n in step.num_scheduled_tokens.items() if name.startswith("long"))
        for step in running.steps
    ]
    chunks = [index for index, count in enumerate(counts) if count > 1]
    return counts[chunks[0] : chunks[-1] + 1]


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_decoders_get_a_quarter_and_a_lone_prompt_is_not_slowed(checkpoint, model_type):
    folder = checkpoint(model_type, **SMALL)
    with engine(folder, additional_config={SHARE: True}, **OPTIONS) as running:
        assert prefill_steps(running, has_decoder=False, seed=1) == [2048, 952]
        counts = prefill_steps(running, has_decoder=True, seed=2)
    decoding = DECODE_COST * counts.count(0)
    assert 0.25 <= decoding / (decoding + sum(counts)) <= 0.35


def test_an_offline_engine_keeps_vllms_defaults(checkpoint):
    with engine(checkpoint("llama", **SMALL), **OPTIONS) as running:
        assert prefill_steps(running, has_decoder=True, seed=1) == [2047, 953]


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        ((), (0, 1, True)),
        (("--prefill-schedule-interval", 1), (0, 1, None)),
        (("--long-prefill-token-threshold", 500), (500, 1, None)),
    ],
)
def test_either_flag_leaves_both_to_the_user(checkpoint, flags, values):
    args = serve_arguments(checkpoint("llama", **SMALL), "--skip-tokenizer-init", *flags)
    limits = (args.long_prefill_token_threshold, args.prefill_schedule_interval)
    assert (*limits, args.additional_config.get(SHARE)) == values
