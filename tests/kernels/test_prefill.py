"""A prefill gathers its context once, however many pieces it takes, and a tail not at all."""

from collections import Counter

import mlx.core as mx
import pytest

from metal_plugin.kernels import jobs, pieces, prefill
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.shaders import Launcher
from metal_plugin.kernels.tuning import UNTUNED, Tuning
from tests.support.backends import SHADERS
from tests.support.pages import TOLERANCE, Contexts

F32, BF16 = mx.float32, mx.bfloat16


@pytest.fixture
def launches(monkeypatch):
    counts, on_slab = Counter(), Launcher.on_slab

    def counting(launcher, slab, launch, *inputs):
        counts[launch.name] += 1
        return on_slab(launcher, slab, launch, *inputs)

    monkeypatch.setattr(Launcher, "on_slab", counting)
    return counts


@pytest.mark.parametrize("backend", SHADERS)
@pytest.mark.parametrize("window", [0, 21])
@pytest.mark.parametrize("max_scores", [1, 20_000, 60_000])
def test_pieces_share_one_gather(monkeypatch, launches, backend, window, max_scores):
    contexts = Contexts(backend, PageFormat(3, 16, 16, F32), 16, [(30, 1), (130, 131)], 0)
    attend, num_scores, sdpa = contexts.pages.attend, [], mx.fast.scaled_dot_product_attention

    def counting(queries, keys, values, **options):
        num_scores.append((queries.shape[2], queries.shape[1] * queries.shape[2] * keys.shape[2]))
        return sdpa(queries, keys, values, **options)

    def in_pieces(*arguments):
        contexts.pages.attend = attend
        return pieces.attend_in_pieces(contexts.pages, *arguments)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", counting)
    monkeypatch.setattr(prefill, "MAX_MULTIPLIES", 32 * max_scores)
    contexts.pages.attend = in_pieces
    error = contexts.attention_error(AttentionParams(6, 0.25, window, has_sinks=True))
    assert error <= TOLERANCE[F32] and launches["gather"] == 1 and len(num_scores) > 1
    assert all(count <= max_scores or num_tokens == 1 for num_tokens, count in num_scores)


@pytest.mark.parametrize("query_len", [65, 2048, 2048 + 5, 2496])
@pytest.mark.parametrize("num_keys", [2500, 100_000, 1_000_000])
@pytest.mark.parametrize(
    "tuning", [UNTUNED, Tuning(piece_scale=4), Tuning(unfused_head_sizes=frozenset([256]))]
)
def test_a_gpus_pieces_keep_to_their_limits(monkeypatch, query_len, num_keys, tuning):
    layout, attn_params, calls = PageFormat(4, 256, 256, BF16), AttentionParams(24, 1.0), []

    def attention(queries, keys, values, force_fused, **_):
        calls.append((queries.shape[2], queries.size // 256 * keys.shape[2], force_fused))
        return queries

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(mx, "default_device", lambda: mx.gpu)
    for name in ("eval", "async_eval"):
        monkeypatch.setattr(mx, name, lambda *_: None)
    queries, keys = mx.zeros((1, 24, query_len, 256), BF16), mx.zeros((1, 4, num_keys, 256), BF16)
    output = prefill.attend_contiguous(queries, keys, keys, attn_params, None, tuning)
    assert output.shape == queries.shape
    planned = prefill.gpu_score_bytes(layout, attn_params, tuning, num_keys)
    for num_tokens, num_scores, is_forced in calls:
        assert is_forced == (not tuning.unfused_head_sizes)
        if is_forced:  # MLX refuses to fuse fewer tokens, so a short last piece joins another.
            assert num_tokens > jobs.MAX_DECODE_TOKENS
            assert 512 * num_scores <= 1.15 * tuning.piece_scale * prefill.MAX_MULTIPLIES
        else:
            assert 4 * 2 * num_scores <= planned.fixed + num_keys * planned.per_token


@pytest.mark.parametrize("backend", SHADERS)
@pytest.mark.parametrize("window", [0, 21])
@pytest.mark.parametrize(("tuning", "num_gathers"), [(UNTUNED, 0), (Tuning(max_paged_len=8), 3)])
def test_tails_attend_in_the_pages(launches, backend, window, tuning, num_gathers):
    extents = [(40, 1), (250, 12), (0, 33), (220, jobs.MAX_TAIL_TOKENS)]
    contexts = Contexts(backend, PageFormat(2, 16, 16, F32), 16, extents, 0, tuning)
    error = contexts.attention_error(AttentionParams(6, 0.25, window, has_sinks=True))
    assert error <= TOLERANCE[F32] and launches["gather"] == num_gathers


@pytest.mark.parametrize("backend", SHADERS)
@pytest.mark.parametrize("sizes", [(12, 20), (7, 3)])
def test_heads_that_are_no_multiple_of_16_bytes_are_gathered(backend, sizes):
    contexts = Contexts(backend, PageFormat(2, *sizes, mx.float16), 16, [(30, 9)], 0)
    gathered = contexts.pages.gather(contexts.attn_metadata, 0, 3, 39)
    for actual, expected in zip(gathered, contexts.history[0], strict=True):
        assert mx.array_equal(actual.swapaxes(0, 2), expected[3:])
