"""Dense models through the real engine, against mlx-lm."""

import socket

import mlx.core as mx
import pytest
import torch
from vllm import SamplingParams

from tests.support.backends import BACKENDS
from tests.support.engine import engine, prompt

DENSE = {
    "llama": {"head_dim": 64},
    "qwen2": {"hidden_size": 256},
    "qwen3": {"head_dim": 128},
    "mistral": {"head_dim": 16},  # too small for MLX's prefill kernel, so ours takes it
}


@pytest.mark.parametrize("asynchronous", [True, False], ids=["async", "sync"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model_type", DENSE)
def test_logits_match_mlx_lm(checkpoint, model_type, backend, asynchronous):
    with engine(
        checkpoint(model_type, **DENSE[model_type]),
        backend,
        async_scheduling=asynchronous,
        block_size=16,
        max_num_batched_tokens=96,
        max_model_len=320,
        num_gpu_blocks_override=22,
    ) as running:
        assert running.core.vllm_config.scheduler_config.async_scheduling == asynchronous
        running.check([prompt(0, 20)])
        running.check([prompt(length, length) for length in (1, 2, 8, 9, 15, 16, 17, 40)])

        # Chunks, and a context of two partitions.
        long = prompt(100, 290)
        running.steps.clear()
        running.check([long, prompt(101, 3)])
        assert max(step.total_num_scheduled_tokens for step in running.steps) == 96

        (hit,) = running.check([long[:100] + prompt(102, 5)])
        assert hit.num_cached_tokens == 96

        # The second request hits blocks that the first fills in the same step.
        shared = prompt(103, 48)
        running.steps.clear()
        _, hit = running.check([[*shared, 5, 6, 7], [*shared, 9]])
        assert hit.num_cached_tokens == 48
        assert len(running.steps[0].scheduled_new_reqs) == 2

        assert not running.num_preemptions
        running.check([prompt(110 + seed, 75) for seed in range(4)], max_tokens=24)
        assert running.num_preemptions


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("bfloat16", 0.08)])
def test_dtype_is_honoured(checkpoint, backend, dtype, tolerance):
    with engine(checkpoint("llama", head_dim=64), backend, dtype=dtype) as running:
        running.check([prompt(0, 30), prompt(1, 3)], tolerance=tolerance)
        assert {layer.layout.dtype for layer in running.model.layers} == {getattr(mx, dtype)}


def test_an_aborted_request_leaves_the_others_right_and_nothing_behind(checkpoint):
    with engine(checkpoint("llama"), max_num_batched_tokens=32) as running:
        llm_engine = running.llm.llm_engine
        params = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
        llm_engine.add_request("decoding", {"prompt_token_ids": prompt(0, 5)}, params)
        llm_engine.add_request("prefilling", {"prompt_token_ids": prompt(1, 300)}, params)
        for _ in range(4):
            llm_engine.step()
        assert len(running.runner.requests) == 2
        llm_engine.abort_request(["decoding", "prefilling"])
        running.check([prompt(1, 300)])
        for _ in range(2):
            llm_engine.step()
        assert not running.runner.requests


def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_after_preemption(checkpoint):
    def params(seed):
        return SamplingParams(seed=seed, top_p=0.95, max_tokens=40, ignore_eos=True)

    options = {"block_size": 16, "num_gpu_blocks_override": 13, "max_model_len": 128}
    with engine(checkpoint("llama"), enable_prefix_caching=False, **options) as running:
        seeds = [1, 2, 3, -(2**63)]
        alone = [running.generate([prompt(0, 30)], params(seed))[0] for seed in seeds]
        together = running.generate([prompt(0, 30)] * 4, [params(seed) for seed in seeds])
        unseeded = running.generate([prompt(0, 30)] * 2, params(None))
        assert running.num_preemptions
    tokens = [tuple(output.outputs[0].token_ids) for output in (*alone, *together, *unseeded)]
    assert tokens[:4] == tokens[4:8]
    assert len(set(tokens)) == 6


def test_one_worker_forms_no_group_and_looks_up_no_host(checkpoint, monkeypatch):
    looked_up = []
    for name in ("getaddrinfo", "gethostbyname", "gethostbyaddr", "getfqdn"):
        monkeypatch.setattr(socket, name, lambda *args, **kwargs: looked_up.append(args))
    with engine(checkpoint("llama")) as running:
        running.check([prompt(0, 5)])
        assert not torch.distributed.is_initialized()
    assert not looked_up


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_pool_follows_the_flag_and_is_wired_once(checkpoint, backend, monkeypatch):
    limits = []
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    with engine(checkpoint("llama"), backend, kv_cache_memory_bytes=2**23) as running:
        running.check([prompt(0, 5)])
        # 4 layers of 2 heads, each with a key and a value of 16 floats, in blocks of 64
        assert running.core.vllm_config.cache_config.num_gpu_blocks == 2**23 // (4 * 2 * 128 * 64)
    assert len(limits) == 1
    assert 2**23 < limits[0] == running.worker.plan.total
