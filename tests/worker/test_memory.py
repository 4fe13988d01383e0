"""Memory over a server's life, through the real engine."""

import gc
import io
import json
import logging
import random
import re
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest
from vllm import EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError

from metal_plugin.arrays import weight_bytes
from metal_plugin.kernels import jobs, prefill
from metal_plugin.loader import ModelLoader
from metal_plugin.memory import device, pressure
from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.parallel.shard import Shard
from tests.support import scenarios
from tests.support.backends import BACKENDS
from tests.support.engine import DEFAULTS, engine, prompt
from tests.support.real_shapes import MODELS


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm.metal_plugin"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("vllm.metal_plugin"), "propagate", False)
    return caplog


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "level"), [("qwen3_5", 1), ("qwen3_5", 2), ("gemma4", 1), ("deepseek_v3", 2)]
)
def test_sleep_releases_the_memory_and_waking_restores_the_answers(
    checkpoint, name, level, backend
):
    options = scenarios.OPTIONS | {"enable_sleep_mode": True, "record": False}
    gc.collect()
    idle = mx.get_active_memory()
    with engine(checkpoint(name), backend, **options) as running:

        def answers():
            outputs = running.generate([prompt(0, 150), prompt(1, 5)], max_tokens=8)
            return [output.outputs[0].token_ids for output in outputs]

        before = answers()
        running.llm.sleep(level)
        assert mx.get_active_memory() - idle < running.worker.plan.weights / 10
        assert mx.get_cache_memory() == 0
        if level == 2:
            running.llm.wake_up(["weights"])
            running.llm.collective_rpc("reload_weights")
            running.llm.wake_up(["kv_cache"])
        else:
            running.llm.wake_up()
        assert answers() == before


@pytest.mark.parametrize("backend", BACKENDS)
def test_nothing_is_retained_from_step_to_step(checkpoint, backend):
    folder = checkpoint(
        "qwen3_5", num_hidden_layers=2, full_attention_interval=2, max_position_embeddings=4096
    )
    options = {"record": False, "max_model_len": 4096, "enable_prefix_caching": False}
    params = SamplingParams(max_tokens=2100, ignore_eos=True, repetition_penalty=1.1, logprobs=1)
    with engine(folder, backend, **options) as running:
        llm_engine, seen = running.llm.llm_engine, []
        llm_engine.add_request("0", {"prompt_token_ids": prompt(0, 5)}, params)
        for step in range(1, 2001):
            llm_engine.step()
            if step in (100, 2000):
                mx.synchronize()
                tables = jobs._partitioned.cache_info()
                jobs._partitioned.cache_clear()
                gc.collect()
                arrays = {
                    id(x): x
                    for holder in gc.get_objects()
                    for x in gc.get_referents(holder)
                    if type(x) is mx.array
                }
                graph = io.StringIO()
                mx.export_to_dot(graph, list(arrays.values()))
                seen.append((len(arrays), graph.getvalue().count("->"), mx.get_active_memory()))
                del arrays
        llm_engine.abort_request(["0"])
    (arrays, edges, active), (later_arrays, later_edges, later_active) = seen
    assert later_arrays <= arrays
    assert later_edges == edges
    if backend != "portable":  # The table of jobs is built anew only at a new block or partition.
        assert 0 < tables.misses < 190 and tables.hits > 1500
    assert later_active - active < 2**20  # The portable storage holds one layer's context.


def test_peak_memory_grows_no_faster_than_the_context(checkpoint):
    shape = {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 32768}
    with engine(checkpoint("llama", **shape), record=False, max_model_len=None) as running:
        peaks = []
        for length in (3000, 30_000):
            mx.synchronize()
            mx.reset_peak_memory()
            before = mx.get_active_memory()
            running.generate([prompt(length, length)], max_tokens=2)
            peaks.append(mx.get_peak_memory() - before)
        assert peaks[1] <= 10 * peaks[0]
        assert peaks[1] <= running.worker.plan.activations


def peak_beyond_idle(action):
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    action()
    mx.synchronize()
    return mx.get_peak_memory() - before


@pytest.mark.parametrize("top_p", [0.5, 0.95])
def test_64_streams_of_top_p_stay_within_the_plan(checkpoint, record_property, top_p):
    folder = checkpoint("llama", vocab_size=150_000, num_hidden_layers=1)
    params = SamplingParams(top_p=top_p, repetition_penalty=1.1, max_tokens=3, ignore_eos=True)
    with engine(folder, BACKENDS[-1], record=False, max_num_seqs=64) as running:
        prompts = [prompt(seed, 2) for seed in range(64)]
        peak = peak_beyond_idle(lambda: running.generate(prompts, params))
        record_property("MiB, peak and plan", (peak >> 20, running.worker.plan.activations >> 20))
        assert 64 * 4 * 150_000 * 8 < peak <= running.worker.plan.activations


