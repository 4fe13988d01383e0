"""vLLM's multiprocess executor, for workers that settle some of the scheduler's settings."""

import os
import threading
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

_GRACE_SECONDS = 3
# What depends on the model's layers or on the memory plan. A lone worker shares the config.
_PLANNED = {
    "scheduler_config": ("max_num_seqs", "max_num_batched_tokens", "max_num_scheduled_tokens"),
    "cache_config": (
        *("block_size", "mamba_block_size", "prefix_cache_retention_interval"),
        *("prefix_match_unit", "enable_mamba_shared_prefix_checkpoint"),
    ),
}


def planned_settings(config: VllmConfig) -> dict[tuple[str, str], Any]:
    names = [(section, name) for section, own in _PLANNED.items() for name in own]
    return {(section, name): getattr(getattr(config, section), name) for section, name in names}


class PlannedExecutor(MultiprocExecutor):
    def determine_available_memory(self) -> list[int]:
        available = super().determine_available_memory()
        for (section, name), value in self.collective_rpc("planned_settings")[0].items():
            setattr(getattr(self.vllm_config, section), name, value)
        return available

    def register_failure_callback(self, callback: Callable[[], None]) -> None:
        def fail() -> None:
            callback()
            # The engine may be waiting on a rank of another machine, which nothing interrupts.
            timer = threading.Timer(_GRACE_SECONDS, os._exit, [1])
            timer.daemon = True
            timer.start()

        super().register_failure_callback(fail)
