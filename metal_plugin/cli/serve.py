"""The `metal-plugin serve` command, which serves many models on one port."""

import argparse
import logging
import math
import os
import subprocess
import sys
from collections.abc import Callable

from metal_plugin.backend import VARIABLE, is_active, selected_backend
from metal_plugin.cli import models
from metal_plugin.network import LOOPBACK

DEFAULT_PORT = 8000
# Only MLX knows the working set, and the front does not import it.
_READ_WORKING_SET = "from metal_plugin.memory.device import *; print(read_device().working_set)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="serve only these, not all on the disk")
    add("--host", default=LOOPBACK, help="the address to listen on (default: %(default)s)")
    add(
        "--port",
        type=_number(int, lambda port: 0 <= port < 2**16, "a port"),
        default=DEFAULT_PORT,
        help="(default: %(default)s)",
    )
    add("--api-key", metavar="KEY", help="require this key (default: $VLLM_API_KEY)")
    models.add_arguments(parser)
    add(
        "--idle-seconds",
        type=_number(float, lambda seconds: 0 < seconds < math.inf, "a number above 0"),
        default=600,
        metavar="N",
        help="free a model's memory after this long without a request (default: %(default)s)",
    )
    add(
        "--kv-offloading-size",
        type=_number(float, lambda size: size == 0 or 0.001 <= size < math.inf, "a size in GiB"),
        default=20,
        metavar="GIB",
        help="the size of the disk cache, or 0 for none (default: %(default)s)",
    )
    add(
        "--gpu-memory-utilization",
        type=_number(float, lambda share: 0 < share <= 1, "a fraction above 0 and up to 1"),
        metavar="F",
        help="the share of the GPU's memory for all the models together",
    )


def run(options: argparse.Namespace) -> int:
    """Serve until a signal comes, and return the exit status."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%m-%d %X")
    probe = [sys.executable, "-P", "-c", _READ_WORKING_SET]
    with subprocess.Popen(probe, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as mlx:
        from metal_plugin.gateway.command import Settings
        from metal_plugin.gateway.fleet import Fleet
        from metal_plugin.gateway.server import Server, listen

        output, errors = mlx.communicate()
    try:
        if not is_active():
            raise ValueError(
                f"The plugin is off. Set {VARIABLE} to metal on a Mac, or to portable."
            )
        selected_backend()
        if mlx.returncode:
            cause = errors.strip().rpartition("\n")[2]
            raise ValueError(f"metal-plugin cannot use MLX ({cause}). Run: metal-plugin doctor")
        if options.api_key == "":
            raise ValueError("--api-key is empty. Give it a value, or leave it out.")
        catalog = models.read_catalog(options, options.models)
        settings = Settings(
            options.idle_seconds, options.kv_offloading_size, options.gpu_memory_utilization
        )
        api_key = options.api_key or os.getenv("VLLM_API_KEY")
        server = Server(Fleet(catalog, settings, int(output)), api_key, options.host)
        listener = listen(options.host, options.port)
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    server.run_until_signalled(listener)
    return 0


def _number(
    kind: Callable[[str], float], is_valid: Callable[[float], bool], meaning: str
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not is_valid(value := kind(text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not {meaning}")
        return value

    return number