@pytest.mark.parametrize("backend", BACKENDS)
def test_16_requests_on_one_cached_prefix_stay_within_the_plan(
    checkpoint, monkeypatch, record_property, backend
):
    """A context takes 32 MiB in one layer, so 16 copies at once would be 512 MiB."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    folder = checkpoint("llama", num_hidden_layers=1, max_position_embeddings=4200, **heads)
    monkeypatch.setattr(prefill, "MAX_SCORES", 2**21)  # Otherwise the room for scores would do.
    options = {"max_model_len": 4200, "max_num_batched_tokens": 256}
    with engine(folder, backend, record=False, **options) as running:
        prefix = prompt(0, 4096)
        running.generate([[*prefix, 5]], max_tokens=1)
        prompts, outputs = [prefix + prompt(seed, 12) for seed in range(1, 17)], []
        peak = peak_beyond_idle(lambda: outputs.extend(running.generate(prompts, max_tokens=1)))
        assert {output.num_cached_tokens for output in outputs} == {4096}
        record_property("MiB, peak and plan", (peak >> 20, running.worker.plan.activations >> 20))
        assert peak <= running.worker.plan.activations < 2**28


def test_the_plan_sets_what_the_user_left_open(checkpoint):
    with engine(checkpoint("llama"), max_num_seqs=None, max_num_batched_tokens=None) as running:
        scheduler = running.core.scheduler
        assert (scheduler.max_num_running_reqs, scheduler.max_num_scheduled_tokens) == (64, 2048)
    with engine(checkpoint("llama"), max_num_seqs=None, max_num_active_seqs=100) as running:
        assert running.core.scheduler.max_num_running_reqs == 100
    with engine(checkpoint("llama"), max_num_seqs=256, max_num_batched_tokens=8192) as running:
        scheduler = running.core.scheduler
        assert (scheduler.max_num_running_reqs, scheduler.max_num_scheduled_tokens) == (256, 8192)


def test_a_model_that_cannot_fit_is_refused_from_its_config(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["Kimi-K2"][0]))
    monkeypatch.setattr("metal_plugin.platform.config.read_device", lambda: device.typical_mac(64))
    with pytest.raises(ValueError, match=r"take 53\d\.\d+ GiB, and a 64 GB Mac can use 48"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()


def test_wiring_can_be_turned_off_and_may_fail(checkpoint, monkeypatch, log):
    def refuse(limit):
        raise ValueError("larger than the maximum working set")

    monkeypatch.setattr(mx, "set_wired_limit", refuse)
    with engine(checkpoint("llama"), additional_config={"wire_memory": False}) as running:
        assert running.worker.memory_stats()["wired"] == 0
    assert "Could not wire" not in log.text
    with engine(checkpoint("llama")) as running:
        running.check([prompt(0, 5)])
        assert running.worker.memory_stats()["wired"] == 0
    assert "Could not wire" in log.text


def test_memory_pressure_is_logged_once_for_each_spell(monkeypatch, log):
    monkeypatch.setattr(pressure, "macos_pressure_level", lambda: 1)
    warned = False
    for available in (50, 4, 3, 7, 4, 20, 4):
        system = SimpleNamespace(total=100, available=available)
        monkeypatch.setattr(psutil, "virtual_memory", lambda system=system: system)
        warned = pressure.check_pressure(warned, 2**30)
    assert log.text.count("Close other apps") == 2


def test_a_capture_goes_to_the_profiler_folder(checkpoint, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(mx.metal, "start_capture", calls.append)
    monkeypatch.setattr(mx.metal, "stop_capture", lambda: calls.append("stop"))
    with engine(checkpoint("llama")) as running:
        running.worker.vllm_config.profiler_config.torch_profiler_dir = str(tmp_path / "new")
        running.llm.start_profile()
        running.llm.stop_profile()
    assert re.fullmatch(rf"{tmp_path}/new/metal-\d+\.gputrace", calls[0])
    assert calls[1:] == ["stop"]


EXTREMES = {
    "temperature": [0, 1e-30, 2],
    "top_k": [-1, 1, 127, 128, 2**63],
    "top_p": [1e-300, 0.5, 1 - 1e-12],
    "min_p": [1e-300, 1],
    "seed": [0, -(2**63), 2**64 - 1, 2**70],
    "repetition_penalty": [1e-300, 1e300],
    "frequency_penalty": [-2, 2],
    "logit_bias": [{0: float("nan")}, {127: 100}, {128: 1}, dict.fromkeys(range(128), -100)],
    "allowed_token_ids": [[5], [5, 5], [128], []],
    "stop_token_ids": [[5], list(range(128))],
    "min_tokens": [3],
    "logprobs": [0, 20, -1, 128, 129],
    "logprob_token_ids": [[], [3, 3], [128]],
    "prompt_logprobs": [0, -1, 129],
    "prompt_logprob_start": [0, 1, 10**6],
    "prompt_logprob_token_ids": [[[1]], [[-1, 127]] * 2],
    "skip_reading_prefix_cache": [False],
    "n": [2],
}


def test_no_request_kills_the_engine(checkpoint):
    rng, served = random.Random(0), 0
    with engine(checkpoint("qwen3_5"), max_logprobs=-1, **scenarios.OPTIONS) as running:
        for _ in range(300):
            options = {k: rng.choice(v) for k, v in EXTREMES.items() if rng.random() < 0.15}
            tokens = rng.choice([[5], [5, 6], [5, 6, 7], [], [128], prompt(0, 70)])
            try:
                params = SamplingParams(max_tokens=3, **options)
                running.llm.enqueue([{"prompt_token_ids": tokens}], params, use_tqdm=False)
            except (VLLMValidationError, ValueError):
                continue
            served += 1
        assert len(running.llm.wait_for_completion(use_tqdm=False)) == served > 80
        running.check([prompt(0, 70)])


def test_loading_never_holds_the_weights_twice(checkpoint):
    """Neither in garbage that is yet to be collected, nor in MLX's cache of free buffers."""
    folder = checkpoint("qwen3", hidden_size=256, intermediate_size=1024, num_hidden_layers=8)
    config = EngineArgs(str(folder), **DEFAULTS).create_engine_config()
    gc.collect()
    mx.clear_cache()
    mx.reset_peak_memory()
    before, limit = mx.get_active_memory(), mx.set_cache_limit(2**32)
    gc.disable()
    try:
        model = ModelLoader(config).load(open_checkpoint(folder), device.read_device(), Shard())
        held = mx.get_peak_memory() + mx.get_cache_memory() - before
    finally:
        gc.enable()
        mx.set_cache_limit(limit)
    assert held < 1.25 * weight_bytes(model.module)
