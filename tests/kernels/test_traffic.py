"""What decode attention loads, counted by the emulator, and how widely it spreads."""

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
@pytest.mark.parametrize(("group", "window"), [*((g, 0) for g in (1, 3, 8, 9, 16)), (4, 300)])
def test_decode_loads_each_key_and_value_once(group, window):
    layout, contexts = PageFormat(2, 128, 128, mx.bfloat16), (257, 530)
    runs = [(context - 1, 1) for context in contexts]
    attn_params = AttentionParams(2 * group, 128**-0.5, window)
    loaded = Contexts(Backend.EMULATED, layout, 64, runs, 0).bytes_loaded(attn_params)
    attended = sum(min(context, window or context) for context in contexts) * layout.token_bytes
    assert attended <= loaded <= 1.05 * attended


@needs_emulator
@pytest.mark.parametrize(("group", "size"), [(4, 128), (4, 256), (8, 256)])
def test_drafts_share_the_loads_of_their_sequence(group, size):
    layout, length = PageFormat(1, size, size, mx.bfloat16), 32 // group
    contexts = Contexts(Backend.EMULATED, layout, 64, [(400 - length, length)], 0)
    assert contexts.bytes_loaded(AttentionParams(group, size**-0.5)) == 400 * layout.token_bytes


@needs_emulator
@pytest.mark.parametrize(("bits", "share"), [(8, 0.57), (4, 0.32)])
def test_a_quantized_cache_loads_that_much_less(bits, share):
    layout, attn_params = PageFormat(2, 128, 128, mx.bfloat16, bits), AttentionParams(8, 128**-0.5)
    loaded = Contexts(Backend.EMULATED, layout, 64, [(399, 1)], 0).bytes_loaded(attn_params)
    assert 400 * layout.token_bytes <= loaded <= share * 400 * layout._replace(bits=0).token_bytes


@pytest.mark.parametrize("kv_heads", [1, 2, 8])
def test_one_long_stream_fills_the_gpu(kv_heads):
    launches = []

    def kernel(grid, threadgroup, output_shapes, **rest):
        launches.append(math.prod(grid) // math.prod(threadgroup))
        return [mock.Mock() for _ in output_shapes]

    layout = PageFormat(kv_heads, 128, 128, mx.bfloat16)
    pages = ShaderPages(Launcher(lambda **_: kernel), Slab(1, 64), layout, 64)
    attn_metadata = build_attn_metadata([Span(32767, 1, [np.arange(512, dtype=np.int32)], 0)], 64)
    pages.attend(
        mx.zeros((1, 4 * kv_heads, 1, 128)), attn_metadata, AttentionParams(4 * kv_heads, 1.0), None
    )
    assert launches[0] >= 256
