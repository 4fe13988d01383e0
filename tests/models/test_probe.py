import os
import re
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import llama

from metal_plugin.arrays import weight_bytes
from metal_plugin.interception import Order, intercept
from metal_plugin.models import probe
from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.findings import Findings
from metal_plugin.models.fusing import fuse_projections
from metal_plugin.models.loading import build_module
from metal_plugin.models.tracing import UnsupportedModel, trace_model
from tests.support import tiny
from tests.support.architectures import config_for
from tests.support.engine import engine, prompt

ROOT = Path(__file__).parents[2]


def llama_with(wrapper):
    model = tiny.build(config_for("llama"))
    for module in model.modules():
        if isinstance(module, llama.Attention):
            intercept(module, wrapper, Order.MODEL)
    return model


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_model_that_packing_makes_wrong_without_an_error_takes_the_next_tier(dtype):
    def mixes_its_batch(original, x, *args):
        return original(x + x.mean(axis=0, keepdims=True), *args)

    model = llama_with(mixes_its_batch)
    model.set_dtype(dtype)
    assert probe.probe_model(model, "mixer", dtype).tier == "per sequence"


def test_a_model_with_state_outside_its_cache_is_refused():
    previous = [0.0]

    def remembers(original, x, *args):
        previous.append(x.mean(axis=(0, 1)))
        return original(x + previous[-5 if len(previous) > 5 else 0], *args)

    with pytest.raises(UnsupportedModel, match=r"no tier reproduces it.*logits differ"):
        probe.probe_model(llama_with(remembers), "forgetful", mx.float32)


@pytest.mark.parametrize(
    ("name", "reason"), [("plamo3", "disagrees with itself"), ("deepseek_v41", "its own kind")]
)
def test_a_refusal_gives_its_reason(name, reason):
    with pytest.raises(UnsupportedModel, match=f"Cannot serve {name}: .*{reason}"):
        probe.probe_model(tiny.build(config_for(name)), name, mx.float32)


def test_the_override_in_the_docs_installs_and_speeds_up_its_model(checkpoint, tmp_path):
    page = (ROOT / "docs/hooks.md").read_text()
    package = tmp_path / "package"
    package.mkdir()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (package / name).write_text(text)
    install = ["-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", package]
    subprocess.run([sys.executable, *install], check=True)

    folder = checkpoint("stablelm")
    assert (
        probe.probe_model(tiny.build(config_for("stablelm")), "", mx.float32).tier == "per sequence"
    )
    program = f"from tests.census import survey; print(*survey({str(folder)!r}, 'portable'))"
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{tmp_path / 'site'}", "VLLM_LOGGING_LEVEL": "ERROR"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env).endswith(
        b"paged full\n"
    )


@pytest.mark.parametrize("quantized", [False, True])
def test_fused_projections_hold_their_weights_once(checkpoint, quantized):
    module = build_module(open_checkpoint(checkpoint("qwen2")), mx.float32)
    if quantized:
        nn.quantize(module, group_size=32)
    expected = module(mx.array([[5]]))
    mx.eval(expected)
    before = mx.get_active_memory()
    fuse_projections(module, Findings())
    assert mx.get_active_memory() - before < weight_bytes(module) / 10
    attention = module.layers[0].self_attn
    queries, keys = (np.asarray(p.weight) for p in (attention.q_proj, attention.k_proj))
    assert keys.ctypes.data == queries.ctypes.data + queries.nbytes
    assert mx.allclose(module(mx.array([[5]])), expected, atol=1e-5)


@pytest.mark.parametrize("fault", ["reads a value", "changes its input"])
def test_a_model_that_tuning_would_break_is_served_without(checkpoint, monkeypatch, fault):
    def mlp(self, x):
        gate = self.gate_proj(x)
        if fault == "changes its input":
            x += 1
        elif x.sum().item() > 1e9:  # which cannot be compiled
            x = 0 * x
        return self.down_proj(gate * self.up_proj(x))

    monkeypatch.setattr(llama.MLP, "__call__", mlp)
    with engine(checkpoint("llama")) as running:
        running.check([prompt(0, 9)])


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_5", "gemma4", "gpt_oss"])
def test_the_backbone_stops_short_of_the_output_head(model_type):
    """Or the head would run on every row of a prefill."""
    module = tiny.build(config_for(model_type, vocab_size=160))
    assert trace_model(module).backbone(mx.array([[1]])).shape[-1] == 64
