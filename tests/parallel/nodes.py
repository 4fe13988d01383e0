"""Two nodes on this machine: in two network namespaces, or on loopback where there are none."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.support.server import started

_INSIDE = "METAL_TEST_IN_NAMESPACE"
_UNSHARE = ["unshare", "--map-root-user", "--net"]
_PAIR = ["ip", "link", "add", "name", "first", "type", "veth", "peer", "name", "second"]


def rerun_in_namespace(*arguments):
    """Runs Python in a namespace of its own and returns the exit code, or None if it does not."""
    if _INSIDE in os.environ:
        return _run("ip link set lo up")
    if not shutil.which("unshare") or subprocess.call(_UNSHARE + _PAIR):
        return None
    return subprocess.call([*_UNSHARE, sys.executable, *arguments], env=os.environ | {_INSIDE: "1"})


def _run(*commands, within=()):
    for command in commands:
        subprocess.run([*within, *command.split()], check=True)


class Network:
    def __init__(self, address, within=()):
        self.address, self.within = address, within

    def cut(self):
        _run("ip link set second down", within=self.within)

    @contextmanager
    def node(self, rank, port, folder, *flags):
        flags = (*flags, "--nnodes=2", f"--node-rank={rank}", f"--master-addr={self.address}")
        flags += (f"--master-port={port}", *["--headless"] * rank)
        with started(folder, "portable", *flags, within=self.within if rank else ()) as server:
            yield server

    @contextmanager
    def both(self, folder, *flags, second_folder=None):
        port = self.free_port()
        with (
            self.node(1, port, second_folder or folder, *flags) as follower,
            self.node(0, port, folder, *flags) as leader,
        ):
            yield leader, follower

    def free_port(self):
        with socket.create_server((self.address, 0)) as probe:
            return probe.getsockname()[1]


@contextmanager
def network():
    if _INSIDE not in os.environ:
        yield Network("127.0.0.1")
        return
    holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    try:
        while os.stat(f"/proc/{holder.pid}/ns/net") == os.stat("/proc/self/ns/net"):  # noqa: PTH116
            time.sleep(0.05)
        within = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        _run(f"{' '.join(_PAIR)} netns {holder.pid}")
        for name, host, prefix in (("first", 1, ()), ("second", 2, within)):
            address = f"ip address add 10.77.0.{host}/24 dev {name}"
            _run(address, "ip link set lo up", f"ip link set {name} up", within=prefix)
        yield Network("10.77.0.1", within)
    finally:
        _run("ip link delete first")
        holder.kill()
