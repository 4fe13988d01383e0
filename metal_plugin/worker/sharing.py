"""What the parallel flags make of a worker: its memory, its part of the model, and its step."""

from vllm.config import VllmConfig

from metal_plugin.memory.device import Device, read_device
from metal_plugin.options import REPLICAS, WORKERS_HERE
from metal_plugin.parallel.pipeline import Stage
from metal_plugin.parallel.ranks import ALONE, Ranks, join_replicas
from metal_plugin.parallel.share import Share
from metal_plugin.parallel.tensor import AgreedSampler, Slice
from metal_plugin.sampling.sampler import Sampler
from metal_plugin.tasks.speech.timestamps import TimestampSampler
from metal_plugin.tasks.speech.whisper import is_whisper
from metal_plugin.worker.runner import Runner
from metal_plugin.worker.stages import StageRunner


def other_replicas(rank: int, config: VllmConfig) -> Ranks:
    """Those that a replica's first rank must agree with and watch."""
    count = config.additional_config.get(REPLICAS)
    return join_replicas(config.parallel_config, count) if count and not rank else ALONE


def own_device(config: VllmConfig) -> Device:
    workers = config.additional_config.get(WORKERS_HERE, config.parallel_config.local_world_size)
    return read_device().divided(workers)


def choose_share(ranks: Ranks, device: Device, config: VllmConfig) -> Share:
    if config.parallel_config.pipeline_parallel_size > 1:
        return Stage(ranks, device.working_set)
    return Slice(ranks) if ranks.size > 1 else Share(ranks)


def choose_runner(share: Share, config: VllmConfig) -> tuple[type[Runner], Sampler]:
    if isinstance(share, Slice):
        return Runner, AgreedSampler(config, share.ranks.group)
    sampler = TimestampSampler if is_whisper(config.model_config) else Sampler
    return StageRunner if isinstance(share, Stage) else Runner, sampler(config)
