"""The layers of real models as the start-up check gets them, and a way to break their shaders."""

import functools
from dataclasses import replace

import mlx.core as mx

from metal_plugin.cache.layers import AttentionLayer, StateLayer
from metal_plugin.kernels import shaders
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.selfcheck.fused import check_delta_layer, check_experts, check_router
from metal_plugin.kernels.selfcheck.pages import check_pages
from metal_plugin.kernels.selfcheck.states import check_states
from metal_plugin.models.fused_layers import fuse_moe
from metal_plugin.models.sketch import sketch_module
from metal_plugin.models.tracing import trace_model
from tests.support.real_shapes import GPT_OSS_MXFP4, MODELS

BLOCK_SIZE = 64
# Gemma 2 9B has a soft cap in every layer, and a window in every other one.
_GEMMA_2 = [
    AttentionLayer(
        PageFormat(8, 256, 256, mx.bfloat16),
        window,
        attn_variants=frozenset([AttentionParams(16, 256**-0.5, window, soft_cap=50.0)]),
    )
    for window in (4096, 0)
]
REAL_MODELS = [*MODELS, "Gemma 2 9B"]


@functools.cache
def _kinds_of_layer(model):
    if model not in MODELS:
        return _GEMMA_2
    config = MODELS[model][0]
    num_heads = config.get("text_config", config)["num_attention_heads"]
    layers = []
    for layer in dict.fromkeys(trace_model(sketch_module(config, mx.bfloat16)).layers):
        if isinstance(layer, AttentionLayer):
            attn_params = AttentionParams(
                num_heads,
                layer.layout.head_size**-0.5,
                layer.sliding_window,
                has_sinks=config["model_type"] == "gpt_oss",
                latent=layer.latent,
            )
            layer = replace(layer, attn_variants=frozenset([attn_params]))
        layers.append(layer)
    return layers


def real_layers(model, bits=0):
    """Return each kind of layer of a model, and the (block size, page bytes) of each.

    As in vLLM, the blocks of some layers grow until all pages have the same size.
    """
    layers = [
        replace(layer, layout=layer.layout._replace(bits=bits))
        if isinstance(layer, AttentionLayer)
        else layer
        for layer in _kinds_of_layer(model)
    ]
    least = [
        layer.layout.offsets[-1]
        if isinstance(layer, StateLayer)
        else layer.layout.token_bytes * BLOCK_SIZE
        for layer in layers
    ]
    multiples = [-(-max(least) // size) for size in least]
    page_bytes = max(size * multiple for size, multiple in zip(least, multiples, strict=True))
    return layers, [(BLOCK_SIZE * multiple, page_bytes) for multiple in multiples]


def check_layer(backend, model, index, bits=0):
    """Run the start-up check on one kind of layer of a model, and return its largest error."""
    layers, pages = real_layers(model, bits)
    layer, (block_size, page_bytes) = layers[index], pages[index]
    if isinstance(layer, StateLayer):
        return check_states(backend, layer.layout, page_bytes)
    return check_pages(backend, layer.layout, block_size, layer.attn_variants, page_bytes)


@functools.cache
def real_moe(model):
    config = GPT_OSS_MXFP4 if model == "gpt-oss-20b" else MODELS[model][0]
    return fuse_moe(sketch_module(config, mx.bfloat16).layers[0].mlp)


def check_fused(backend, model, kernel):
    """Run the start-up check of a fused kernel at a model's shapes, and return its error."""
    if kernel == "delta":
        (layer, _), ((_, page_bytes), _) = real_layers(model)
        return check_delta_layer(backend, layer.layout, page_bytes)
    if kernel == "router":
        return check_router(backend, real_moe(model).routing)
    return check_experts(backend, real_moe(model).layout, num_rows=[2])


def break_shader(monkeypatch, name, old, new):
    """Replace the text `old` with `new` in `name`.metal, until the end of the test."""
    original = shaders.source
    assert old in original(name)
    monkeypatch.setattr(
        shaders, "source", lambda n: original(n).replace(old, new) if n == name else original(n)
    )
    monkeypatch.setattr(shaders, "_kernel", functools.cache(shaders._kernel.__wrapped__))
