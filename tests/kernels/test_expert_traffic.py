"""Checks that the rows which choose one expert share the loads of its weights."""

from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from metal_plugin.backend import Backend
from metal_plugin.kernels.emulator.kernel import EmulatedKernel, Meter
from metal_plugin.kernels.moe import ROWS_PER_LOAD, ExpertFormat, Experts, Matrix, MatrixFormat, Moe
from metal_plugin.kernels.storage import make_storage
from metal_plugin.kernels.tuning import ROW_CLASSES
from tests.support.backends import needs_emulator

SIZE, TOP_K, FORMAT = 32, 3, MatrixFormat(4, 32, "affine", has_bias=False)
LAYOUT = ExpertFormat(SIZE, SIZE, TOP_K, mx.float32, FORMAT, FORMAT, None, has_shared=False)


@needs_emulator
@pytest.mark.parametrize(("num_rows", "num_experts"), [(8, 3), (8, 16), (ROW_CLASSES[-1], 24)])
def test_an_expert_is_loaded_once_for_a_few_rows(num_rows, num_experts):
    rng, shaders = np.random.default_rng(0), make_storage(Backend.EMULATED, 0).moe
    mx.random.seed(0)
    words, scales, biases = mx.quantize(mx.random.normal((num_experts, SIZE, SIZE)) / 4, 32, 4)
    experts = Experts(LAYOUT, *[Matrix(words, scales, biases, scales)] * 3)
    choices = np.array([rng.permutation(num_experts)[:TOP_K] for _ in range(num_rows)], np.uint32)
    x, weights = mx.random.normal((num_rows, 1, SIZE)), mx.random.uniform(shape=choices.shape)
    inputs = (x, mx.array(choices)[:, None], weights[:, None])

    memory = np.asarray(words)
    meter = Meter(memory.ctypes.data, memory.ctypes.data + memory.nbytes)
    with mock.patch.object(EmulatedKernel, "meter", meter):
        outputs = shaders.run_experts(experts, *inputs)
    num_loads = np.ceil(np.bincount(choices.ravel()) / ROWS_PER_LOAD).sum()
    assert meter.bytes == 3 * num_loads * memory[0].nbytes < 3 * choices.size * memory[0].nbytes
    assert mx.allclose(outputs, Moe().run_experts(experts, *inputs), atol=1e-4)
    # A row's result does not depend on the rows that it shares its experts with.
    assert mx.array_equal(outputs[-1:], shaders.run_experts(experts, *(a[-1:] for a in inputs)))
