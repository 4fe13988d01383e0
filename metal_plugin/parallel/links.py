"""Forms MLX's group: JACCL if RDMA cables join every pair of ranks, and otherwise a TCP ring."""

import json
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Sequence
from ipaddress import ip_interface
from tempfile import NamedTemporaryFile
from typing import Any
from unittest import mock

import mlx.core as mx
import psutil

from metal_plugin.log import logger

Cables = dict[str, str]  # by the subnet of a Thunderbolt port, its RDMA device


def connect(rank: int, address: str, gather: Callable[[Any], list[Any]]) -> Any:
    with socket.create_server((address, 0)) as probe:
        endpoint = f"{address}:{probe.getsockname()[1]}"
        hosts, endpoints, cables = zip(*gather((address, endpoint, _cables())), strict=True)
    devices = rdma_devices(cables) if len(set(hosts)) == len(hosts) else None
    backend = "jaccl" if devices else "ring"
    with NamedTemporaryFile("w") as file:
        json.dump(devices or [[endpoint] for endpoint in endpoints], file)
        file.flush()
        settings = {"MLX_IBV_DEVICES" if devices else "MLX_HOSTFILE": file.name}
        settings |= {"MLX_RANK": str(rank), "MLX_JACCL_COORDINATOR": endpoints[0]}
        gather(None)  # Every port is free again.
        with mock.patch.dict(os.environ, settings):
            group = mx.distributed.init(strict=True, backend=backend)
    logger.info("Rank %d of %d joined MLX's %s group, at %s", rank, len(hosts), backend, endpoint)
    return group


def rdma_devices(cables: Sequence[Cables]) -> list[list[str | None]] | None:
    """[i][j] is rank i's device for rank j. The two ends of a cable share a subnet."""
    matrix = [
        [
            None if i == j else own.get(min(own.keys() & other, default=""))
            for j, other in enumerate(cables)
        ]
        for i, own in enumerate(cables)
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
