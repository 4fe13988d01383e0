"""A model that is built anew from the findings of its first load is the same model."""

import mlx.core as mx
import numpy as np
import pytest

from metal_plugin.backend import Backend
from metal_plugin.interception import watching
from metal_plugin.models.findings import Findings
from metal_plugin.models.probe import probe_model, probe_once
from metal_plugin.models.seam import DecoderModel
from metal_plugin.models.speedups import speed_up_if_exact
from metal_plugin.models.tracing import SavedTrace
from tests.models.test_metal_branches import (
    FROM_VLM,
    SERVED,
    sketch,
    trace_steps,
    traced,
    uncompiled,  # noqa: F401
)
from tests.support import tiny
from tests.support.metal_branches import STEPS, make_pool, metal_branches, run_steps


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("deepseek_v3", "stablelm") else pytest.mark.census)
        for name in SERVED + FROM_VLM
    ],
)
def test_an_architecture_wakes_with_the_same_logits(name):
    build, findings, logits = sketch(name, mx.float32), Findings(), []
    for probe in (lambda module: probe_model(module, name, mx.float32), None):
        mx.random.seed(0)
        model = probe_once(tiny.randomize(build()), findings, probe)
        speed_up_if_exact(model, has_shaders=True)
        rows = run_steps(model, make_pool(model, Backend.PORTABLE))
        logits.append(np.array(mx.stack(list(rows.values()))))
    np.testing.assert_array_equal(*logits)


def test_a_method_that_the_trace_left_uncompiled_stays_so():
    build, calls = sketch("kimi_k3", mx.bfloat16), []
    with metal_branches():
        first, module = traced(build()), build()
        model = DecoderModel(module, SavedTrace(first.trace, first.module).restore(module))
        output = model.trace.recurrent[0].o_proj
        with watching([(output, lambda original, x: calls.append(x.shape) or original(x))]):
            trace_steps(model)
    assert [shape[0] for shape in calls if shape[1] == 1] == [step.count(1) for step in STEPS]
    assert model.trace.recurrent[0]._step.method.__self__ is model.trace.recurrent[0]
