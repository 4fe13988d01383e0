"""Forms MLX's group: JACCL if RDMA cables join every pair of ranks, and otherwise a TCP ring."""

import json
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Sequence
from ipaddress import ip_interface
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import mlx.core as mx
import psutil

from metal_plugin.log import logger

Cables = dict[str, str]  # The RDMA device of each Thunderbolt port, by the port's subnet.


class _Offer(NamedTuple):
    """How the other ranks can reach one rank."""

    host: str
    endpoint: str
    cables: Cables


def connect(rank: int, address: str, gather: Callable[[Any], list[Any]]) -> mx.distributed.Group:
    """Form the group. `gather` returns every rank's value of its argument."""
    with socket.create_server((address, 0)) as probe:
        endpoint = f"{address}:{probe.getsockname()[1]}"
        hosts, endpoints, cables = zip(*gather(_Offer(address, endpoint, _cables())), strict=True)
    devices = rdma_devices(cables) if len(set(hosts)) == len(hosts) else None
    backend = "jaccl" if devices else "ring"
    with NamedTemporaryFile("w") as file:
        json.dump(devices or [[endpoint] for endpoint in endpoints], file)
        file.flush()
        settings = {"MLX_IBV_DEVICES" if devices else "MLX_HOSTFILE": file.name}
        settings |= {"MLX_RANK": str(rank), "MLX_JACCL_COORDINATOR": endpoints[0]}
        gather(None)  # Wait until every rank has closed the socket that reserved its port.
        before = os.environ.copy()
        os.environ.update(settings)  # MLX takes these only from the environment.
        try:
            group = mx.distributed.init(strict=True, backend=backend)
        finally:
            for name in settings:
                del os.environ[name]
            os.environ.update({name: before[name] for name in settings.keys() & before})
    logger.info("Rank %d of %d joined MLX's %s group, at %s", rank, len(hosts), backend, endpoint)
    return group


def rdma_devices(cables: Sequence[Cables]) -> list[list[str | None]] | None:
    """Return the matrix whose [i][j] is rank i's device for rank j, or None if a cable is missing.

    The two ends of a cable are recognized by their common subnet.
    """
    matrix = [
        [
            None if i == j else mine.get(min(mine.keys() & other, default=""))
            for j, other in enumerate(cables)
        ]
        for i, mine in enumerate(cables)
    ]
    return matrix if all(row.count(None) == 1 for row in matrix) else None


def _cables() -> Cables:
    if not shutil.which("ibv_devices"):
        return {}
    devices = subprocess.run(["ibv_devices"], capture_output=True, text=True).stdout.split()
    return {
        str(ip_interface(f"{entry.address}/{entry.netmask}").network): f"rdma_{name}"
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if f"rdma_{name}" in devices and entry.family == socket.AF_INET
        # Every port that has only assigned itself an address is in the same subnet.
        if not ip_interface(entry.address).is_link_local
    }
