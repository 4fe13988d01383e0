"""A request that fails inside the engine fails alone, through the real engine."""

import pytest
from vllm import SamplingParams, envs
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from tests.pooling import support as pooling
from tests.support import drafts, poison, scenarios
from tests.support.backends import BACKENDS
from tests.support.engine import engine, prompt
from tests.support.poison import POISON

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def replies(running, prompts, params=GREEDY):
    return [output.outputs[0] for output in running.generate(prompts, params)]


def assert_failed(reply, cause):
    assert reply.finish_reason == "error" and cause in reply.stop_reason


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gpt_oss"])
def test_logits_that_are_not_finite_leave_nothing_for_others(tmp_path, name, backend):
    """The pool is small, so later requests take the blocks that hold NaN, and hit its prefix."""
    options = scenarios.OPTIONS | {"max_model_len": 128, "max_num_seqs": 2}
    blocks = 60 if name == "gpt_oss" else 24
    folder = poison.save(tmp_path, name)
    with engine(folder, backend, num_gpu_blocks_override=blocks, **options) as running:
        prefix, beside = prompt(0, 50), prompt(1, 9)
        (expected,) = running.check([beside], max_tokens=6)
        bad, good = replies(running, [[*prefix, POISON, 5], beside])
        assert_failed(bad, "--dtype bfloat16")
        assert not bad.token_ids and good.token_ids == expected.outputs[0].token_ids
        running.check([[*prefix, 5]])
        for seed in range(4):
            assert_failed(replies(running, [[POISON, *prompt(seed, 100)]])[0], "not finite")
        running.check([prompt(seed, 3 + 17 * seed) for seed in range(2, 6)])
        assert not running.core.scheduler.requests


def test_an_overflow_in_float16(tmp_path, monkeypatch):
    with engine(poison.save(tmp_path, value=7e4), dtype="float16") as running:
        settings = ({"temperature": 0}, {"top_p": 0.9}, {"top_k": 5, "logprobs": 2})
        for setting in (*settings, {"repetition_penalty": 1.2, "prompt_logprobs": 1}):
            assert_failed(replies(running, [[5, POISON]], SamplingParams(**setting))[0], "float16")
        monkeypatch.setattr(envs, "VLLM_RAISE_ON_LOGIT_NANS", True)
        with pytest.raises(RuntimeError, match=r"not finite.*VLLM_RAISE_ON_LOGIT_NANS"):
            replies(running, [[5, POISON]])


def test_a_failure_in_mid_reply_beside_drafts(tmp_path):
    options = drafts.options("ngram", prompt_lookup_min=1)
    with engine(poison.save(tmp_path, "qwen3_5"), **options) as running:
        forced = SamplingParams(temperature=0, max_tokens=9, allowed_token_ids=[POISON])
        (reply,) = replies(running, [prompt(0, 9)], forced)
        assert_failed(reply, "not finite")
        assert list(reply.token_ids) == [POISON]
        running.check([prompt(0, 4) * 3], max_tokens=12)


def test_an_embedding_that_is_not_finite(tmp_path):
    model = pooling.save(tmp_path, "BertModel")
    model.embeddings.word_embeddings.weight[pooling.WORDS.index("no")] = float("inf")
    model.save_pretrained(tmp_path)
    with pooling.pooling_engine(tmp_path) as running:
        bad, good = pooling.pooled(running, "embed", ["w1 no", "w1 yes"])
        assert bad.isnan().tolist() == [True]
        assert good.allclose(pooling.pooled(running, "embed", ["w1 yes"])[0], atol=1e-5)


class UsersScheduler(AsyncScheduler):
    pass


def test_a_request_that_allows_no_token_under_a_users_scheduler(checkpoint):
    with engine(checkpoint("llama"), scheduler_cls=UsersScheduler) as running:
        assert isinstance(running.core.scheduler, UsersScheduler)
        params = SamplingParams(allowed_token_ids=[7], logit_bias={7: float("-inf")})
        assert_failed(replies(running, [[5, 6]], params)[0], "leaves no token")
        running.check([[5, 6]])
