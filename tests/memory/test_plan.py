import functools
import json
import re
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from vllm import EngineArgs
from vllm.v1.core.kv_cache_planning import get_kv_cache_configs

from metal_plugin.arrays import weight_bytes
from metal_plugin.backend import Backend
from metal_plugin.cache import specs
from metal_plugin.cache.defaults import fit_block_size
from metal_plugin.cache.needs import memory_needs
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.memory.device import GIB, Device, typical_mac
from metal_plugin.memory.plan import AGENT_CONTEXT, Flags, plan_memory
from metal_plugin.models.sketch import sketch_module
from metal_plugin.models.tracing import trace_model
from metal_plugin.options import PLAN_ONLY
from metal_plugin.worker.planning import apply_plan, plan_warnings
from tests.support.real_shapes import MODELS

GB = 10**9
SIZES = (8, 16, 32, 48, 128, 512)


@functools.cache
def needs(name):
    config, _ = MODELS[name]
    text = config.get("text_config", config)
    module = sketch_module(config, mx.bfloat16)
    trace = trace_model(module)
    return memory_needs(
        trace.layers,
        weights=weight_bytes(module),
        max_context=text["max_position_embeddings"],
        step_token=128 * text["hidden_size"],
        num_logits=trace.num_logits,
        block_size={"Qwen3.5-27B": 832, "Qwen3.5-35B-A3B": 1088}.get(name, 64),
    )


def assert_sound(device, model, plan):
    assert plan.total <= device.working_set
    assert model.cache(plan.context, plan.step) <= plan.pool
    assert plan.activations >= model.activations(plan.step, plan.concurrency, plan.context)
    assert plan.step >= plan.concurrency >= 1


@pytest.mark.parametrize("name", MODELS)
def test_a_config_alone_gives_the_published_size(name):
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    assert needs.__wrapped__(name).weights == pytest.approx(
        MODELS[name][1] * GB * 4.5 / 8, rel=0.03
    )
    assert mx.get_peak_memory() - before < 2**24


@pytest.mark.parametrize(
    ("stored", "bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}, 4.5),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8.5),
    ],
)
def test_converted_formats_are_sized_by_their_own_bits(stored, bits):
    config = {key: value for key, value in MODELS["Qwen3-4B"][0].items() if key != "quantization"}
    module = sketch_module(config | {"quantization_config": stored}, mx.bfloat16)
    assert weight_bytes(module) == pytest.approx(4 * GB * bits / 8, rel=0.03)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("Qwen3-4B", 8),
        ("Qwen3.5-27B", 32),
        ("Gemma 4 31B", 32),
        ("Gemma 4 31B", 128),
        ("gpt-oss-20b", 32),
    ],
)
@pytest.mark.parametrize("speculation", [None, {"method": "ngram", "num_speculative_tokens": 3}])
def test_vllm_finds_room_for_the_planned_context(tmp_path, name, size, speculation):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[name][0]))
    options = {
        "additional_config": {PLAN_ONLY: True},
        "speculative_config": speculation and dict(speculation),
    }
    config = EngineArgs(str(tmp_path), **options).create_engine_config()
    config.cache_config.kv_cache_layout = specs.LAYOUT
    trace = trace_model(sketch_module(MODELS[name][0], mx.bfloat16))
    fit_block_size(trace.layers, config)
    shape = MemoryProfile(
        trace.layers, needs(name).weights, trace.num_logits, needs(name).step_token
    )
    plan, offered = apply_plan(shape, Backend.METAL, typical_mac(size), config)
    layers, groups = (
        specs.layer_configs(trace.layers, config),
        specs.cache_groups(trace.layers, config),
    )
    (allocated,) = get_kv_cache_configs(config, [layers], [offered], groups)
    assert allocated.kv_cache_tensors[0].size == plan.pool
    assert config.model_config.max_model_len >= plan.context >= 4096
    scheduler = config.scheduler_config
    assert (scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens) == plan.step
    assert plan.step <= 2048


