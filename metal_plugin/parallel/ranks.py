"""The processes that serve one model. vLLM's gloo group controls, and MLX's carries the data."""

import copyreg
import os
import pickle
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import mlx.core as mx
import torch.distributed as dist
from vllm.config import ParallelConfig
from vllm.distributed.parallel_state import init_distributed_environment
from vllm.utils.network_utils import get_ip

from metal_plugin.parallel.links import connect
from metal_plugin.parallel.watch import PATIENCE, meet

T = TypeVar("T")
_LOOPBACK = "127.0.0.1"


def _dtype(name: str) -> mx.Dtype:
    return getattr(mx, name)


copyreg.pickle(mx.Dtype, lambda dtype: (_dtype, (str(dtype).rpartition(".")[2],)))


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: Any = None  # MLX's

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`. Waits for all of them."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def largest(self, value: float) -> float:
        return max(self.gather(value))


ALONE = Ranks()


@dataclass(frozen=True)
class Replicas(Ranks):
    """They compute nothing together, so their group is only the store in which they met."""

    def gather(self, value: T) -> list[T]:
        """It can be called once."""
        self.group.set(f"value {self.rank}", pickle.dumps(value))
        return [pickle.loads(self.group.get(f"value {rank}")) for rank in range(self.size)]


def join(config: ParallelConfig, rank: int, local_rank: int, init_method: str) -> Ranks:
    if (rank or config.data_parallel_index) and mx.default_device() == mx.cpu:
        # MLX builds its CPU kernels there, with no lock against a worker that builds the same one.
        folder = Path(tempfile.gettempdir(), f"mlx-{config.data_parallel_index}-{rank}")
        folder.mkdir(exist_ok=True)
        os.environ["TMPDIR"] = str(folder)
    if (size := config.world_size) == 1:
        return ALONE
    if config.nnodes_within_dp == 1:
        address, store = _LOOPBACK, dist.FileStore(init_method.removeprefix("file://"), size)
    else:
        names = [f"rank {r} (--node-rank {r // config.local_world_size})" for r in range(size)]
        address, store = get_ip(), meet(config, config.master_addr, names, rank)
    with mock.patch.object(dist.distributed_c10d, "ProcessGroupGloo", partial(_gloo_at, address)):
        dist.init_process_group("gloo", store=store, world_size=size, rank=rank, timeout=PATIENCE)
        if config.nnodes_within_dp > 1:  # vLLM builds its queues between machines from this.
            init_distributed_environment(size, rank, init_method, local_rank, "gloo")
    return Ranks(rank, size, connect(rank, address, Ranks(rank, size).gather))


def join_replicas(config: ParallelConfig, count: int) -> Ranks:
    """vLLM neither waits for a replica on another machine with a limit, nor hears that it died."""
    index, names = config.data_parallel_index, [f"replica {index}" for index in range(count)]
    return Replicas(index, count, meet(config, config.data_parallel_master_ip, names, index))


def _gloo_at(address: str, store: Any, rank: int, size: int, timeout: Any, **_: Any) -> Any:
    """torch lets only an interface be chosen, whose first address on a Mac is often IPv6's."""
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)
