"""The comparisons at load accept any order of summation, and still find faults."""

from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from huggingface_hub import snapshot_download
from mlx_lm.models import gated_delta

from metal_plugin.features.spec_decode.rewinding import Rewinder, enable_rewinding
from metal_plugin.interception import Order, call_beneath, intercept
from metal_plugin.kernels import portable_states
from metal_plugin.models import speedups
from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.comparison import TOKEN_IDS, Reference, dummy_token_ids, logits_error
from metal_plugin.models.loading import build_module
from metal_plugin.models.probe import probe_model
from metal_plugin.models.prompt_embeds import enable_prompt_embeds
from metal_plugin.models.speedups import speed_up_if_exact
from metal_plugin.models.tracing import UnsupportedModel
from tests.support import rounding, tiny
from tests.support.architectures import config_for
from tests.support.server import SMOL

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
BF16, HALVES = mx.bfloat16, [mx.bfloat16, mx.float16]


def build(name, dtype=BF16, **changes):
    module = tiny.build(config_for(name, **changes))
    module.set_dtype(dtype)
    return module


@pytest.fixture
def compiled():
    """Turn on MLX's compiler, which the other tests of this file do without on a CPU."""
    mx.enable_compile()
    yield
    if mx.default_device() == mx.cpu:
        mx.disable_compile()


@pytest.fixture
def errors(monkeypatch):
    """The result of each comparison with a reference, as a share of its tolerance."""
    found, error = [], Reference.error

    def record(self, run):
        found.append((result := error(self, run)) / self.tolerance)
        return result

    monkeypatch.setattr(Reference, "error", record)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("name", [SMOL, GRANITE])
def test_a_real_model_stays_paged_unless_its_positions_are_wrong(
    name, bits, monkeypatch, errors, record_property
):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    module = build_module(open_checkpoint(Path(folder)), BF16)
    if bits < 16:
        nn.quantize(module, bits=bits)
    # At first the reference agrees exactly with itself, so it could show no noise to allow for.
    summation = rounding.Summation(module, by_shape=False)
    assert probe_model(module, name, BF16).tier == "paged"
    summation.seed, summation.coarse, summation.by_shape = 1, True, True
    rounding.attend_in_float32(monkeypatch)
    assert probe_model(module, name, BF16).tier == "paged"
    with monkeypatch.context() as patch:
        # With no row replaced, the logits show how far the order of summation moves them.
        patch.setattr(Reference, "_undo_rounding", lambda self, key, output: output)
        probe_model(module, name, BF16, tier_option="paged")
    rounding.break_positions(monkeypatch, "off by one after the first step")
    assert probe_model(module, name, BF16).tier == "per sequence"
    reordered, coarse, plain, wrong, demoted = errors
    record_property("shares of the tolerance, reordered", f"{reordered:.2g} and {coarse:.2g}")
    record_property("with no row replaced", f"{plain:.2g}")
    record_property("with wrong positions", f"{wrong:.2g}")
    assert max(reordered, coarse, demoted) < 0.5 and wrong > 2 and plain > coarse


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rounding_does_not_add_up_over_layers_of_experts(dtype, errors):
    module = build("qwen3_moe", dtype, num_hidden_layers=12)
    rounding.Summation(module, coarse=True)
    assert probe_model(module, "deep", dtype).tier == "paged"
    assert errors[0] < 0.05


def test_rounding_does_not_decide_the_choice_of_a_router_that_hides_its_scores():
    class Router(nn.Module):
        def __call__(self, x):
            scores = (x * self.weight).sum(axis=-1)
            return mx.argmax(scores)[None], scores

    router = Router()
    router.weight = mx.array([[1, 0], [1, 2**-10]], BF16)  # These scores tie in 16 bits.
    x = mx.ones(2, BF16)
    assert router(x)[0].item() == 0
    assert Reference(router, lambda: router(x)[0][None]).logits.item() == 1
    assert Reference(router, lambda: mx.array([[router(x)[1].itemsize]])).logits.item() == 2


def test_the_delta_rule_may_round_in_another_way_in_its_pages(monkeypatch, errors):
    def other_rounding(*inputs):
        outputs, state = gated_delta.gated_delta_ops(*inputs)
        last_bit = mx.random.uniform(-(2**-8), 2**-8, outputs.shape, key=mx.random.key(0))
        return (outputs * (1 + last_bit)).astype(outputs.dtype), state

    monkeypatch.setattr(portable_states, "gated_delta_ops", other_rounding)
    rounding.Summation(module := build("qwen3_5_moe"), coarse=True)
    assert probe_model(module, "hybrid", BF16).tier == "paged"
    assert errors[0] < 0.05


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_float32_products_may_have_short_mantissas(monkeypatch, errors, name):
    rounding.multiply_in_tf32(monkeypatch, module := build(name, mx.float32))
    assert probe_model(module, name, mx.float32).tier == "paged"
    assert errors[0] < 0.25


