"""Every candidate of the tuner, and MLA's cheaper prefill, through the real engine."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model

from metal_plugin.kernels.moe import Moe, Routing
from metal_plugin.kernels.shaders import Launcher
from metal_plugin.kernels.storage import make_storage
from metal_plugin.kernels.tuning import ALL_FUSED, Tuning
from metal_plugin.layers import latent
from metal_plugin.log import logger
from metal_plugin.models import fused_layers
from metal_plugin.models.probe import probe_model
from metal_plugin.models.speedups import speed_up_if_exact
from metal_plugin.parallel.pipeline import PipelineStage
from tests.support.backends import BACKENDS, SHADERS
from tests.support.engine import engine, prompt

FOUR_BITS, EIGHT_BITS = ({"bits": bits, "group_size": 32} for bits in (4, 8))
MXFP4, SIX_BITS = FOUR_BITS | {"mode": "mxfp4"}, {"bits": 6, "group_size": 32}
ROUTER_ONLY = replace(ALL_FUSED, fused_expert_rows=frozenset())
# With 16 value heads, all four projections of a gated delta layer are joined.
JOINED = {"linear_num_value_heads": 16, "linear_num_key_heads": 8}
EXPERTS = {"route", "experts_up", "experts_down"}
FUSED = {"delta_layer", *EXPERTS}


@pytest.fixture
def launches(monkeypatch):
    counts = Counter()
    for method, index in (("on_slab", 1), ("off_slab", 0)):

        def counting(launcher, *arguments, original=getattr(Launcher, method), index=index):  # noqa: B008
            counts[arguments[index].name] += 1
            return original(launcher, *arguments)

        monkeypatch.setattr(Launcher, method, counting)
    return counts


@pytest.mark.parametrize("backend", SHADERS)
@pytest.mark.parametrize(
    ("model_type", "changes", "tuning", "kernels"),
    [
        ("qwen3_5_moe", {"quantized": FOUR_BITS} | JOINED, ALL_FUSED, FUSED),
        ("gpt_oss", {"quantized": MXFP4}, ALL_FUSED, EXPERTS),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("qwen3_5_moe", {}, ALL_FUSED, {"delta_layer", "route"}),
                ("qwen3_next", {"quantized": FOUR_BITS}, ROUTER_ONLY, {"route"}),
                (
                    "qwen3_moe",
                    {"quantized": EIGHT_BITS, "norm_topk_prob": False},
                    ALL_FUSED,
                    EXPERTS,
                ),
                ("qwen3_moe", {"quantized": SIX_BITS}, ALL_FUSED, {"route"}),
                ("gpt_oss", {"quantized": FOUR_BITS}, ROUTER_ONLY, {"route"}),
            ]
        ),
    ],
)
def test_fused_kernels_match_mlx_lm(
    checkpoint, launches, backend, model_type, changes, tuning, kernels
):
    with engine(checkpoint(model_type, **changes), backend, tuning=tuning) as running:
        launches.clear()
        running.check([prompt(0, 5)])
        # These make steps of 1 to 40 rows and of more, with spans of up to 8 tokens and longer.
        running.check([prompt(seed, length) for seed, length in enumerate((1, 8, 8, 12), 1)])
        running.check([prompt(9, 50), prompt(10, 3)])
    assert FUSED & set(launches) == kernels


@pytest.mark.parametrize("backend", SHADERS)
def test_a_fusion_that_changes_the_logits_is_dropped(checkpoint, monkeypatch, launches, backend):
    monkeypatch.setattr(logger, "warning", warning := mock.Mock())
    parts = fused_layers.moe_parts
    monkeypatch.setattr(
        fused_layers, "moe_parts", lambda m: (p := parts(m)) and p._replace(top_k=1)
    )
    with engine(checkpoint("qwen3_5_moe"), backend, tuning=ALL_FUSED) as running:
        running.check([prompt(0, 5)])
    assert "with only their own code" in warning.call_args.args[0] and not FUSED & set(launches)


@pytest.mark.parametrize("backend", SHADERS)
@pytest.mark.parametrize("softmax_first", [True, False])
def test_the_router_breaks_ties_as_mlx_does_and_passes_an_overflow_on(backend, softmax_first):
    routing, moe = Routing(100, 8, mx.bfloat16, softmax_first, True), make_storage(backend, 0).moe
    logits = mx.array(np.random.default_rng(0).normal(-5, 0.3, (40, 1, 100))).astype(mx.bfloat16)
    scores = mx.softmax(logits, axis=-1, precise=True) if softmax_first else logits
    ranked = mx.sort(scores, axis=-1)
    assert (ranked[..., -8] == ranked[..., -9]).sum() > 5
    expected = mx.sort(mx.argpartition(scores, kth=-8, axis=-1)[..., -8:], axis=-1)
    for side in (moe, Moe()):
        assert mx.array_equal(mx.sort(side.route(routing, logits)[0], axis=-1), expected)
    logits[0], logits[1, 0, 7] = mx.nan, mx.inf
    expert_ids, weights = moe.route(routing, logits)
    assert expert_ids.max() < 100 and mx.isnan(weights[:2]).all() and mx.isfinite(weights[2:]).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v3", {"num_attention_heads": 6, "num_key_value_heads": 6}),
        pytest.param("kimi_linear", {}, marks=pytest.mark.slow),
        pytest.param("glm4_moe_lite", {}, marks=pytest.mark.slow),
    ],
)
def test_a_long_mla_prefill_expands_its_context(
    checkpoint, monkeypatch, backend, model_type, changes
):
    expanded, attend = [], latent.attend_contiguous
    monkeypatch.setattr(latent, "_MAX_KEYS", 1)
    monkeypatch.setattr(
        latent, "attend_contiguous", lambda q, *a: expanded.append(q.shape[2]) or attend(q, *a)
    )
    options = {"tuning": Tuning(min_expanded_len=20), "max_num_batched_tokens": 64}
    with engine(checkpoint(model_type, **changes), backend, **options) as running:
        expanded.clear()
        running.check([prompt(0, 5), prompt(1, 21), prompt(2, 90)])
    assert 21 in expanded and len(set(expanded)) > 1 and min(expanded) >= 20


def test_a_pipeline_stage_fuses_only_its_own_layers(checkpoint):
    module = load_model(checkpoint("qwen3_5_moe"))[0]
    stage = PipelineStage(SimpleNamespace(rank=1, size=2, gather=lambda value: [value] * 2), 1)
    stage.drop_other_weights(module)
    model = probe_model(module, "qwen3_5_moe", mx.float32, stage.make_model)
    stage.finish_probe()
    speed_up_if_exact(model, has_shaders=True)
    assert model.trace.recurrent == [module.layers[2].linear_attn] and model.layers[0].max_fused_len
    assert {id(moe.block) for moe in model.fused_moes} == {id(x.mlp) for x in module.layers[2:]}
