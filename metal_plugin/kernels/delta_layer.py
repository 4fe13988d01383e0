"""The launch of delta_layer.metal, and its twin."""

import functools

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gated_delta import gated_delta_ops

from metal_plugin.kernels.interface import DeltaWeights, StateFormat, States
from metal_plugin.kernels.metadata import DeltaSpan, DeltaSpans, StateIndices
from metal_plugin.kernels.shaders import THREADGROUP_BYTES, Launch, Template

# A span of up to this many tokens can update its recurrent state in the pages.
MAX_IN_PLACE_LEN = 16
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
    # A threadgroup holds a query for each new token. For each step, of which there are up to twice
    # as many, it holds a key, and two floats for each of its value heads.
    token_bytes = 3 * key_size * layout.dtypes[0].size + 16 * num_heads // rule.key_heads
    return min(MAX_IN_PLACE_LEN, THREADGROUP_BYTES // token_bytes)


def projected_width(layout: StateFormat) -> int:
    """Return the size of one token's projected inputs, which is WIDTH in the shader."""
    (_, num_channels), (num_heads, value_size, _) = layout.shapes
    return num_channels + num_heads * (value_size + 2)


@functools.lru_cache(maxsize=256)
def delta_layer_launch(
    layout: StateFormat, page_words: int, num_seqs: int, num_rows: int, num_steps: int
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
    outputs = [
        ((rows, 1, num_heads * value_size), layout.dtypes[0]) for rows in (num_rows, num_steps)
    ]
    return Launch("delta_layer", page_words, template, grid, outputs, (32 * _SPLITS, 1, 1))


def delta_layer_twin(
    states: States,
    layout: StateFormat,
    state_indices: StateIndices,
    spans: DeltaSpans,
    projected: mx.array,
    tape: mx.array,
    weights: DeltaWeights,
) -> mx.array:
    """Compute in float32 what delta_layer.metal does, through the other methods of `states`."""
    before = [states.read(state_indices, array) for array in range(2)]
    results = []
    for index, span in enumerate(spans.spans):
        folded = tape[span.tape_row : span.tape_row + span.num_folded]
        steps = mx.concatenate([folded, projected[span.first_row :][: span.query_len]])
        window, state = (array[index : index + 1] for array in before)
        results.append(_sequence(layout, span, steps.swapaxes(0, 1), window, state, weights))
    outputs, *after = (mx.concatenate(list(parts)) for parts in zip(*results, strict=True))
    for array, state in enumerate(after):
        states.write(state_indices, array, state.astype(layout.dtypes[array]))
    return outputs.astype(layout.dtypes[0])


def _sequence(
    layout: StateFormat,
    span: DeltaSpan,
    steps: mx.array,
    window: mx.array,
    state: mx.array,
    weights: DeltaWeights,
) -> tuple[mx.array, mx.array, mx.array]:
    """Return one sequence's outputs, and the two states to store. `steps` is [1, steps, width]."""
    assert layout.delta is not None
    (num_held, num_channels), (num_heads, value_size, key_size) = layout.shapes
    num_steps = steps.shape[1]
    num_stored = num_steps - span.num_drafts
    b_at, keys_at = num_channels + num_heads * value_size, layout.delta.key_heads * key_size
    mixed, z, b, a = mx.split(
        steps.astype(mx.float32), [num_channels, b_at, b_at + num_heads], axis=-1
    )
    a_log, dt_bias, norm_weight, eps = mx.split(
        weights.constants, [num_heads, 2 * num_heads, 2 * num_heads + value_size]
    )

    history = mx.concatenate([window, mixed], axis=1)
    windows = mx.stack([history[:, i : i + num_steps] for i in range(num_held + 1)], axis=-1)
    parts = mx.split(nn.silu((windows * weights.taps).sum(axis=-1)), [keys_at, 2 * keys_at], -1)
    queries, keys, values = (
        part.reshape(1, num_steps, -1, size)
        for part, size in zip(parts, (key_size, key_size, value_size), strict=True)
    )
    queries, keys = (
        x * mx.rsqrt(mx.square(x).sum(axis=-1, keepdims=True) + _KEY_EPS) for x in (queries, keys)
    )
    decays = mx.exp(-mx.exp(a_log) * nn.softplus(a + dt_bias))
    inputs = (queries * key_size**-0.5, keys, values, decays, mx.sigmoid(b))
    outputs, state = gated_delta_ops(*(x[:, :num_stored] for x in inputs), state)
    if span.num_drafts:
        drafted, _ = gated_delta_ops(*(x[:, num_stored:] for x in inputs), state)
        outputs = mx.concatenate([outputs, drafted], axis=1)
    outputs *= mx.rsqrt(mx.square(outputs).mean(axis=-1, keepdims=True) + eps) * norm_weight
    outputs = (outputs.reshape(z.shape) * nn.silu(z)).swapaxes(0, 1)
    return outputs[span.num_folded :], history[:, num_stored : num_stored + num_held], state
