"""Copies from a request's own text, alone and beside a drafter."""

from unittest import mock

import numpy as np
import pytest
from vllm import SamplingParams

from metal_plugin.features.interface import Speculator
from metal_plugin.features.spec_decode.ngram import NgramIndex
from tests.support import drafts, scenarios
from tests.support.backends import BACKENDS
from tests.support.engine import engine, prompt, reference_logits, reference_model


def longest_match(tokens, min_len, max_len):
    for length in range(max_len, min_len - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return end
    return None


@pytest.mark.parametrize(("min_len", "max_len"), [(1, 1), (2, 5), (3, 32), (10, 12)])
@pytest.mark.parametrize("prompt_len", [1, 4, 60])
def test_the_index_finds_the_latest_longest_match(min_len, max_len, prompt_len):
    rng = np.random.default_rng(min_len)
    text = rng.choice([0, 1, 7, 250_000], 80).tolist()
    text += text[20:60] + text[25:45]
    tokens, num_found = text[:prompt_len], 0
    index = NgramIndex(tokens, min_len, max_len)
    while len(tokens) < len(text):
        match = index.find()
        assert (match and match.end) == longest_match(tokens, min_len, max_len)
        num_found += bool(match)
        tokens += text[len(tokens) : len(tokens) + rng.integers(1, 4)]
    assert num_found > 10


class Counted(list):
    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found


def test_a_search_reads_little_of_a_long_text_and_follows_a_hint():
    # Every line ends alike, so the n-gram is far too common to try each of its places.
    tokens = Counted(token for line in range(20_000) for token in (line + 9, 1, 2, 3, 4))
    index = NgramIndex(tokens, 3, 32)
    tokens += tokens[:50]
    tokens.reads = 0
    assert index.find(hint=50)[:2] == (50, 32)
    assert tokens.reads < 1500


def rewriting(running, text):
    """Make the model write `text` after it, as an agent does a file. Returns each step's drafts."""
    params = SamplingParams(max_tokens=len(text), trace_decode_token_ids=text, ignore_eos=True)
    speculator, made = running.feature(Speculator), []
    propose = speculator.propose

    def proposing(*arguments):
        found = propose(*arguments)
        made.append([ids.tolist() for ids in found.values()])
        return found

    with mock.patch.object(speculator, "propose", proposing):
        (output,) = running.generate([FILE], params)
    assert list(output.outputs[0].token_ids) == text
    # Each kept row's logits are the model's own, though drafts were rejected around it.
    recorded = running.logits[output.request_id]
    rows = [recorded[len(FILE) + index] for index in range(len(text))]
    expected = reference_logits(reference_model(running.folder), FILE + text, len(FILE))
    actual = np.array([np.array(logits[row]) for logits, row in rows])
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()
    return [ids for step in made for ids in step]


FILE = prompt(0, 110)
FILE[90:93] = FILE[53:56]
EDITED = FILE[:50] + prompt(1, 4) + FILE[53:]
TRACED = {"enable_trace_replay": True}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("method", "name"),
    [("mtp", "qwen3_5"), pytest.param("draft_model", "gpt_oss", marks=pytest.mark.slow)],
)
def test_a_long_match_takes_the_place_of_the_drafter(checkpoint, tmp_path, method, name, backend):
    is_mtp = method == "mtp"
    model = drafts.save(tmp_path, *drafts.qwen_head()) if is_mtp else checkpoint(name)
    options = drafts.options(method, model, num_speculative_tokens=15) | TRACED
    with engine(checkpoint(name), backend, **options) as running:
        drafter = running.drafter
        drafter.cost = 0.1
        drafts.without_clock(running)
        with mock.patch.object(drafter, "propose", wraps=drafter.propose) as propose:
            made = rewriting(running, EDITED)
    # The drafter starts, since nothing matches yet. It cannot foretell this text, so copies do all.
    assert propose.called and len(running.steps) < len(EDITED) / 3
    assert max(map(len, made)) == 15
    for ids in (ids for ids in made if len(ids) == 15):
        assert any(ids == FILE[start : start + 15] for start in range(len(FILE))) or FILE[-1] in ids


@pytest.mark.parametrize("asynchronous", [True, False])
def test_the_ceiling_holds_and_text_with_no_match_never_waits(checkpoint, asynchronous):
    options = drafts.options("ngram", num_speculative_tokens=5, prompt_lookup_min=3) | TRACED
    with engine(checkpoint("llama"), async_scheduling=asynchronous, **options) as running:
        drafts.without_clock(running)
        assert max(map(len, rewriting(running, EDITED))) == 5
        with mock.patch.object(running.feature(Speculator), "propose") as propose:
            running.generate([[5]], SamplingParams(trace_decode_token_ids=[*range(6, 60)]))
        assert not propose.called


@pytest.mark.slow
def test_short_matches_that_keep_failing_are_no_longer_copied(checkpoint):
    options = drafts.options("ngram", prompt_lookup_min=1, prompt_lookup_max=8) | TRACED
    with engine(checkpoint("llama"), **options) as running:
        drafts.without_clock(running, row_cost=0.01)
        assert len(rewriting(running, prompt(2, 100))) < 20
        # Long matches have their own estimate, which those failures have left alone.
        running.steps.clear()
        rewriting(running, EDITED)
        assert len(running.steps) < len(EDITED) / 2


@pytest.mark.slow
def test_copies_survive_preemption_and_sleep(checkpoint):
    options = scenarios.OPTIONS | drafts.options("ngram", prompt_lookup_min=1)
    with engine(checkpoint("llama"), enable_sleep_mode=True, **options) as running:
        scenarios.preemption(running)
        running.llm.sleep(1)
        running.llm.wake_up()
        running.check([FILE[:10] * 3], max_tokens=12)


def test_a_copy_resumes_just_after_an_edit(checkpoint):
    options = drafts.options("ngram", num_speculative_tokens=15, prompt_lookup_min=3) | TRACED
    # The tokens after the edit come again later in the file, which is the wrong place to go on.
    assert FILE[53:56] == FILE[90:93]
    with engine(checkpoint("llama"), **options) as running:
        drafts.without_clock(running)
        made = rewriting(running, EDITED)
    assert FILE[54:60] in [ids[:6] for ids in made]


def test_a_copy_guesses_that_an_edit_replaced_one_token(checkpoint):
    options = drafts.options("ngram", num_speculative_tokens=15, prompt_lookup_min=3) | TRACED
    with engine(checkpoint("llama"), **options) as running:
        drafts.without_clock(running)
        made = rewriting(running, [*FILE[:40], 0, *FILE[41:]])
    assert FILE[41:44] in [ids[:3] for ids in made]
