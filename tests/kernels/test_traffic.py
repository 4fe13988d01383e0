"""Checks how many bytes decode attention loads, and how many threadgroups it launches."""

import math
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from metal_plugin.backend import Backend
from metal_plugin.input_batch import Span
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.paged import ShaderPages
from metal_plugin.kernels.shaders import Launcher, Slab
from tests.support.backends import needs_emulator
from tests.support.pages import Contexts, build_attn_metadata


@needs_emulator
@pytest.mark.parametrize(
    ("queries_per_kv", "sliding_window"), [*((g, 0) for g in (1, 3, 8, 9, 16)), (4, 300)]
)
def test_decode_loads_each_key_and_value_once(queries_per_kv, sliding_window):
    layout, contexts = PageFormat(2, 128, 128, mx.bfloat16), (257, 530)
    extents = [(context - 1, 1) for context in contexts]
    attn_params = AttentionParams(2 * queries_per_kv, 128**-0.5, sliding_window)
    loaded = Contexts(Backend.EMULATED, layout, 64, extents, 0).bytes_loaded(attn_params)
    attended = (
        sum(min(context, sliding_window or context) for context in contexts) * layout.token_bytes
    )
    assert attended <= loaded <= 1.05 * attended


@needs_emulator
@pytest.mark.parametrize(("queries_per_kv", "head_size"), [(4, 128), (4, 256), (8, 256)])
def test_drafts_share_the_loads_of_their_sequence(queries_per_kv, head_size):
    layout, query_len = PageFormat(1, head_size, head_size, mx.bfloat16), 32 // queries_per_kv
    contexts = Contexts(Backend.EMULATED, layout, 64, [(400 - query_len, query_len)], 0)
    assert (
        contexts.bytes_loaded(AttentionParams(queries_per_kv, head_size**-0.5))
        == 400 * layout.token_bytes
    )


@needs_emulator
@pytest.mark.parametrize(("bits", "share"), [(8, 0.57), (4, 0.32)])
def test_a_quantized_cache_loads_that_much_less(bits, share):
    layout, attn_params = PageFormat(2, 128, 128, mx.bfloat16, bits), AttentionParams(8, 128**-0.5)
    loaded = Contexts(Backend.EMULATED, layout, 64, [(399, 1)], 0).bytes_loaded(attn_params)
    assert 400 * layout.token_bytes <= loaded <= share * 400 * layout._replace(bits=0).token_bytes


@pytest.mark.parametrize("num_kv_heads", [1, 2, 8])
def test_one_long_sequence_fills_the_gpu(num_kv_heads):
    launches = []

    def kernel(grid, threadgroup, output_shapes, **rest):
        launches.append(math.prod(grid) // math.prod(threadgroup))
        return [mock.Mock() for _ in output_shapes]

    layout = PageFormat(num_kv_heads, 128, 128, mx.bfloat16)
    pages = ShaderPages(Launcher(lambda **_: kernel), Slab(1, 64), layout, 64)
    attn_metadata = build_attn_metadata([Span(32767, 1, [np.arange(512, dtype=np.int32)], 0)], 64)
    pages.attend(
        mx.zeros((1, 4 * num_kv_heads, 1, 128)),
        attn_metadata,
        AttentionParams(4 * num_kv_heads, 1.0),
        None,
    )
    assert launches[0] >= 256
