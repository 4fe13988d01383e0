"""Checks that the start-up check catches a broken shader and falls back to the twins."""

import logging

import mlx.core as mx
import pytest

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import AttentionLayer, StateLayer
from metal_plugin.kernels.emulator.kernel import EmulatedKernel
from metal_plugin.kernels.interface import AttentionParams, PageFormat, StateFormat
from metal_plugin.worker.backends import checked_backend
from tests.kernels.real_layers import break_shader
from tests.support.backends import SHADERS

LAYERS = [
    AttentionLayer(
        PageFormat(3, 64, 64, mx.float32), attn_variants=frozenset([AttentionParams(9, 0.125)])
    ),
    StateLayer(StateFormat(((3, 8),), (mx.float32,)), (0,), 1),
]
# Each fault is the name of a shader, a piece of its source, and the text to put in its place.
FAULTS = {
    "none": ("write", "", ""),
    "does not compile": ("attend", "constexpr int ROWS", "constexpr ROWS"),
    "write is lost": ("write", "row[dim] = values", "(void)values"),
    "gather is off by one": ("gather", "key_range[1] + index", "max(key_range[1] + index - 1, 0)"),
    "merge drops a partition": ("merge", "part = split;", "part = split + 1;"),
    "copy is lost": ("copy", "pairs[2 * pair])", "pairs[2 * pair + 1])"),
    "state is lost": ("read_state", "block >= 0", "block > 2"),
}


@pytest.mark.skipif(not SHADERS, reason="nothing here runs the shaders")
@pytest.mark.parametrize("fault", FAULTS)
def test_metal_falls_back_loudly_when_a_shader_is_wrong(monkeypatch, caplog, fault):
    break_shader(monkeypatch, *FAULTS[fault])
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    if not mx.metal.is_available():
        monkeypatch.setattr(mx.fast, "metal_kernel", EmulatedKernel)
    backend = checked_backend(Backend.METAL, LAYERS, [(16, 2**15)] * 2)
    assert backend is (Backend.METAL if fault == "none" else Backend.PORTABLE)
    assert ("FAILED THEIR START-UP CHECK" in caplog.text) == (fault != "none")


@pytest.mark.skipif(not SHADERS, reason="nothing here runs the shaders")
def test_metal_stays_on_a_gpu_that_refuses_the_decode_kernels_of_mlx(monkeypatch):
    attention = mx.fast.scaled_dot_product_attention

    def only_prefills(queries, *args, **kwargs):
        if queries.shape[2] <= 8:
            raise RuntimeError("Maximum threads per threadgroup is 832 but requested 1024")
        return attention(queries, *args, **kwargs)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", only_prefills)
    if not mx.metal.is_available():
        monkeypatch.setattr(mx.fast, "metal_kernel", EmulatedKernel)
    assert checked_backend(Backend.METAL, LAYERS[:1], [(16, 2**15)]) is Backend.METAL
