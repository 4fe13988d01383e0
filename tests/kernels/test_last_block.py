"""Checks that start-up catches shaders which cannot reach the last block of a large pool."""

import mlx.core as mx
import numpy as np
import psutil
import pytest

from metal_plugin.cache.layers import AttentionLayer, StateLayer
from metal_plugin.cache.pool import KVPool, Placement
from metal_plugin.kernels.interface import AttentionParams, DeltaRule, PageFormat, StateFormat
from metal_plugin.worker.backends import check_pool
from tests.kernels.real_layers import break_shader
from tests.support.backends import SHADERS
from tests.support.engine import engine

pytestmark = pytest.mark.parametrize("backend", SHADERS)
LAYERS = [
    AttentionLayer(
        PageFormat(2, 64, 64, mx.bfloat16), attn_variants=frozenset([AttentionParams(4, 0.125)])
    ),
    StateLayer(
        StateFormat(((2, 32, 32),), (mx.float32,), DeltaRule(0, 1, 1, (mx.float32,) * 5)), (0,), 1
    ),
]
PAGE_BYTES = 3 * 2**16  # This does not divide 4 GiB, so a page that wraps lands across two blocks.
WRAPS = ("common", "ulong(block) * ulong(PAGE_WORDS)", "uint(block) * uint(4 * PAGE_WORDS) / 4u")


def make_pool(backend, layers, num_bytes):
    """Return a pool whose layers share one slab."""
    places = [Placement(0, 0, PAGE_BYTES)] * len(layers)
    return KVPool(backend, num_bytes // PAGE_BYTES, [16], layers, places)


def is_all_zeros(pool):
    mx.synchronize()
    return not np.asarray(pool.storage.slabs[0].memory).max()


@pytest.mark.slow
@pytest.mark.skipif(psutil.virtual_memory().available < 10 * 2**30, reason="takes 4 GiB")
@pytest.mark.parametrize("layer", LAYERS, ids=["pages", "states"])
def test_an_offset_of_32_bits_is_caught(monkeypatch, backend, layer):
    pool = make_pool(backend, [layer], 2**32 + 2**21)
    check_pool(pool, [layer])
    assert is_all_zeros(pool)

    break_shader(monkeypatch, *WRAPS)
    check_pool(make_pool(backend, [layer], 2**21), [layer])  # The fault needs a large pool to show.
    with pytest.raises(RuntimeError, match=r"4\.0 GiB into .*=portable.* reading back block"):
        check_pool(pool, [layer])


@pytest.mark.parametrize("num_blocks", [1, 2, 9])
def test_layers_that_share_a_slab_leave_it_empty(backend, num_blocks):
    pool = make_pool(backend, LAYERS, num_blocks * PAGE_BYTES)
    check_pool(pool, LAYERS)
    assert is_all_zeros(pool)


def test_the_engine_checks_its_own_pool(monkeypatch, checkpoint, backend):
    # The check before the plan uses fewer than 40 blocks, so it passes.
    break_shader(monkeypatch, "gather", "BLOCK], head,", "BLOCK] % 40, head,")
    with (
        pytest.raises(RuntimeError, match="last block of the KV cache"),
        engine(checkpoint("llama"), backend, num_gpu_blocks_override=48),
    ):
        pass
