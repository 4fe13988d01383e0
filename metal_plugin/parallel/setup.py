"""What the parallel flags give to one worker: its part of the memory and of the model."""

from vllm.config import VllmConfig

from metal_plugin.memory.device import Device, read_device
from metal_plugin.options import WORKERS_HERE
from metal_plugin.parallel.pipeline import PipelineStage
from metal_plugin.parallel.ranks import Ranks
from metal_plugin.parallel.shard import Shard
from metal_plugin.parallel.tensor import TensorShard


def worker_device(vllm_config: VllmConfig) -> Device:
    """Return the device, with its memory divided among the workers on this machine."""
    return read_device().per_worker(num_local_workers(vllm_config))


def num_local_workers(vllm_config: VllmConfig) -> int:
    """Return how many workers this engine has on this machine, over all its replicas."""
    num_workers = vllm_config.parallel_config.local_world_size
    return vllm_config.additional_config.get(WORKERS_HERE, num_workers)


def choose_shard(ranks: Ranks, device: Device, vllm_config: VllmConfig) -> Shard:
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        return PipelineStage(ranks, device.working_set)
    return TensorShard(ranks) if ranks.size > 1 else Shard(ranks)
