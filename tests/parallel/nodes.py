"""Two nodes on this machine: in two network namespaces, or on loopback where there are none.

The test's own process stays outside the namespaces, since a process with several threads cannot
enter a user namespace. Its client reaches the first node's API server through a Unix socket.
"""

import functools
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai

from tests.support.server import started

# scripts/environment.sh preloads OpenBLAS, whose threads would make unshare and nsenter fail.
_ONE_THREAD = ["env", "OPENBLAS_NUM_THREADS=1"]
_UNSHARE = [*_ONE_THREAD, "unshare", "--map-root-user", "--net"]
_ADD_LINK = "ip link add name first type veth peer name second"


@functools.cache
def has_namespaces():
    """Return whether this user may make a network namespace with a virtual link in it."""
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return has_tools and subprocess.call([*_UNSHARE, *_ADD_LINK.split()]) == 0


class Network:
    """Starts the servers of two nodes.

    `address` is the first node's. `prefixes` holds, for each node, the words that make a command
    run in its namespace, and both are empty on loopback.
    """

    def __init__(self, address, prefixes=((), ())):
        self.address, self.prefixes = address, prefixes

    def cut(self):
        """Take the link down, so that each node hears nothing more from the other."""
        _run(self.prefixes[1], "ip link set second down")

    @contextmanager
    def node(self, rank, port, folder, *flags):
        """Start `vllm serve` on one node, which meets the other at the first node's `port`."""
        flags = (*flags, "--nnodes=2", f"--node-rank={rank}", f"--master-addr={self.address}")
        flags += (f"--master-port={port}",)
        with tempfile.TemporaryDirectory() as scratch:  # tmp_path can be too long for a socket.
            path = str(Path(scratch, "api"))
            flags += ("--headless",) if rank else (f"--uds={path}",)
            with started(folder, "portable", *flags, within=self.prefixes[rank]) as server:
                http = openai.DefaultHttpxClient(transport=httpx2.HTTPTransport(uds=path))
                server.client = server.client.with_options(http_client=http)
                yield server

    @contextmanager
    def both(self, folder, *flags, second_folder=None):
        """Start both nodes, and yield their servers in the order of their ranks."""
        port = free_port()
        with (
            self.node(1, port, second_folder or folder, *flags) as follower,
            self.node(0, port, folder, *flags) as leader,
        ):
            yield leader, follower


def free_port():
    """Return a port that is free on loopback. In a new namespace, every port is free."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def network():
    """Yield two new namespaces that are joined by a link and reach nothing else, or loopback."""
    if not has_namespaces():
        yield Network("127.0.0.1")
        return
    with _namespace(_UNSHARE) as first, _namespace([*_enter(first), "unshare", "--net"]) as second:
        prefixes = (_enter(first), _enter(second))
        _run(prefixes[0], f"{_ADD_LINK} netns {second}")
        for prefix, name, host in zip(prefixes, ("first", "second"), (1, 2), strict=True):
            _run(prefix, f"ip address add 10.77.0.{host}/24 dev {name}")
            _run(prefix, "ip link set lo up")
            _run(prefix, f"ip link set {name} up")
        yield Network("10.77.0.1", prefixes)


@contextmanager
def loopback_only():
    """Yield the words that run a command in a new namespace with no link, or none on loopback."""
    if not has_namespaces():
        yield []
        return
    with _namespace(_UNSHARE) as holder:
        _run(_enter(holder), "ip link set lo up")
        yield _enter(holder)


@contextmanager
def _namespace(unshare):
    """Yield the id of a process that keeps a new namespace alive until its input is closed."""
    command = [*unshare, "sh", "-c", "echo ready; read -r line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n", "could not make a network namespace"
        yield holder.pid


def _enter(pid):
    return [*_ONE_THREAD, "nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


def _run(prefix, command):
    subprocess.run([*prefix, *command.split()], check=True)
