"""Checks that splitting a step's attention into pieces bounds their work and keeps the result."""

import mlx.core as mx
import numpy as np
import pytest

from metal_plugin.kernels import pieces, prefill
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from tests.support.backends import BACKENDS
from tests.support.pages import Contexts


@pytest.mark.parametrize(
    ("head_size", "is_fused"), [(16, False), (64, True), (112, False), (128, True), (256, False)]
)
def test_the_twin_on_a_gpu_bounds_the_scores_that_mlx_holds(monkeypatch, head_size, is_fused):
    monkeypatch.setattr(mx, "default_device", lambda: mx.gpu)
    layout = PageFormat(2, head_size, head_size, mx.bfloat16)
    num_scores = 8 * pieces._max_pairs(layout, AttentionParams(8, 1.0), holds_scores=True)
    assert (num_scores > prefill.MAX_SCORES) == is_fused


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("window", [0, 21])
@pytest.mark.parametrize("max_pairs", [1, 700, 3000])
def test_pieces_are_bounded_and_give_the_same_result(monkeypatch, backend, window, max_pairs):
    extents = [(300, 1), (5, 1), (40, 8), (0, 30), (100, 45)]
    contexts = Contexts(backend, PageFormat(2, 16, 16, mx.float32), 16, extents, 0)
    pages, attn_params = contexts.pages, AttentionParams(6, 0.25, window)
    queries = contexts.draw(85, 6, 1, 16)
    whole = pages.attend(queries, contexts.attn_metadata, attn_params, None)

    calls, attend = [], pages.attend
    monkeypatch.setattr(pages, "attend", lambda *args: calls.append(args[1]) or attend(*args))
    monkeypatch.setattr(prefill, "MAX_MULTIPLIES", max_pairs * 6 * 32)
    in_pieces = pieces.attend_in_pieces(pages, queries, contexts.attn_metadata, attn_params, None)
    np.testing.assert_allclose(np.array(in_pieces), np.array(whole), atol=1e-5)
    assert len(calls) > 1
    for attn_metadata in calls:
        num_pairs = 0
        for span in attn_metadata.batch.spans:
            seq_len = span.num_computed_tokens + span.query_len
            num_keys = seq_len - attn_params.first_visible(span.num_computed_tokens)
            num_pairs += span.query_len * num_keys
        assert num_pairs <= max_pairs or len(attn_metadata.batch.positions_np) == 1
