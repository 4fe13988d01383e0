"""Speculation changes no output, whatever becomes of the drafts."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model
from vllm import SamplingParams

from tests.support import drafts, scenarios
from tests.support.backends import BACKENDS
from tests.support.drafts import DRAFTS, eager, oracle
from tests.support.engine import engine, prompt, reference_model

CASES = [
    *(("ngram", name) for name in ("llama", "gemma4", "qwen3_5")),
    *(("draft_model", name) for name in ("llama", "gpt_oss", "qwen3_5")),
    *(("mtp", name) for name in ("gemma4", "qwen3_5")),
]


def speculating(checkpoint, folder, method, name, backend="portable", **more):
    model = None
    if method == "draft_model":
        model = checkpoint(name, num_hidden_layers=2)
    elif method == "mtp":
        model = drafts.save(
            folder, *(drafts.assistant() if name == "gemma4" else drafts.qwen_head())
        )
    lookup = {} if model else {"prompt_lookup_min": 1}
    options = scenarios.OPTIONS | drafts.options(method, model, **lookup) | more
    return engine(checkpoint(name), backend, **options)


def greedy(running, tokens, count):
    running.reference = running.reference or reference_model(running.folder)
    steps = generate_step(mx.array(tokens), running.reference, max_tokens=count)
    return tokens + [token for token, _ in steps]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("method", "name"), CASES)
def test_greedy_output_is_mlx_lms(checkpoint, tmp_path, method, name, backend):
    with speculating(checkpoint, tmp_path, method, name, backend) as running:
        size = scenarios.block_size(running)
        end = size * -(-48 // size)
        # Each stream meets the end of a block at another draft, and has its own fate there.
        prompts = [prompt(seed, end - 4 - seed) for seed in range(DRAFTS + 1)]
        truths = [greedy(running, tokens, 14) for tokens in prompts]
        for accepted in range(DRAFTS + 1):
            with eager(running, oracle(truths, lambda _, n=accepted: n)) as made:
                running.check(prompts, max_tokens=14)
            # What is accepted saves a pass each. The end of a block can cost one.
            assert 0 < len(made) <= len(prompts) * (-(-13 // (1 + accepted)) + 1)
            assert accepted or len(made) >= len(prompts) * 9

        with eager(running, oracle(truths, lambda position: position % (DRAFTS + 1))):
            # These hit blocks that were filled while drafting.
            hits = running.check([truth[: end + 2] for truth in truths[:2]], max_tokens=8)
            least = end - size if name in ("gemma4", "gpt_oss") else end  # a window's checkpoint
            assert all(least <= hit.num_cached_tokens <= end for hit in hits)
        with eager(running) as made:
            scenarios.preemption(running)
            running.check([prompt(9, 150), prompt(10, 1), prompt(11, 30)], max_tokens=8)
            assert made


@pytest.mark.parametrize("name", ["mamba2", "mamba", "lfm2", "nemotron_h", "kimi_linear", "llama4"])
def test_other_kinds_of_state_rewind(checkpoint, tmp_path, name):
    with speculating(checkpoint, tmp_path, "ngram", name, async_scheduling=False) as running:
        prompts = [prompt(0, 9), prompt(1, 26)]
        truths = [greedy(running, tokens, 12) for tokens in prompts]
        with eager(running, oracle(truths, lambda position: position % (DRAFTS + 1))) as made:
            running.check(prompts, max_tokens=12)
        assert 2 * 3 <= len(made) < 2 * 11


SETTINGS = [
    {"temperature": 0, "repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 1},
    {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5, "logprobs": 2},
    {"temperature": 1.5, "top_k": 20, "min_tokens": 9, "stop_token_ids": list(range(40))},
    {"logprobs": 0, "prompt_logprobs": 1, "allowed_token_ids": [3, 4, 5], "presence_penalty": 2},
]


def test_a_seed_gives_the_same_tokens_and_logprobs(checkpoint, tmp_path):
    prompts = [prompt(seed, 20) for seed in range(len(SETTINGS))]

    def generate(running):
        params = [SamplingParams(max_tokens=24, seed=7, ignore_eos=True, **own) for own in SETTINGS]
        return [output.outputs[0] for output in running.generate(prompts, params)]

    with engine(checkpoint("qwen3_5")) as running:
        expected = generate(running)
    truths = [tokens + list(own.token_ids) for tokens, own in zip(prompts, expected, strict=True)]
    with speculating(checkpoint, tmp_path, "mtp", "qwen3_5") as running:
        with eager(running, oracle(truths, lambda position: position % (DRAFTS + 1))) as made:
            actual = generate(running)
        assert 0 < len(made) < 0.7 * sum(len(own.token_ids) for own in expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        for one, other in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
            assert {k: v.rank for k, v in one.items()} == {k: v.rank for k, v in other.items()}
            assert all(abs(one[k].logprob - other[k].logprob) < 1e-3 for k in one)


@pytest.mark.parametrize("sampling", ["greedy", "probabilistic"])
def test_sampled_tokens_follow_the_targets_distribution(checkpoint, sampling):
    """Chi-square over whole replies, whose last two tokens each come with or after a draft."""
    allowed, start, count, temperature = [7, 8, 9], prompt(0, 6), 1200, 2.0
    draft = checkpoint("llama", num_hidden_layers=2)
    options = drafts.options("draft_model", draft, draft_sample_method=sampling)
    with engine(checkpoint("llama"), record=False, max_num_seqs=8, **options) as running:
        settings = {"allowed_token_ids": allowed, "temperature": temperature, "ignore_eos": True}
        params = [SamplingParams(max_tokens=4, seed=seed, **settings) for seed in range(count)]
        drafter = running.drafter
        choose, barred = drafter.sample, ~mx.array(np.isin(np.arange(128), allowed))
        drafter.sample = lambda logits, *rest: choose(mx.where(barred, -mx.inf, logits), *rest)
        with eager(running) as made:
            replies = [o.outputs[0].token_ids for o in running.generate([start] * count, params)]
    assert len(made) > count

    model, replies = load_model(checkpoint("llama"))[0], np.array(replies)[:, :3] - allowed[0]
    paths = np.array(list(np.ndindex(3, 3, 3)))
    logits = model(mx.array([start + (path + allowed[0]).tolist() for path in paths]))
    shares = np.array(mx.softmax(logits[:, -4:-1, allowed[0] : allowed[-1] + 1] / temperature, -1))
    expected = count * np.take_along_axis(shares, paths[..., None], -1).prod((1, 2))
    observed = (replies[:, None] == paths).all(-1).sum(0)
    assert expected.min() > 2
    assert ((observed - expected) ** 2 / expected).sum() < 54.05  # 26 degrees, p = 0.001
