"""Idle release in the worker: what is freed, what waking leaves out, and when it is refused."""

import io
import os
import shutil
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from metal_plugin.features.interface import Speculator
from metal_plugin.memory.claims import MemoryClaim
from metal_plugin.memory.device import GIB, Device
from metal_plugin.memory.plan import Plan
from metal_plugin.models.comparison import DummyRun, Reference
from metal_plugin.worker.idle import shortfall
from tests.lora.adapters import save_mlx
from tests.pooling import support as pooling
from tests.speech import test_whisper, tiny_whisper
from tests.support import block_drafters, drafts, pictures, scenarios
from tests.support.backends import BACKENDS
from tests.support.engine import engine, prompt

PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=5, ignore_eos=True)
# Every trace, probe, check and timing at load goes through one of these.
REPEATS = (
    *("models.probe.trace_model", "models.fusing._fusable_groups", "worker.worker.step_times"),
    *("worker.worker.tune", "worker.worker.checked_backend", "worker.worker.check_pool"),
    "features.spec_decode.folding.check_delta_layer",
)


@pytest.fixture(autouse=True)
def uncompiled():
    mx.disable_compile()  # On a CPU each fused kernel costs a call of the C++ compiler.
    yield
    mx.enable_compile()


def release(running):
    """Make the calls that the server does."""
    running.core.pause_scheduler("keep", clear_cache=True, reset_connector=False)
    running.worker.release_memory()
    running.core.resume_scheduler()


def held(worker):
    stats = worker.memory_stats()
    return stats["active"] + stats["cached"] - worker._foreign_bytes


def assert_wakes_the_same(running, answer):
    expected, layers, worker = answer(), running.runner.loaded.layers, running.worker
    release(running)
    # All of a tiny model's weights can be under 1% of its plan.
    assert held(worker) < min(0.01 * worker.plan.total, 0.1 * worker.plan.weights)
    mx.export_to_dot(graph := io.StringIO(), mx.random.state[0])
    assert "RandomBits" not in graph.getvalue()
    with ExitStack() as stack:
        spies = [stack.enter_context(mock.patch(f"metal_plugin.{name}")) for name in REPEATS]
        for kind in (DummyRun, Reference):
            spies.append(stack.enter_context(mock.patch.object(kind, "__init__")))
        assert worker.reserve_memory() is None
        worker.restore_memory()
    assert not [spy for spy in spies if spy.called]
    assert running.runner.loaded.layers == layers and answer() == expected


def logprobs(running, inputs=None, **options):
    inputs = inputs or {"prompt_token_ids": prompt(0, 21)}
    (output,) = running.llm.generate(inputs, PARAMS, use_tqdm=False, **options)
    return [{token: x.logprob for token, x in top.items()} for top in output.outputs[0].logprobs]


def test_a_quantized_model_with_an_adapter(checkpoint, tmp_path):
    folder = checkpoint("llama", quantized={"group_size": 32, "bits": 4})
    save_mlx(checkpoint("llama"), tmp_path / "adapter", 0)
    adapter = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    with engine(folder, record=False, enable_lora=True, enable_prompt_embeds=True) as running:

        def answer():
            plain, adapted = logprobs(running), logprobs(running, lora_request=adapter)
            assert plain != adapted
            return plain, adapted

        assert_wakes_the_same(running, answer)
        release(running)
        before = held(running.worker)
        running.worker.add_lora(LoRARequest("another", 2, adapter.lora_path))
        assert held(running.worker) <= before


def test_a_model_with_images(tmp_path):
    pictures.save(tmp_path, "qwen3_5")
    text = f"{pictures.words(0, 5)} {pictures.QWEN_MARK} {pictures.words(1, 5)}"
    inputs = {"prompt": text, "multi_modal_data": {"image": [pictures.picture("red")]}}
    options = {"skip_tokenizer_init": False, "max_model_len": 1024, "mm_processor_cache_gb": 0}
    with engine(tmp_path, record=False, **options) as running:
        assert_wakes_the_same(running, lambda: logprobs(running, inputs))


@pytest.mark.slow
def test_an_encoder(tmp_path):
    pooling.save(tmp_path, "BertModel")
    with pooling.pooling_engine(tmp_path, runner="pooling") as running:
        assert_wakes_the_same(
            running, lambda: [x.tolist() for x in pooling.pooled(running, "embed")]
        )


@pytest.mark.slow
def test_a_speech_model(tmp_path):
    theirs, requests = tiny_whisper.save(tmp_path), [test_whisper.request(0, 4)]
    options = test_whisper.OPTIONS | {"mm_processor_cache_gb": 0}
    with engine(tmp_path, record=False, **options) as running:
        assert_wakes_the_same(running, lambda: test_whisper.error(running, theirs, requests))


