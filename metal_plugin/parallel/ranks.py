"""The processes that serve one model. vLLM's gloo group controls, and MLX's carries the data."""

import copyreg
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import mlx.core as mx
import torch.distributed as dist
from vllm.config import ParallelConfig
from vllm.distributed.parallel_state import init_distributed_environment
from vllm.distributed.utils import create_tcp_store
from vllm.utils.network_utils import get_ip

from metal_plugin.parallel.links import LOOPBACK, connect, interface_of
from metal_plugin.parallel.watch import watch_ranks

T = TypeVar("T")
_JOIN_SECONDS = 300
_PATIENCE = timedelta(days=1)  # with a rank that is alive, and may be downloading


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


def join(config: ParallelConfig, rank: int, local_rank: int, init_method: str) -> Ranks:
    if (size := config.world_size) == 1:
        return ALONE
    if config.nnodes_within_dp == 1:
        address, store = LOOPBACK, dist.FileStore(init_method.removeprefix("file://"), size)
    else:
        address, store = get_ip(), _meet(config, rank)
    # gloo would listen on whatever address the host's name has.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_of(address))
    dist.init_process_group("gloo", store=store, world_size=size, rank=rank, timeout=_PATIENCE)
    if config.nnodes_within_dp > 1:  # vLLM builds its queues between machines from this.
        init_distributed_environment(size, rank, init_method, local_rank, "gloo")
    return Ranks(rank, size, connect(rank, address, Ranks(rank, size).gather))


def _meet(config: ParallelConfig, rank: int) -> dist.Store:
    seconds = config.distributed_timeout_seconds or _JOIN_SECONDS
    host, port, timeout = config.master_addr, config.master_port, timedelta(seconds=seconds)
    names = [
        f"rank {r} (--node-rank {r // config.local_world_size})" for r in range(config.world_size)
    ]
    advice = (
        f"within {seconds} s. Start every node with the same --master-addr {host} and "
        f"--master-port {port}, and check the cable and the firewall. "
        "--distributed-timeout-seconds sets the wait."
    )
    try:
        listener = None if rank else socket.create_server((host, port))
    except OSError as error:
        raise ValueError(
            f"Cannot listen on --master-addr {host} and --master-port {port}: {error.strerror}. "
            "Give an address of the machine with --node-rank 0, and a port that is free there."
        ) from None
    try:
        options = {"is_master": not rank, "wait_for_workers": False, "timeout": timeout}
        store = create_tcp_store(host, port, listener, **options)
        store.set(names[rank], "")
        with suppress(dist.DistStoreError):
            store.wait(names)
        missing = [name for name in names if not store.check([name])]
    except dist.DistError:
        missing = names[:1]
    if missing:
        raise TimeoutError(f"{' and '.join(missing)} did not join {advice}")
    watch_ranks(store.clone(), names, rank)
    store.set_timeout(_PATIENCE)
    return store
