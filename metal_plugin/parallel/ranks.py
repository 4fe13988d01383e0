"""The processes that serve one model. A gloo group carries control, and MLX's group the tensors."""

import copyreg
import os
import pickle
import tempfile
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

import mlx.core as mx
import torch.distributed as dist
from vllm.config import ParallelConfig, VllmConfig
from vllm.distributed.parallel_state import init_distributed_environment
from vllm.utils.network_utils import get_ip

from metal_plugin import upstream
from metal_plugin.interception import function_replaced
from metal_plugin.network import LOOPBACK
from metal_plugin.options import REPLICAS
from metal_plugin.parallel.links import connect
from metal_plugin.parallel.watch import PATIENCE, meet

T = TypeVar("T")


def _dtype(name: str) -> mx.Dtype:
    return getattr(mx, name)


# The ranks exchange their cache layers, which hold MLX's types, and MLX cannot pickle those.
copyreg.pickle(mx.Dtype, lambda dtype: (_dtype, (str(dtype).rpartition(".")[2],)))


@dataclass(frozen=True)
class Ranks:
    """This process's place among the workers that compute one model together."""

    rank: int = 0
    size: int = 1
    group: mx.distributed.Group | None = None

    def gather(self, value: T) -> list[T]:
        """Wait for all the ranks, and return the `value` of each."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def largest(self, value: float) -> float:
        return max(self.gather(value))


ALONE = Ranks()


@dataclass(frozen=True)
class Replicas(Ranks):
    """The data-parallel replicas. They compute nothing together, and share only a store."""

    store: dist.Store = field(kw_only=True)

    def gather(self, value: T) -> list[T]:
        """This works only once, since the store keeps the values."""
        self.store.set(f"value {self.rank}", pickle.dumps(value))
        return [pickle.loads(self.store.get(f"value {rank}")) for rank in range(self.size)]


def join_ranks(config: ParallelConfig, rank: int, local_rank: int, init_method: str) -> Ranks:
    """Meet the other tensor-parallel or pipeline-parallel workers, if there are any."""
    if (rank or config.data_parallel_index) and mx.default_device() == mx.cpu:
        # MLX builds its CPU kernels in TMPDIR, with no lock against another worker's build.
        folder = Path(tempfile.gettempdir(), f"mlx-{config.data_parallel_index}-{rank}")
        folder.mkdir(exist_ok=True)
        os.environ["TMPDIR"] = str(folder)
    if (size := config.world_size) == 1:
        return ALONE
    if config.nnodes_within_dp == 1:
        address, store = LOOPBACK, dist.FileStore(init_method.removeprefix("file://"), size)
    else:
        names = [f"rank {r} (--node-rank {r // config.local_world_size})" for r in range(size)]
        address, store = get_ip(), meet(config, config.master_addr, names, rank)
    with function_replaced(dist.distributed_c10d, "ProcessGroupGloo", partial(_gloo_at, address)):
        dist.init_process_group("gloo", store=store, world_size=size, rank=rank, timeout=PATIENCE)
        if config.nnodes_within_dp > 1:  # vLLM builds its queues between machines from this.
            init_distributed_environment(size, rank, init_method, local_rank, "gloo")
    return Ranks(rank, size, connect(rank, address, Ranks(rank, size).gather))


def join_replicas(vllm_config: VllmConfig, rank: int) -> Ranks:
    """Meet the replicas on other machines, if there are any and this is a replica's first rank.

    vLLM itself would wait for such a replica without a limit, and would not hear that it died.
    """
    config, count = vllm_config.parallel_config, vllm_config.additional_config.get(REPLICAS)
    if rank or not count:
        return ALONE
    index, names = config.data_parallel_index, [f"replica {index}" for index in range(count)]
    return Replicas(index, count, store=meet(config, config.data_parallel_master_ip, names, index))


def _gloo_at(
    address: str, store: dist.Store, rank: int, size: int, timeout: timedelta, **_: object
) -> dist.ProcessGroupGloo:
    """Make a gloo group on one address.

    torch lets only an interface be chosen, whose first address on a Mac is often an IPv6 one.
    """
    return dist.ProcessGroupGloo(store, rank, size, upstream.gloo_options(address, timeout))
