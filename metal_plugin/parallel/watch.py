"""Ranks on several machines meet, and then watch each other. vLLM watches only local workers."""

import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist
from vllm.config import ParallelConfig
from vllm.distributed.utils import create_tcp_store

from metal_plugin.log import logger

SILENT_SECONDS = 25
# A rank that is alive is waited for this long, since it may be downloading the model.
PATIENCE = timedelta(days=1)
_JOIN_SECONDS = 300


def meet(config: ParallelConfig, host: str, names: Sequence[str], rank: int) -> dist.Store:
    """Wait until all the ranks in `names` have joined a store on `host`, then watch them."""
    seconds, port = config.distributed_timeout_seconds or _JOIN_SECONDS, config.master_port
    try:
        listener = None if rank else socket.create_server((host, port))
    except OSError as error:
        raise ValueError(
            f"Cannot listen on --master-addr {host} and --master-port {port}: {error.strerror}. "
            "Give an address of the machine with --node-rank 0, and a port that is free there."
        ) from None
    try:
        options = {"is_master": not rank, "wait_for_workers": False}
        store = create_tcp_store(
            host, port, listener, timeout=timedelta(seconds=seconds), **options
        )
        store.set(names[rank], "")
        with suppress(dist.DistStoreError):
            store.wait(names)
        missing = [name for name in names if not store.check([name])]
    except dist.DistError:
        missing = [names[0]]
    if missing:
        raise TimeoutError(
            f"{' and '.join(missing)} did not join within {seconds} s. Start every node with the "
            f"same --master-addr {host} and --master-port {port}, and check the cable and the "
            "firewall. --distributed-timeout-seconds sets the wait."
        )
    _watch(store.clone(), names, rank)
    store.set_timeout(PATIENCE)
    return store


def end_rank(reason: str) -> NoReturn:
    """Exit at once, since the main thread may be in a collective that will never return."""
    logger.error("%s Ending this rank, and so the server.", reason)
    os._exit(1)


def _watch(store: dist.Store, names: Sequence[str], rank: int) -> None:
    beats = [0] * len(names)

    def beat() -> None:
        with suppress(dist.DistError):
            while True:
                for other in range(len(names)):
                    beats[other] = store.add(f"beats {other}", int(other == rank))
                time.sleep(1)
        end_rank(f"Lost {names[0]}: it has stopped.")

    # This has a thread of its own, since a cut link blocks calls to the store. It counts its own
    # turns and not the clock, so that a pause of this process is not held against the others.
    def judge() -> None:
        seen, silent = beats[:], [0] * len(names)
        while max(silent) < SILENT_SECONDS:
            time.sleep(1)
            now = beats[:]
            silent = [n + 1 if a == b else 0 for n, a, b in zip(silent, now, seen, strict=True)]
            seen = now
        others = (other for other in range(len(names)) if other != rank)
        lost = names[max(others, key=silent.__getitem__)]
        end_rank(f"Lost {lost}: no word from it for {SILENT_SECONDS} s. Check it and the link.")

    for target in (beat, judge):
        threading.Thread(target=target, name=f"rank {target.__name__}", daemon=True).start()