@pytest.mark.slow
def test_a_real_model_stays_paged_with_short_mantissas(monkeypatch, errors, record_property):
    folder = snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])
    module = build_module(open_checkpoint(Path(folder)), mx.float32)
    rounding.multiply_in_tf32(monkeypatch, module)
    tier = probe_model(module, SMOL, mx.float32).tier
    record_property("shares of the tolerance", errors)
    assert (tier, errors[0] < 0.25) == ("paged", True), errors


def test_wrong_positions_are_found_despite_short_mantissas(monkeypatch):
    rounding.multiply_in_tf32(monkeypatch, module := build("llama", mx.float32))
    rounding.break_positions(monkeypatch, "off by one after the first step")
    assert probe_model(module, "lost", mx.float32).tier == "per sequence"


def test_exact_float32_products_keep_the_tight_tolerance():
    assert Reference(nn.Linear(2, 2), lambda: mx.ones((1, 2))).tolerance == 2e-3


@pytest.mark.parametrize("fault", rounding.WRONG_POSITIONS)
@pytest.mark.parametrize("dtype", [mx.float32, *HALVES], ids=str)
def test_wrong_positions_are_found(monkeypatch, dtype, fault):
    rounding.Summation(module := build("qwen3_moe", dtype), coarse=True)
    rounding.break_positions(monkeypatch, fault)
    assert probe_model(module, "lost", dtype).tier == "per sequence"


@pytest.mark.parametrize("dtype", [mx.float32, *HALVES], ids=str)
def test_a_stale_state_is_found(monkeypatch, dtype):
    rounding.Summation(module := build("qwen3_5", dtype), coarse=True)
    rounding.break_states(monkeypatch)
    with pytest.raises(UnsupportedModel, match=r"no tier reproduces it.*logits differ"):
        probe_model(module, "stale", dtype)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_plamo3_is_refused_in_16_bits(dtype):
    with pytest.raises(UnsupportedModel, match="disagrees with itself"):
        probe_model(build("plamo3", dtype), "plamo3", dtype)


def test_rewinding_is_told_from_rounding(monkeypatch, errors):
    rounding.Summation(module := build("qwen3_5_moe"), coarse=True)
    model = probe_model(module, "hybrid", BF16)
    enable_rewinding(model)
    assert errors[-1] < 0.05
    store_state = Rewinder.store_state
    monkeypatch.setattr(Rewinder, "store_state", lambda self, span, _: store_state(self, span, 3))
    model.findings.clear()
    with pytest.raises(ValueError, match="cannot rewind"):
        enable_rewinding(model)


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize(("factor", "is_kept"), [(1 + 2**-7, True), (1.5, False)])
def test_the_speed_ups_may_change_the_last_bit_and_no_more(monkeypatch, errors, factor, is_kept):
    def fuse(module, findings):
        for layer in module.layers:
            intercept(layer.self_attn.v_proj, lambda call, x: factor * call(x), Order.SPEEDUP)

    model = probe_model(build("llama"), "llama", BF16)
    monkeypatch.setattr(speedups, "fuse_projections", fuse)
    speed_up_if_exact(model)
    projection, x = model.module.layers[0].self_attn.v_proj, mx.ones(64, BF16)
    assert mx.array_equal(projection(x), call_beneath(projection, Order.SPEEDUP)(x)) != is_kept
    assert errors[-1] < 0.05 if is_kept else errors[-1] > 2


@pytest.mark.usefixtures("compiled")
def test_a_model_may_call_a_projection_inside_a_compiled_function():
    module = build("llama", mx.float32)
    mlp = module.layers[0].mlp
    function = mx.compile(partial(type(mlp).__call__, mlp))
    intercept(mlp, lambda original, x: function(x), Order.MODEL)
    assert probe_model(module, "compiled", mx.float32).tier == "paged"


def test_large_logits_may_differ_in_their_last_bit():
    expected = (mx.random.normal((3, 64), key=mx.random.key(0)) * 4 - 100).astype(BF16)
    assert logits_error(expected + 0.5, expected, BF16) == 0
    assert logits_error(expected + 2, expected, BF16) > 0.2


@pytest.mark.parametrize("vocab_size", [16, 17, 128, 50_000])
def test_dummy_tokens_are_distinct_and_spread_over_the_vocabulary(vocab_size):
    token_ids = dummy_token_ids(nn.Sequential(nn.Embedding(vocab_size, 8), nn.Embedding(2, 8)))
    assert len(set(token_ids)) == len(TOKEN_IDS)
    assert min(vocab_size / 2, 10_000) < max(token_ids) < vocab_size


def test_every_run_at_load_stays_within_a_vocabulary_of_16():
    module, seen = build("qwen3_5", mx.float32, vocab_size=16), set()

    def embed(original, token_ids):
        seen.update(token_ids.flatten().tolist())
        return original(token_ids)

    (embedding,) = (inner for inner in module.modules() if isinstance(inner, nn.Embedding))
    intercept(embedding, embed, Order.MODEL)
    model = probe_model(module, "small", mx.float32)
    for check in (enable_prompt_embeds, speed_up_if_exact, enable_rewinding):
        check(model)
    assert model.tier == "paged" and max(seen) == 15
