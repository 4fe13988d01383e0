"""vLLM's multiprocess executor, extended to carry the workers' plan back to the scheduler."""

import os
import threading
from collections.abc import Callable

from vllm.config import VllmConfig
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.kv_cache_interface import KVCacheConfig

import shim_torch
from metal_plugin.worker.failures import let_requests_fail

PlannedSettings = dict[tuple[str, str], object]  # By the section of VllmConfig and the field.

_GRACE_SECONDS = 3
# A worker sets these from the model's layers or from the memory plan. A lone worker shares the
# scheduler's config, but a worker in a process of its own has a copy.
_PLANNED = {
    "scheduler_config": (
        *("max_num_seqs", "max_num_batched_tokens", "max_num_scheduled_tokens"),
        *("long_prefill_token_threshold", "prefill_schedule_interval"),
    ),
    "cache_config": (
        *("block_size", "mamba_block_size", "prefix_cache_retention_interval"),
        *("prefix_match_unit", "enable_mamba_shared_prefix_checkpoint"),
    ),
    "speculative_config": ("num_speculative_tokens_per_batch_size",),
}


def planned_settings(vllm_config: VllmConfig) -> PlannedSettings:
    return {
        (section, name): getattr(getattr(vllm_config, section), name)
        for section, names in _PLANNED.items()
        if getattr(vllm_config, section) is not None
        for name in names
    }


class PlannedExecutor(MultiprocExecutor):
    def __init__(self, vllm_config: VllmConfig, monitor_workers: bool = True) -> None:
        # The engine empties torch's caches when it shuts down. A worker guards those calls only in
        # its own process, and with this executor the engine's process has no worker.
        shim_torch.guard_device_calls()
        super().__init__(vllm_config, monitor_workers)

    def initialize_from_config(self, kv_cache_configs: list[KVCacheConfig]) -> None:
        super().initialize_from_config(kv_cache_configs)
        let_requests_fail(self.scheduler_config)

    def determine_available_memory(self) -> list[int]:
        available = super().determine_available_memory()
        for (section, name), value in self.collective_rpc("planned_settings")[0].items():
            setattr(getattr(self.vllm_config, section), name, value)
        return available

    def register_failure_callback(self, callback: Callable[[], None]) -> None:
        def fail() -> None:
            callback()
            # The engine may be waiting for a rank on another machine, which nothing interrupts.
            timer = threading.Timer(_GRACE_SECONDS, os._exit, [1])
            timer.daemon = True
            timer.start()

        super().register_failure_callback(fail)