@pytest.mark.parametrize(
    ("name", "kind", "backend"),
    [
        ("qwen3_5", "dflash2", BACKENDS[-1]),
        pytest.param("qwen3_5_moe", "draft_model", BACKENDS[-1], marks=pytest.mark.slow),
        pytest.param("mamba2", "draft_model", BACKENDS[0], marks=pytest.mark.slow),
    ],
)
def test_a_hybrid_with_a_drafter(checkpoint, tmp_path, name, kind, backend):
    if kind == "draft_model":
        options = drafts.options(
            kind, shutil.copytree(checkpoint(name), tmp_path, dirs_exist_ok=True)
        )
    else:
        block_drafters.save(tmp_path, block_drafters.config(kind, name))
        options = block_drafters.options(kind, tmp_path)
    with engine(checkpoint(name), backend, False, **scenarios.OPTIONS | options) as running:

        def answer():
            with drafts.eager(running) as made:
                result = logprobs(running)
            speculator = running.feature(Speculator)
            assert made
            return result, made, speculator._pacer, speculator._odds, speculator.copier.odds

        assert_wakes_the_same(running, answer)
        release(running)
        os.utime(tmp_path / "model.safetensors", (0, 0))
        assert running.worker.reserve_memory()[0] == "model_files_changed"


def test_claims_wiring_changed_files_and_manual_sleep(checkpoint, tmp_path, monkeypatch):
    limits, folder = [], shutil.copytree(checkpoint("llama"), tmp_path / "model")
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    with engine(folder, enable_sleep_mode=True) as running:
        worker, other = running.worker, MemoryClaim("another engine")

        def claimed():
            return other.beside_others(Device("", 0, 0, 0)).claimed

        release(running)
        assert limits == [worker.plan.total, 0] and worker.memory_stats()["wired"] == claimed() == 0
        assert worker.probe_forward() is None and not running.core.is_sleeping()

        other.publish(worker._device_facts.working_set, is_allocated=False)
        code, message = worker.reserve_memory()
        other.withdraw()
        assert code == "insufficient_memory" and "no longer fits" in message and not claimed()

        with monkeypatch.context() as patch:
            crowded = replace(worker._device_facts, free=0)
            patch.setattr("metal_plugin.worker.worker.worker_device", lambda _: crowded)
            patch.setattr(worker.cache_config, "kv_cache_memory_bytes", None)
            patch.setattr(worker.cache_config, "num_gpu_blocks_override", None)
            patch.setattr(worker.cache_config, "gpu_memory_utilization", None)
            patch.setattr("metal_plugin.worker.idle.JUST_RELEASED_SECONDS", 0)
            assert "0.00 GiB is free" in worker.reserve_memory()[1]
            patch.setattr("metal_plugin.worker.idle.JUST_RELEASED_SECONDS", 1000)
            assert worker.reserve_memory() is None
        release(running)

        (file := folder / "model.safetensors").rename(tmp_path / "kept")
        assert worker.reserve_memory()[0] == "model_files_changed"
        shutil.copy(tmp_path / "kept", file)
        assert "model.safetensors" in worker.reserve_memory()[1]
        (tmp_path / "kept").replace(file)

        assert worker.reserve_memory() is None and claimed() == worker.plan.total
        running.check([prompt(0, 20)])  # The step comes before `restore_memory`.
        assert limits[2:] == [worker.plan.total] and not worker.is_released()

        release(running)
        running.llm.sleep()
        assert worker.reserve_memory() is None
        worker.restore_memory()
        assert running.runner.loaded is None and worker.probe_forward() and not claimed()
        running.llm.wake_up()
        running.check([prompt(0, 20)])
        assert limits[3:] == [0, worker.plan.total] and claimed() == worker.plan.total


@pytest.mark.parametrize(
    ("at_start", "now", "pool_flag", "reason"),
    [
        ({}, {"free": 10 * GIB, "claimed": 14 * GIB}, None, None),
        ({}, {"free": 9 * GIB}, None, "9.00 GiB is free"),
        ({}, {"free": 9 * GIB}, GIB, None),
        ({"free": 8 * GIB}, {"free": 7 * GIB}, None, None),  # The smallest plan starts anyway.
        ({}, {"claimed": 15 * GIB}, GIB, "have left 9.00 GiB"),
        ({"claimed": 15 * GIB}, {"claimed": 15 * GIB}, GIB, None),
    ],
)
def test_whether_a_plan_still_fits(at_start, now, pool_flag, reason):
    mac, plan = Device("Mac", 20 * GIB, 24 * GIB, GIB), Plan(6 * GIB, GIB, 3 * GIB, 1, 1, 1)
    flags = SimpleNamespace(
        gpu_memory_utilization=None, kv_cache_memory_bytes=pool_flag, num_gpu_blocks_override=None
    )
    found = shortfall(plan, replace(mac, **at_start), replace(mac, **now), flags)
    assert reason in found if reason else found is None
