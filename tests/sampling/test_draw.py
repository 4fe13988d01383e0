import mlx.core as mx
import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from vllm import SamplingParams

from metal_plugin.sampling import draw as draws
from metal_plugin.sampling.draw import draw, gumbel
from metal_plugin.sampling.filters import DrawParams, apply_filters, top_k_ids


def settings(**params):
    return DrawParams.of(SamplingParams(**params), np.random.default_rng(0))


def reference(logits, params):
    scores = torch.tensor(logits)[None] / params.temperature
    scores = MinPLogitsWarper(params.min_p)(None, scores)
    scores = TopKLogitsWarper(params.top_k or len(logits))(None, scores)
    return (TopPLogitsWarper(params.top_p)(None, scores) if params.top_p < 1 else scores)[0].numpy()


@pytest.mark.parametrize("seed", range(20))
def test_filters_match_transformers_row_by_row(seed):
    rng = np.random.default_rng(seed)
    rows = [
        settings(
            temperature=float(rng.choice([0.3, 1, 2])),
            min_p=float(rng.choice([0, 0, 0.05, 1])),
            top_k=int(rng.choice([-1, 0, 1, 2, 40, 10**6] if seed % 2 else [1, 2, 3])),
            top_p=float(rng.choice([1, 1, 0.9, 0.3, 1e-9])),
        )
        for _ in range(rng.integers(1, 6))
    ]
    logits = 3 * rng.standard_normal((len(rows), 1000), np.float32)
    expected = [reference(row, params) for row, params in zip(logits, rows, strict=True)]
    np.testing.assert_allclose(np.array(apply_filters(mx.array(logits), rows)), expected, rtol=1e-5)


@pytest.mark.parametrize("count", [1, 5, 19, 20, 5003])
def test_top_k_ids_is_a_stable_sort_even_with_ties_and_masks(count):
    rng = np.random.default_rng(count)
    logits = np.round(rng.standard_normal((4, 5003)), 1).astype(np.float32)
    logits[1, :-2] = logits[2] = -np.inf
    expected = np.argsort(-logits, axis=-1, kind="stable")[:, :count]
    ids = np.array(top_k_ids(mx.array(logits), count))
    assert all(len(set(row)) == count for row in ids.tolist())
    np.testing.assert_array_equal(ids, expected)
    np.testing.assert_array_equal(
        np.take_along_axis(logits, ids, -1), np.take_along_axis(logits, expected, -1)
    )


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize("limit", [{"top_k": 5}, {"top_p": 0.99}, {"min_p": 0.01}], ids=str)
def test_draws_follow_the_distribution(vary, limit):
    count, logits = 6000, np.array([1.0, 0.0, -1.0, 2.0, 0.5, -2.0], np.float32)
    params = settings(temperature=0.8, seed=0, **limit)
    rows = [params._replace(seed=i) for i in range(count)] if vary == "seed" else [params] * count
    positions = range(count) if vary == "position" else [7] * count
    tokens = draw(mx.array(np.tile(logits, (count, 1))), rows, positions)
    observed = np.bincount(tokens.tolist(), minlength=6)
    expected = count * torch.tensor(reference(logits, params)).softmax(0).numpy()
    assert observed[5] == 0
    chi_square = ((observed - expected)[:5] ** 2 / expected[:5]).sum()
    assert chi_square < 18.47  # p = 0.001 at 4 degrees of freedom


@pytest.mark.parametrize("top_p", [0.5, 0.8, 0.95])
def test_top_p_without_a_sort_draws_the_same_tokens(top_p):
    logits = mx.random.normal((2000, 200), key=mx.random.key(0))
    rows = [settings(top_p=top_p, min_p=0.01, seed=seed) for seed in range(2000)]
    arguments = (logits, rows, [0] * 2000)
    assert mx.array_equal(draws._by_rejection(*arguments), draws._by_filtering(*arguments))


def test_a_row_draws_the_same_in_any_batch():
    options = [{}, {"temperature": 0}, {"top_p": 0.6}, {"top_p": 0.2}, {"top_k": 3}, {"top_k": 90}]
    rows = [settings(seed=seed, **option) for seed, option in enumerate(options)]
    logits = mx.random.normal((6, 1000), key=mx.random.key(0))
    alone = [draw(logits[i : i + 1], [rows[i]], [i]).item() for i in range(6)]
    assert draw(logits, rows, range(6)).tolist() == alone
    assert alone[1] == logits[1].argmax().item()


@pytest.mark.parametrize("uniform", [[0.0, 1.0], [1.0, 0.0], [0.0, 0.0], [1.0, 1.0]])
@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 2}], ids=str)
def test_an_excluded_token_never_wins(monkeypatch, uniform, options):
    monkeypatch.setattr(draws, "_noise", lambda *args: gumbel(mx.array([uniform])))
    assert draw(mx.array([[-mx.inf, -80.0]]), [settings(**options)], [0]).item() == 1


def test_top_k_of_one_is_greedy_even_in_a_tie():
    rows = [settings(top_k=1, seed=seed) for seed in range(20)]
    assert draw(mx.array([[0.0, 2.0, 2.0]] * 20), rows, [0] * 20).tolist() == [1] * 20