# The least context for each of SIZES, in thousands of tokens. None is a refusal.
TABLE = {
    "Qwen3-4B": (10, 32, 100, 131, 262, 262),
    "Qwen3.5-27B": (None, None, 32, 131, 262, 262),
    "Gemma 4 31B": (None, None, 30, 100, 262, 262),
    "gpt-oss-20b": (None, None, 131, 131, 131, 131),
    "Qwen3.5-35B-A3B": (None, None, 32, 262, 262, 262),
    "Kimi-K2": (None,) * 6,
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", MODELS)
def test_every_mac_with_no_flags(name, size):
    device, least = typical_mac(size), TABLE[name][SIZES.index(size)]
    if least is None:
        with pytest.raises(ValueError, match="does not fit"):
            plan_memory(device, needs(name), Flags())
        return
    plan = plan_memory(device, needs(name), Flags())
    assert_sound(device, needs(name), plan)
    assert plan.context >= 1000 * least
    assert plan.total <= 0.9 * device.free or plan.context < 1.01 * AGENT_CONTEXT


@pytest.mark.parametrize("size", [128, 512])
def test_a_small_model_leaves_most_of_the_machine(size):
    assert plan_memory(typical_mac(size), needs("Qwen3-4B"), Flags()).total < 0.4 * size * GIB


@pytest.mark.parametrize("free", [26 * GB, 18 * GB])
def test_a_hybrid_that_nearly_fills_the_working_set_starts(free):
    device = Device("M4", free, int(26.8 * GB), 16 * GB)
    model = replace(needs("Qwen3.5-27B"), weights=int(19.7 * GB))
    plan = plan_memory(device, model, Flags())
    assert_sound(device, model, plan)
    assert plan.context >= AGENT_CONTEXT


def test_gemma_in_16_bits_starts_on_128_gb_and_takes_its_whole_context_if_asked():
    model = replace(needs("Gemma 4 31B"), weights=62 * GB)
    for flags in (Flags(), Flags(context=262144)):
        plan = plan_memory(typical_mac(128), model, flags)
        assert_sound(typical_mac(128), model, plan)
        assert plan.context >= (flags.context or 131072)


@pytest.mark.parametrize("name", ["Qwen3-4B", "Qwen3.5-27B", "gpt-oss-20b"])
def test_a_busy_mac_is_planned_within_what_is_free(name):
    device = Device("M4 Pro", int(23.2 * GB), int(37.4 * GB), 28 * GB)
    assert plan_memory(device, needs(name), Flags()).total <= 23.2 * GB


@pytest.mark.parametrize(
    ("field", "flag", "value"),
    [
        ("pool", "--kv-cache-memory-bytes", 16 * GIB),
        ("context", "--max-model-len", 262144),
        ("step", "--max-num-batched-tokens", 65536),
        ("concurrency", "--max-num-seqs", 4096),
    ],
)
def test_a_flag_that_is_too_large_is_refused_with_the_largest_that_fits(field, flag, value):
    device, model = typical_mac(16), needs("Qwen3-4B")
    with pytest.raises(ValueError, match=f"{flag} {value} does not fit") as refusal:
        plan_memory(device, model, Flags(**{field: value}))
    advice = int(re.search(r"fits is (\d+)", str(refusal.value))[1])
    plan = plan_memory(device, model, Flags(**{field: advice}))
    assert getattr(plan, field) == advice
    assert_sound(device, model, plan)
    with pytest.raises(ValueError, match=flag):
        plan_memory(device, model, Flags(**{field: advice + 1}))


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.5-35B-A3B"])
@pytest.mark.parametrize("size", [32, 36])
@pytest.mark.parametrize("free", [0, 0.45])
def test_an_agent_is_served_however_little_is_free(name, size, free):
    device = replace(typical_mac(size), free=int(free * size * GIB))
    plan = plan_memory(device, needs(name), Flags())
    assert_sound(device, needs(name), plan)
    assert plan.context >= AGENT_CONTEXT and plan.step >= 512 and plan.concurrency >= 2
    assert "swapped out" in plan_warnings(plan, device)[0]


@pytest.mark.parametrize(("weights", "size"), [(16.1, 24), (15.6, 24), (23, 32), (100, 128)])
def test_a_refusal_names_a_wired_limit_with_which_the_model_fits(weights, size):
    device, model = typical_mac(size), replace(needs("Qwen3.5-27B"), weights=int(weights * GIB))
    with pytest.raises(ValueError, match="does not fit") as refusal:
        plan_memory(device, model, Flags())
    limit = int(re.search(r"iogpu.wired_limit_mb=(\d+)$", str(refusal.value))[1]) * 2**20
    assert limit <= (size - 4) * GIB
    device = replace(device, working_set=limit)
    assert_sound(device, model, plan_memory(device, model, Flags()))


def test_no_wired_limit_is_named_that_would_starve_macos():
    with pytest.raises(ValueError, match=r"lower-bit quantization\.$"):
        plan_memory(typical_mac(16), needs("Qwen3.5-27B"), Flags())


@pytest.mark.parametrize("size", [16, 128])
def test_utilization_is_a_share_of_the_working_set(size):
    device = typical_mac(size)
    total = plan_memory(device, needs("Qwen3-4B"), Flags(utilization=0.5)).total
    assert total == pytest.approx(device.working_set / 2, rel=1e-6)
    with pytest.raises(ValueError, match="Raise --gpu-memory-utilization"):
        plan_memory(device, needs("Qwen3-4B"), Flags(utilization=0.01))


def test_random_flags_are_honoured_within_the_working_set_or_refused():
    rng, planned = np.random.default_rng(0), 0
    for _ in range(400):
        device = typical_mac(int(rng.choice(SIZES)))
        device = replace(device, free=int(device.free * rng.uniform(0.2, 1)))
        model = needs(str(rng.choice(list(MODELS)[:4])))
        values = {
            "utilization": float(rng.uniform(0.3, 1)),
            "pool": int(rng.uniform(8, 30) * GIB),
            "context": int(rng.integers(100, 60_000)),
            "concurrency": int(rng.integers(1, 128)),
            "step": int(rng.integers(128, 4096)),
        }
        given = {name: value for name, value in values.items() if rng.random() < 0.3}
        try:
            plan = plan_memory(device, model, Flags(**given))
        except ValueError as error:
            assert "fit" in str(error)
            continue
        planned += 1
        assert_sound(device, model, plan)
        given.pop("utilization", None)
        assert {name: getattr(plan, name) for name in given} == given
    assert planned > 150
