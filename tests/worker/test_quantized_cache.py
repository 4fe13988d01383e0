"""--kv-cache-dtype, through the real engine."""

import gc
from unittest import mock

import mlx.core as mx
import pytest
from mlx_lm.models import cache as mlx_caches

from metal_plugin.kernels.interface import PageFormat
from metal_plugin.options import KV_BITS
from tests.support import drafts, scenarios
from tests.support.backends import BACKENDS
from tests.support.engine import engine, prompt
from tests.support.pages import quantized


def rounding(kind, bits):
    """Makes one of mlx-lm's caches hold what ours would."""
    update = kind.update_and_fetch

    def rounded(self, keys, values):
        groups = PageFormat(1, keys.shape[-1], values.shape[-1], keys.dtype, bits).quant_group_sizes
        return update(self, quantized(keys, bits, groups[0]), quantized(values, bits, groups[1]))

    return mock.patch.object(kind, "update_and_fetch", rounded)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", "int4_affine"), ("gemma4", "int8_affine"), ("qwen3_5", "int4_affine")],
)
def test_logits_are_mlx_lms_on_rounded_keys(checkpoint, name, dtype, backend):
    options = scenarios.OPTIONS | drafts.options("ngram") | {"kv_cache_dtype": dtype}
    with (
        engine(checkpoint(name), backend, **options) as running,
        rounding(mlx_caches.KVCache, KV_BITS[dtype]),
        rounding(mlx_caches.RotatingKVCache, KV_BITS[dtype]),
        drafts.eager(running, lambda tokens, count: tokens[:1] * count),
    ):
        # A value between two levels can round either way, which a few logits then show.
        running.check([prompt(0, 70), prompt(1, 3)], tolerance=5e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_same_memory_holds_more_tokens(checkpoint, backend):
    def tokens_held(dtype):
        options = {"kv_cache_dtype": dtype, "kv_cache_memory_bytes": 2**25, "dtype": "bfloat16"}
        gc.collect()
        before = mx.get_active_memory()
        with engine(checkpoint("qwen3", head_dim=128), backend, **options) as running:
            held = mx.get_active_memory() - before
            assert 0.9 * 2**25 < held < 1.05 * 2**25 + running.worker.plan.weights
            return running.core.vllm_config.cache_config.num_gpu_blocks

    plain, eight, four = map(tokens_held, ("auto", *KV_BITS))
    assert eight >= 1.85 * plain and four >= 3.3 * plain


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [("llama", {"head_dim": 24}, r"size \[24\]"), ("mamba2", {}, "no attention")],
)
def test_a_model_that_it_does_not_suit_is_refused(checkpoint, name, changes, cause):
    with (
        pytest.raises(ValueError, match=cause),
        engine(checkpoint(name, **changes), kv_cache_dtype="int8_affine"),
    ):
        pass
