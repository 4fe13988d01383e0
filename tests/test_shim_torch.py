from unittest import mock

import mlx.core as mx
import pytest
import torch

import shim_torch


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.bool]
)
def test_round_trip(dtype):
    try:
        torch.ones(1, device=shim_torch.default_device())
    except RuntimeError:
        pytest.skip("some virtual Macs report MPS and cannot allocate on it")
    tensor = (torch.arange(12).reshape(3, 4) * 1.5).to(dtype).to(shim_torch.default_device()).T
    array = shim_torch.to_mlx(tensor)
    assert (array.dtype, array.tolist()) == (shim_torch.mlx_dtype(dtype), tensor.tolist())
    back = shim_torch.to_torch(array[::-1])
    assert (back.dtype, back.tolist()) == (
        shim_torch.torch_dtype(array.dtype),
        tensor.tolist()[::-1],
    )
    assert back.device.type == shim_torch.default_device().type


def test_to_mlx_keeps_its_own_copy():
    tensor = torch.ones(4, requires_grad=True)
    array = shim_torch.to_mlx(tensor)
    tensor.data.zero_()
    assert mx.sum(array).item() == 4


def test_the_device_is_mps_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert shim_torch.default_device() == torch.device("mps")


def test_vllm_shutdown_avoids_the_calls_that_crash_a_mac(monkeypatch):
    from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

    calls = []
    for name in ("empty_cache", "empty_host_cache"):
        monkeypatch.setattr(torch.accelerator, name, lambda: calls.append("crash"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: calls.append("mps"))
    shim_torch.guard_device_calls()
    cleanup_dist_env_and_memory()
    assert calls == ["mps"]


def test_an_engine_whose_workers_are_other_processes_avoids_them_too(monkeypatch):
    from vllm.distributed.parallel_state import cleanup_dist_env_and_memory
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    from metal_plugin.worker.executor import PlannedExecutor

    calls = []
    for name in ("empty_cache", "empty_host_cache"):
        monkeypatch.setattr(torch.accelerator, name, lambda name=name: calls.append(name))
    cleanup_dist_env_and_memory()
    assert calls == ["empty_cache", "empty_host_cache"]
    monkeypatch.setattr(MultiprocExecutor, "_init_executor", lambda _: None)  # It starts workers.
    PlannedExecutor(mock.Mock())
    cleanup_dist_env_and_memory()
    assert len(calls) == 2
