"""The fused gated delta layer, with drafts and tapes, against mlx-lm's own layer."""

import copy
from itertools import accumulate
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import ArraysCache

from metal_plugin.backend import Backend
from metal_plugin.kernels.delta_layer import max_fused_len, projected_width
from metal_plugin.kernels.emulator.kernel import EmulatedKernel, Meter
from metal_plugin.kernels.interface import DeltaWeights
from metal_plugin.kernels.metadata import DeltaSpan, DeltaSpans, StateIndices
from metal_plugin.kernels.selfcheck.states import make_states
from metal_plugin.models.families.delta_layers import delta_parts
from metal_plugin.models.tracing import trace_model
from tests.kernels.real_layers import real_layers
from tests.support import tiny
from tests.support.architectures import config_for
from tests.support.backends import BACKENDS, needs_emulator


@pytest.mark.parametrize("backend", BACKENDS)
def test_ragged_drafts_give_what_the_accepted_tokens_alone_would(backend):
    trace, rng = trace_model(module := tiny.build(config_for("qwen3_5"))), np.random.default_rng(0)
    layer, layout = module.layers[0].linear_attn, trace.layers[0].layout
    parts, states = delta_parts(layer), make_states(Backend(backend), layout, 3).store
    caches, folds, tape = [ArraysCache(2) for _ in range(3)], [(0, 0)] * 3, None
    for step in range(6):
        # The last sequence always has the most drafts, and they are all accepted.
        lengths = [*rng.integers(1, 17, 2).tolist(), 16]
        starts = list(accumulate(lengths, initial=0))
        x = mx.array(rng.standard_normal((starts[-1], 1, layer.hidden_size), np.float32))
        projected = mx.concatenate([projection(x) for projection in parts.projections], axis=-1)
        spans = [
            DeltaSpan(s, n, n - 1, *f) for s, n, f in zip(starts, lengths, folds, strict=False)
        ]
        indices = StateIndices([2, 0, 1] if step else [-1] * 3, [2, 0, 1])
        earlier = projected if tape is None else tape
        outputs = states.delta_layer(indices, DeltaSpans(spans), projected, earlier, parts.weights)

        tape, folds = projected, []
        for span, cache in zip(spans, caches, strict=True):
            rows = slice(span.first_row, span.first_row + span.query_len)
            expected = layer(x[rows].swapaxes(0, 1), None, copy.deepcopy(cache)).swapaxes(0, 1)
            error = mx.abs(parts.output(outputs[rows]) - expected).max()
            assert error <= 1e-4 * mx.abs(expected).max()
            accepted = 15 if span is spans[-1] else int(rng.integers(span.query_len))
            layer(x[rows][: 1 + accepted].swapaxes(0, 1), None, cache)
            folds.append((span.first_row + 1, accepted))


@pytest.mark.slow
@needs_emulator
@pytest.mark.parametrize("model", ["Qwen3.5-27B", "Qwen3.5-35B-A3B"])
def test_the_longest_span_loads_its_state_once(model):
    layout = real_layers(model)[0][0].layout
    assert max_fused_len(layout) == 16
    states = make_states(Backend.EMULATED, layout, 1).store
    rows = mx.zeros((16, 1, projected_width(layout)), mx.bfloat16)
    weights = DeltaWeights(mx.zeros((layout.shapes[0][1], 4)), mx.ones(256))
    memory = np.asarray(states.slab.memory)
    meter = Meter(memory.ctypes.data, memory.ctypes.data + memory.nbytes, 0)
    spans = DeltaSpans([DeltaSpan(0, 16, 15, tape_row=1, num_folded=15)])
    with mock.patch.object(EmulatedKernel, "meter", meter):
        states.delta_layer(StateIndices([0], [0]), spans, rows, rows, weights)
    assert meter.bytes == layout.offsets[-1]
