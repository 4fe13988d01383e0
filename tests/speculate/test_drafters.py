"""The drafts themselves, against their references, and when they are made."""

from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from vllm import EngineArgs, SamplingParams

from tests.support import drafts, scenarios
from tests.support.backends import BACKENDS
from tests.support.drafts import DRAFTS, eager
from tests.support.engine import DEFAULTS, engine, prompt


def run(running, length):
    """Chunks, a ragged batch, and then a prefix hit."""
    with eager(running) as made:
        first, _ = running.generate([prompt(0, length), prompt(1, 5)], max_tokens=6)
        running.generate([prompt(0, length) + list(first.outputs[0].token_ids)], max_tokens=5)
    assert len(made) >= 6 and any(len(ids) == DRAFTS for _, ids in made)
    return made


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", ["separate", "4-bit", "original", "converted", "moe"])
def test_qwen_drafts_are_mlx_vlms(checkpoint, tmp_path, form, backend):
    model_type = "qwen3_5_moe" if form == "moe" else "qwen3_5"
    config, head = drafts.qwen_head(model_type)
    if form == "4-bit":
        config["quantization"] = {"group_size": 32, "bits": 4}
        nn.quantize(head, **config["quantization"])
    if form in ("separate", "4-bit"):
        folder, separate = checkpoint(model_type), drafts.save(tmp_path, config, head)
    else:
        folder, separate = drafts.qwen_with_head(tmp_path, form == "original", model_type), None
    with engine(folder, backend, **scenarios.OPTIONS, **drafts.options("mtp", separate)) as running:
        made = run(running, 150)

    target = load_model(checkpoint(model_type))[0]
    for tokens, actual in made:
        known = mx.array([tokens[:-1]])
        head.reset(target)
        head.prefill_from_target_hidden(known, target.model(known), tokens[-1], None, greedy=True)
        expected = head.draft_block(tokens[-1], None, None, 1 + len(actual), None, greedy=True)
        assert actual == expected[0].tolist()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ordered", [False, True])
def test_gemma_drafts_are_mlx_vlms(checkpoint, tmp_path, ordered, backend):
    config, head = drafts.assistant(use_ordered_embeddings=ordered)
    options = drafts.options("mtp", drafts.save(tmp_path, config, head))
    with engine(checkpoint("gemma4"), backend, **scenarios.OPTIONS, **options) as running:
        made = run(running, 12)  # within the window, which we take one token shorter

    target = load_model(checkpoint("gemma4"))[0]
    head.reset(target)
    for tokens, actual in made:
        cache, length = make_prompt_cache(target), len(tokens) - 1
        hidden = target.language_model.model(mx.array([tokens[:-1]]), cache)[:, -1:]
        shared = {
            kind: (own.keys[:, :, :length], own.values[:, :, :length])
            for kind, own in zip(config["text_config"]["layer_types"], cache[-2:], strict=True)
        }
        head.set_shared_kv(shared, length, position=length - 1, kv_valid_len=length)
        expected = head.draft_block(
            tokens[-1], hidden, None, 1 + len(actual), lambda x: mx.argmax(x, -1), greedy=True
        )
        assert actual == expected[0].tolist()


def counters(running):
    return {m.name.removeprefix("vllm:spec_decode_num_"): m for m in running.llm.get_metrics()}


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_accepts_all_its_own_drafts_and_the_metrics_say_so(checkpoint, name, temperature):
    options = drafts.options("draft_model", checkpoint(name), draft_sample_method="probabilistic")
    options |= scenarios.OPTIONS | {"disable_log_stats": False}
    with engine(checkpoint(name), **options) as running, eager(running) as made:
        params = SamplingParams(
            temperature=temperature, max_tokens=1 + 4 * (1 + DRAFTS), ignore_eos=True
        )
        for _ in range(2):  # The second hits the first one's blocks, in the draft's layers too.
            (output,) = running.generate([prompt(0, 135)], params)
        assert output.num_cached_tokens == 128 and len(made) == 8
        found = counters(running)
    assert found["draft_tokens"].value == found["accepted_tokens"].value == 8 * DRAFTS
    assert found["accepted_tokens_per_pos"].values == [8] * DRAFTS


def test_ngram_drafts_what_followed_a_longest_match(checkpoint):
    options = drafts.options("ngram", prompt_lookup_min=1, prompt_lookup_max=3)
    with engine(checkpoint("llama"), **options) as running, eager(running) as made:
        start = np.random.default_rng(0).choice([1, 2, 3], 30).tolist()
        running.generate(
            [start],
            SamplingParams(allowed_token_ids=[1, 2, 3], max_tokens=60, seed=0, ignore_eos=True),
        )
    assert len(made) > 20 and any(len(ids) == DRAFTS for _, ids in made)
    for tokens, actual in made:
        ends = range(len(tokens) - 1, 0, -1)
        matches = ([e for e in ends if tokens[max(e - n, 0) : e] == tokens[-n:]] for n in (3, 2, 1))
        longest = next(filter(None, matches))
        assert actual in [(tokens[end:] * DRAFTS)[: len(actual)] for end in longest]


def test_drafting_backs_off_and_steps_overlap_again(checkpoint):
    options = drafts.options("draft_model", checkpoint("llama", num_hidden_layers=1))
    with engine(checkpoint("llama"), **options) as running:
        drafter = running.drafter
        drafter.cost = 0.1
        drafts.without_clock(running, row_cost=0.12)
        with mock.patch.object(drafter, "propose", wraps=drafter.propose) as propose:
            running.check([prompt(0, 10)], max_tokens=200)  # which no random model can foretell
    assert 0 < sum(sum(call.args[0].values()) for call in propose.call_args_list) < 30


@pytest.mark.parametrize(
    ("name", "method", "draft", "more", "cause"),
    [
        ("llama", "draft_model", "llama", {}, "same vocabulary size"),
        ("llama", "mtp", drafts.qwen_head, {}, "no MTP head for a llama model"),
        ("qwen3_5", "mtp", drafts.assistant, {}, "no MTP head for a qwen3_5 model"),
        (
            "gemma4",
            "mtp",
            lambda: drafts.assistant(backbone_hidden_size=32),
            {},
            "hidden size is 32",
        ),
        ("gemma4", "mtp", None, {}, "Gemma 4 with its assistant"),
        ("llama", "ngram", None, {"num_speculative_tokens": 16}, "at most 15 drafts"),
        ("llama", "ngram", None, {"rejection_sample_method": "block"}, "rejection_sample_method"),
    ],
)
def test_a_mismatch_is_refused_before_loading(
    checkpoint, tmp_path, name, method, draft, more, cause
):
    if draft is not None:
        draft = (
            drafts.save(tmp_path, *draft()) if callable(draft) else checkpoint(draft, vocab_size=64)
        )
    options = DEFAULTS | drafts.options(method, draft, **more)
    with pytest.raises(ValueError, match=cause):
        EngineArgs(str(checkpoint(name)), **options).create_engine_config()


def test_a_checkpoint_that_lost_its_head_is_refused(checkpoint):
    with (
        pytest.raises(ValueError, match="has no MTP weights"),
        engine(checkpoint("qwen3_5"), **drafts.options("mtp")),
    ):
        pass
