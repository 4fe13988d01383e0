"""Ends a rank that has lost another. vLLM watches only the workers on its own machine."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from metal_plugin.log import logger

SILENT_SECONDS = 25


def end_rank(reason: str) -> NoReturn:
    """At once: the main thread may be in a collective that will never return."""
    logger.error("%s Ending this rank, and so the server.", reason)
    os._exit(1)


def watch_ranks(store: dist.Store, names: Sequence[str], rank: int) -> None:
    beats = [0] * len(names)

    def beat() -> None:
        with suppress(dist.DistError):
            while True:
                for other in range(len(names)):
                    beats[other] = store.add(f"beats {other}", int(other == rank))
                time.sleep(1)
        end_rank(f"Lost {names[0]}: it has stopped.")

    # Apart, since a cut link blocks the store. It counts turns and not the clock, so that
    # a pause of this process is not held against the others.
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
