"""Models take other branches on a Mac. These tests force them on, and run them through the seam."""

import gc
import weakref
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import StateLayer
from metal_plugin.interception import watching
from metal_plugin.models.probe import probe_model
from metal_plugin.models.seam import DecoderModel, Tier
from metal_plugin.models.sketch import sketch_module
from metal_plugin.models.speedups import speed_up
from metal_plugin.models.tracing import trace_model
from tests import census
from tests.models import test_vlm_text
from tests.support import tiny
from tests.support.architectures import config_for
from tests.support.backends import needs_emulator
from tests.support.dry import in_export
from tests.support.metal_branches import (
    BRANCH,
    STEPS,
    chunks_of,
    emulated_kernel,
    make_pool,
    metal_branches,
    run_steps,
)

PAGE = census.read_page()
METAL_ONLY = [name for name, result in PAGE.items() if "No Metal" in result.get("refused", "")]
# DBRX reads its router's choices on the host, so it cannot be traced. It has no Metal branch.
SERVED = [name for name, result in PAGE.items() if "tier" in result and name != "dbrx"]
FROM_VLM = ["llava_next", "glm4v", "qwen3_5_moe_text"]
# For each of mlx-lm's files with a Metal branch, an architecture that takes it, and its kernel.
BRANCHES = {
    "models/kimi_k3.py": ("kimi_k3", "attnres_mix"),
    "models/gated_delta.py": ("qwen3_5", "gated_delta_step"),
    "models/ssm.py": ("mamba2", "ssm_kernel"),
    "models/rwkv7.py": ("rwkv7", "wkv7_kernel"),
    "models/bitlinear_layers.py": ("bitnet", "bitlinear_matmul"),
    **{
        f"kernels/{name}.py": ("muse_spark", name)
        for name in (
            *("expert_routing", "norm_add_norm", "post_expert_norm_combine"),
            *("qk_norm", "qk_norm_rope", "rms_norm_sigmoid_gate"),
        )
    },
}


@pytest.fixture(autouse=True)
def uncompiled():
    """An emulated kernel cannot be compiled, and nothing traced here may stay in MLX's cache.

    `mx.compile` still refuses an argument that is not an array.
    """
    mx.disable_compile()
    yield
    mx.enable_compile()


def sketch(name, dtype):
    """Return a function that builds the architecture's tiny model, with lazy weights."""
    config = getattr(test_vlm_text, name)().to_dict() if name in FROM_VLM else config_for(name)
    sketch_module(config, dtype)  # This imports the model's code, for `metal_branches` to find.
    return lambda: sketch_module(config, dtype)


def traced(module):
    return DecoderModel(module, in_export(lambda: trace_model(module)))


def trace_steps(model):
    """Build the graphs of prefills, decodes and mixed steps on Metal, and evaluate nothing."""
    pool = make_pool(model)
    return in_export(lambda: run_steps(model, pool))


@pytest.mark.census
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", SERVED + METAL_ONLY + FROM_VLM)
def test_an_architecture_builds_its_steps_on_its_tier(name, dtype):
    build, expected = sketch(name, getattr(mx, dtype)), PAGE.get(name, {})
    with metal_branches() as launched:
        model = traced(build())
        model.tier = Tier(expected.get("tier", "paged"))
        # RWKV's feed-forward block takes a cache, so on any device the loader undoes its speed-ups.
        if name != "rwkv7":
            in_export(lambda: speed_up(model))
        logits = trace_steps(model)
    assert {row.shape for row in logits.values()} == {(model.trace.num_logits,)}
    assert {kernel for user, kernel in BRANCHES.values() if user == name} <= launched


def test_every_file_with_a_metal_branch_has_an_architecture_that_takes_it():
    root = Path(mlx_lm.__file__).parent
    found = {
        str(path.relative_to(root))
        for folder in ("models", "kernels")
        for path in (root / folder).glob("*.py")
        if BRANCH.search(path.read_text())
    }
    assert "refused" in PAGE["deepseek_v41"]
    assert found == {*BRANCHES, "models/deepseek_v41.py"}


def reference_logits(module):
    logits = {}
    for seq in range(3):
        cache = make_prompt_cache(module)
        for step, chunk in enumerate(chunks_of(seq)):
            if chunk:
                logits[seq, step] = module(mx.array([chunk]), cache=cache)[0, -1]
    return logits


# The emulator lacks the shape buffers that Muse Spark's kernels and mlx-vlm's rotary kernels take,
# so those are only traced.
@needs_emulator
@pytest.mark.parametrize(
    "name",
    [
        "kimi_k3",
        *(
            pytest.param(name, marks=pytest.mark.census)
            for name in ("qwen3_5", "mamba2", "rwkv7", "bitnet")
        ),
    ],
)
def test_the_logits_are_right_with_the_models_kernels_emulated(name):
    build = sketch(name, mx.float32)

    def randomized():
        mx.random.seed(0)
        return tiny.randomize(build())

    with metal_branches(emulated_kernel) as launched:
        model = probe_model(randomized(), name, mx.float32)
        actual = run_steps(model, make_pool(model, Backend.PORTABLE))
        expected = reference_logits(randomized()) if name in METAL_ONLY else None
    expected = expected or reference_logits(randomized())
    assert model.tier is Tier.PAGED and launched
    assert len(expected) == np.count_nonzero(STEPS)
    for key, row in expected.items():
        assert mx.abs(actual[key] - row).max() <= 1e-4 * mx.abs(row).max(), key


def test_kimi_k3_decodes_with_its_state_in_the_pages():
    build = sketch("kimi_k3", mx.bfloat16)
    with metal_branches() as launched:
        model = traced(build())
        trace_steps(model)
    rules = [layer.layout.delta for layer in model.layers if isinstance(layer, StateLayer)]
    assert rules and all(rules) and "paged_delta" in launched


def test_kimi_k3_runs_an_interceptor_in_every_decode_and_frees_its_weights():
    build, calls = sketch("kimi_k3", mx.bfloat16), []
    with metal_branches():
        model = traced(build())
        layer = model.trace.recurrent[0]
        with watching([(layer.o_proj, lambda original, x: calls.append(x.shape) or original(x))]):
            trace_steps(model)
    decodes = [shape[0] for shape in calls if shape[1] == 1]
    assert decodes == [lengths.count(1) for lengths in STEPS]
    reference = weakref.ref(layer)
    del model, layer
    gc.collect()
    assert reference() is None
