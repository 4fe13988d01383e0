"""Checks how many bytes attention in the pages moves, and how many threadgroups it launches."""

import math
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from metal_plugin.backend import Backend
from metal_plugin.input_batch import Span
from metal_plugin.kernels import pieces
from metal_plugin.kernels.attention import attention_launches
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.paged import ShaderPages
from metal_plugin.kernels.shaders import Launcher, Slab
from metal_plugin.kernels.tuning import UNTUNED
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


# Each is a layer's KV heads, their size, its query heads and its window.
LAYERS = {
    "27B": (4, 256, 24, 0),
    "35B-A3B": (2, 256, 16, 0),
    "Gemma 4 31B, full": (4, 512, 32, 0),
    "Gemma 4 31B, sliding": (16, 256, 32, 1024),
    "block of 8": (8, 128, 256, 2056),
    "block of 16": (8, 128, 512, 2064),
}
# Each is a layer, the tokens of a span, and how many times the span loads its keys and values.
SPANS = [
    ("27B", 8, 1),
    ("27B", 16, 1),
    ("35B-A3B", 8, 1),
    ("35B-A3B", 16, 2),
    ("Gemma 4 31B, full", 8, 2),
    ("Gemma 4 31B, full", 16, 3),
    ("Gemma 4 31B, sliding", 8, 1),
    ("Gemma 4 31B, sliding", 16, 1),
    ("block of 8", 1, 1),
    ("block of 16", 1, 1),
]


def step_of(layer, context, query_lens):
    """Return the metadata, the layout and the settings of a step with a span of each length."""
    num_kv_heads, head_size, num_heads, window = LAYERS[layer]
    table = [np.zeros(context // 64 + 1, np.int32)]
    return (
        build_attn_metadata([Span(context - n, n, table, 0) for n in query_lens], 64),
        PageFormat(num_kv_heads, head_size, head_size, mx.bfloat16),
        AttentionParams(num_heads, head_size**-0.5, window),
    )


@needs_emulator
@pytest.mark.parametrize(
    ("layer", "query_len", "num_loads"),
    [SPANS[0], *(pytest.param(*span, marks=pytest.mark.slow) for span in SPANS[1:])],
)
def test_each_tile_of_rows_loads_the_context_once(layer, query_len, num_loads):
    num_kv_heads, head_size, num_heads, _ = LAYERS[layer]
    layout = PageFormat(1, head_size, head_size, mx.bfloat16)
    contexts = Contexts(Backend.EMULATED, layout, 64, [(304 - query_len, query_len)], 0)
    loaded = contexts.bytes_loaded(AttentionParams(num_heads // num_kv_heads, head_size**-0.5))
    # A tile stops at the key of its own last token.
    assert num_loads * 304 - (num_loads - 1) * query_len <= loaded / layout.token_bytes
    assert loaded / layout.token_bytes <= num_loads * 304


@pytest.mark.parametrize(("layer", "query_len", "num_loads"), SPANS)
def test_the_traffic_of_drafts_at_100k(record_property, layer, query_len, num_loads):
    step, layout, attn_params = step_of(layer, 100_000, [query_len])
    (launch,) = attention_launches(step, layout, 1, attn_params, False, UNTUNED)
    options = launch.attend.options
    _, _, position, _, start, stop, *_ = np.array(launch.inputs[1]).reshape(-1, 8).T
    first = attn_params.first_visible(position[0])
    num_keys = (np.minimum(stop, 100_000) - np.maximum(start, first)).sum()
    assert num_keys == 100_000 - first and options["grid"][1] == num_loads

    # Partials are written once and read once.
    partials = 2 * 4 * sum(map(math.prod, options["output_shapes"][1:]))
    share = partials / (num_keys * layout.token_bytes)
    num_threadgroups = math.prod(options["grid"]) // options["threadgroup"][0]
    record_property("traffic", f"{share:.1%} in partials, {num_threadgroups} threadgroups")
    assert attn_params.sliding_window or share <= 0.1
    assert num_threadgroups >= 64 and options["threadgroup"][0] <= 384


@pytest.mark.parametrize("layer", ["27B", "35B-A3B"])
@pytest.mark.parametrize("context", [100, 1000, 8000, 32_000, 100_000])
@pytest.mark.parametrize("query_lens", [[8], [8] * 4, [8] * 5, [3, 8, 11, 16]])
def test_streams_with_drafts_share_one_launch(monkeypatch, layer, context, query_lens):
    monkeypatch.setattr(mx, "default_device", lambda: mx.gpu)
    step, layout, attn_params = step_of(layer, context, query_lens)
    assert not pieces._split_step(step, layout, attn_params, False, UNTUNED)
    (launch,) = attention_launches(step, layout, 1, attn_params, False, UNTUNED)
    assert launch.attend.name == "attend_rows" and launch.merge_table is not None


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
