"""The launch of delta_layer.metal, and its twin."""

import functools

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.kernels.interface import DeltaWeights, StateFormat, States
from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS
from metal_plugin.kernels.metadata import StateIndices
from metal_plugin.kernels.shaders import THREADGROUP_BYTES, Launch, Template

_SPLITS = 16  # The number of SIMD groups in a threadgroup.
_ROWS = 4  # This is ROWS in the shader.
_KEY_EPS = 1e-6  # This is added to the squared length of a query or a key.


def max_fused_len(layout: StateFormat) -> int:
    """Return the most tokens of a sequence that the shader takes, or 0 if it lacks this layout."""
    rule = layout.delta
    if rule is None or (len(layout.shapes), rule.array, rule.gates) != (2, 1, 1):
        return 0
    (_, *conv_sizes), (num_heads, value_size, key_size) = layout.shapes
    num_channels = 2 * rule.key_heads * key_size + num_heads * value_size
    if conv_sizes != [num_channels] or layout.dtypes[1] != mx.float32 or value_size % _ROWS:
        return 0
    # A threadgroup holds its channels of each token, and two floats for each of its value heads.
    token_bytes = (num_channels * layout.dtypes[0].size + 8 * num_heads) // rule.key_heads
    return min(MAX_DECODE_TOKENS, THREADGROUP_BYTES // token_bytes)


@functools.cache
def delta_layer_launch(
    layout: StateFormat, page_words: int, num_seqs: int, query_len: int
) -> Launch:
    assert layout.delta is not None
    (num_held, _), (num_heads, value_size, key_size) = layout.shapes
    template: Template = [
        ("T", layout.dtypes[0]),
        ("STATE_WORD", layout.offsets[1] // 4),
        ("HEADS", num_heads),
        ("KEY_HEADS", layout.delta.key_heads),
        ("KEY_SIZE", key_size),
        ("VALUE_SIZE", value_size),
        ("TAPS", num_held + 1),
        ("MAX_TOKENS", max_fused_len(layout)),
        ("SPLITS", _SPLITS),
    ]
    grid = (32 * _SPLITS, layout.delta.key_heads, num_seqs)
    outputs = [((num_seqs, query_len, num_heads * value_size), layout.dtypes[0])]
    return Launch("delta_layer", page_words, template, grid, outputs, (32 * _SPLITS, 1, 1))


def delta_layer_twin(
    states: States,
    layout: StateFormat,
    state_indices: StateIndices,
    projected: mx.array,
    weights: DeltaWeights,
) -> mx.array:
    """Compute in float32 what delta_layer.metal does, through the other methods of `states`."""
    assert layout.delta is not None
    (num_held, num_channels), (num_heads, value_size, key_size) = layout.shapes
    num_seqs, query_len, _ = projected.shape
    b_at, keys_at = num_channels + num_heads * value_size, layout.delta.key_heads * key_size
    mixed, z, b, a = mx.split(
        projected.astype(mx.float32), [num_channels, b_at, b_at + num_heads], axis=-1
    )
    a_log, dt_bias, norm_weight, eps = mx.split(
        weights.constants, [num_heads, 2 * num_heads, 2 * num_heads + value_size]
    )

    history = mx.concatenate([states.read(state_indices, 0), mixed], axis=1)
    states.write(state_indices, 0, history[:, query_len:].astype(layout.dtypes[0]))
    windows = mx.stack([history[:, i : i + query_len] for i in range(num_held + 1)], axis=-1)
    parts = mx.split(nn.silu((windows * weights.taps).sum(axis=-1)), [keys_at, 2 * keys_at], -1)
    queries, keys, values = (
        part.reshape(num_seqs, query_len, -1, size)
        for part, size in zip(parts, (key_size, key_size, value_size), strict=True)
    )
    queries, keys = (
        x * mx.rsqrt(mx.square(x).sum(axis=-1, keepdims=True) + _KEY_EPS) for x in (queries, keys)
    )
    decays = mx.exp(-mx.exp(a_log) * nn.softplus(a + dt_bias))
    outputs = states.delta_rule(
        state_indices, (queries * key_size**-0.5, keys, values, decays, mx.sigmoid(b))
    )
    outputs *= mx.rsqrt(mx.square(outputs).mean(axis=-1, keepdims=True) + eps) * norm_weight
    return (outputs.reshape(z.shape) * nn.silu(z)).astype(layout.dtypes[0])
