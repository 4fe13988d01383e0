"""The contest for the attention of drafts, under injected timings."""

from dataclasses import replace

import mlx.core as mx
import pytest

from metal_plugin.backend import Backend
from metal_plugin.kernels import prefill, routes
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.tuning import UNTUNED
from metal_plugin.tuning import attention, tuner
from tests.kernels.real_layers import break_shader, real_layers
from tests.kernels.test_check_work import SECONDS_EACH, Work
from tests.support.backends import SHADERS
from tests.worker.test_tuner import clock  # noqa: F401

# Two SIMD groups divide this head under "half rows", and one takes it whole by default.
KIND = (PageFormat(1, 100, 100, mx.float32), AttentionParams(5, 0.1), (16, 16 * 800))
ALL = ["half rows", "shared rows", "gathered drafts"]


@pytest.fixture
def short_contexts(monkeypatch):
    monkeypatch.setattr(attention.Drafts, "seq_len", 100)
    monkeypatch.setattr(routes, "MIN_GATHERED_KEYS", 50)


def drafts_contests(model):
    contests = attention.attention_contests(Backend.METAL, *real_layers(model))
    return [contest for contest in contests if isinstance(contest, attention.Drafts)]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Qwen3.5-27B", [ALL]),
        ("Gemma 4 31B", [ALL]),
        ("Qwen3-4B", [["shared rows"]]),
        ("Gemma 2 9B", []),
        ("Kimi-K2", []),
    ],
)
def test_only_candidates_that_differ_are_timed(model, expected):
    assert [contest.challengers(UNTUNED) for contest in drafts_contests(model)] == expected


@pytest.mark.parametrize(
    ("fastest", "changes"),
    [
        ("whole rows", {}),
        ("half rows", {"row_registers": 48}),
        ("shared rows", {"row_registers": 0}),
        ("gathered drafts", {"gathers_drafts": True}),
    ],
)
def test_the_fastest_candidate_is_chosen(monkeypatch, clock, fastest, changes):  # noqa: F811
    contests, clock.seconds = drafts_contests("Qwen3.5-27B"), {fastest: 0.005}
    Work(monkeypatch)
    assert tuner.tune(contests, can_time=True) == replace(UNTUNED, **changes)
    assert set(clock.runs) == {"whole rows", *ALL}


@pytest.mark.slow
@pytest.mark.parametrize("backend", SHADERS)
def test_every_candidate_passes_its_check_and_runs(clock, short_contexts, backend):  # noqa: F811
    clock.evaluates = True
    assert tuner.tune([attention.Drafts(backend, KIND, [KIND])], can_time=True) == UNTUNED
    assert set(clock.runs) == {"whole rows", *ALL}


@pytest.mark.slow
@pytest.mark.parametrize("backend", SHADERS)
@pytest.mark.parametrize(
    ("candidate", "fault"),
    [
        ("half rows", ("attend_rows", "s < SPLITS", "s < 1")),
        ("shared rows", ("attend", "distance >= 0", "distance >= -int(FRAGMENTS == 4)")),
        ("gathered drafts", ("gather", "key_range[1] + index", "index % 32")),
    ],
)
def test_a_candidate_that_is_wrong_fails_its_check(
    monkeypatch, short_contexts, backend, candidate, fault
):
    break_shader(monkeypatch, *fault)
    with pytest.raises(RuntimeError, match="is off by"):
        attention.Drafts(backend, KIND, [KIND]).check(candidate)


@pytest.mark.parametrize(
    "model", ["Qwen3.5-27B", pytest.param("Gemma 4 31B", marks=pytest.mark.slow)]
)
def test_the_checks_leave_most_of_the_tuners_time(monkeypatch, record_property, model):
    (contest,) = drafts_contests(model)
    work = Work(monkeypatch)
    for candidate in contest.challengers(UNTUNED):
        contest.check(candidate)
    seconds = sum(SECONDS_EACH[name] * count for name, count in work.counts.items())
    record_property("seconds", f"{seconds:.1f}")
    assert seconds < tuner.MAX_SECONDS / 4


def test_the_plan_counts_the_scores_of_gathered_drafts():
    layout, attn_params = PageFormat(4, 256, 256, mx.bfloat16), AttentionParams(24, 1.0)
    gathering = replace(UNTUNED, gathers_drafts=True)
    assert not any(prefill.gpu_score_bytes(layout, attn_params, UNTUNED, 100_000))
    assert prefill.gpu_score_bytes(layout, attn_params, gathering, 100_000).per_token >= 8 * 24 * 2
