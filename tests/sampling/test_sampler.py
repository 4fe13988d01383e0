import mlx.core as mx
import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from vllm import SamplingParams

from metal_plugin.sampling.draw import gumbel_max
from metal_plugin.sampling.sampler import Settings, sample, shape_logits


def settings(**params):
    return Settings.of(SamplingParams(**params), np.random.default_rng(0))


def reference(logits, own):
    scores = torch.tensor(logits)[None] / own.temperature
    scores = MinPLogitsWarper(own.min_p)(None, scores)
    scores = TopKLogitsWarper(own.top_k or len(logits))(None, scores)
    return (TopPLogitsWarper(own.top_p)(None, scores) if own.top_p < 1 else scores)[0].numpy()


@pytest.mark.parametrize("seed", range(20))
def test_filters_match_transformers_row_by_row(seed):
    rng = np.random.default_rng(seed)
    rows = [
        settings(
            temperature=float(rng.choice([0.3, 1, 2])),
            min_p=float(rng.choice([0, 0, 0.05, 1])),
            top_k=int(rng.choice([-1, 0, 2, 40, 10**6])),
            top_p=float(rng.choice([1, 1, 0.9, 0.3, 1e-9])),
        )
        for _ in range(rng.integers(1, 6))
    ]
    logits = 3 * rng.standard_normal((len(rows), 300), np.float32)
    expected = [reference(row, own) for row, own in zip(logits, rows, strict=True)]
    np.testing.assert_allclose(np.array(shape_logits(mx.array(logits), rows)), expected, rtol=1e-5)


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_draws_follow_the_distribution(vary):
    count, logits = 6000, np.array([1.0, 0.0, -1.0, 2.0, 0.5, -3.0], np.float32)
    own = settings(temperature=0.8, top_k=5, seed=0)
    rows = [own._replace(seed=i) for i in range(count)] if vary == "seed" else [own] * count
    positions = range(count) if vary == "position" else [7] * count
    tokens = sample(mx.array(np.tile(logits, (count, 1))), rows, positions)
    observed = np.bincount(tokens.tolist(), minlength=6)
    expected = count * torch.tensor(reference(logits, own)).softmax(0).numpy()
    assert observed[5] == 0
    chi_square = ((observed - expected)[:5] ** 2 / expected[:5]).sum()
    assert chi_square < 18.47  # p = 0.001 at 4 degrees of freedom


def test_a_row_draws_the_same_in_any_batch():
    logits = mx.random.normal((4, 500), key=mx.random.key(0))
    rows = [
        settings(seed=1),
        settings(temperature=0),
        settings(seed=2, top_p=0.5),
        settings(seed=3),
    ]
    alone = [sample(logits[i : i + 1], [rows[i]], [i]).item() for i in range(4)]
    assert sample(logits, rows, range(4)).tolist() == alone
    assert alone[1] == logits[1].argmax().item()


@pytest.mark.parametrize("uniform", [[0.0, 1.0], [1.0, 0.0], [0.0, 0.0], [1.0, 1.0]])
def test_an_excluded_token_never_wins(uniform):
    assert gumbel_max(mx.array([[-mx.inf, -80.0]]), mx.array([uniform])).item() == 1


def test_top_k_of_one_is_greedy_even_in_a_tie():
    rows = [settings(top_k=1, seed=seed) for seed in range(20)]
    assert sample(mx.array([[0.0, 2.0, 2.0]] * 20), rows, [0] * 20).tolist() == [1] * 20
