"""The worker's life cycle: the calls that vLLM's executor makes, in their order."""

import gc
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

import shim_torch
from metal_plugin.backend import Backend, selected_backend
from metal_plugin.cache import specs
from metal_plugin.cache.defaults import fit_block_size
from metal_plugin.cache.pool import KVPool
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.log import logger
from metal_plugin.models.checkpoint import fetch
from metal_plugin.models.loading import weight_bytes
from metal_plugin.parallel.agreement import check_agreement
from metal_plugin.parallel.ranks import join
from metal_plugin.parallel.watch import end_rank
from metal_plugin.tasks.feature import Feature
from metal_plugin.worker.backends import checked_backend
from metal_plugin.worker.drafters import draft_folder
from metal_plugin.worker.executor import planned_settings
from metal_plugin.worker.lora import LoraCalls, with_adapters
from metal_plugin.worker.output import StepOutput
from metal_plugin.worker.parts import Parts
from metal_plugin.worker.planning import apply_plan, start_plan
from metal_plugin.worker.pooling import (
    PooledOutput,
    plan_encoder,
)
from metal_plugin.worker.sharing import choose_runner, choose_share, other_replicas, own_device


class MetalWorker(LoraCalls, WorkerBase):
    def init_device(self) -> None:
        self.backend = selected_backend()
        self._failure: Exception | None = None
        shim_torch.guard_device_calls()
        self.device = shim_torch.default_device()
        self.ranks = join(
            self.parallel_config, self.rank, self.local_rank, self.distributed_init_method
        )
        self._replicas = other_replicas(self.rank, self.vllm_config)
        self._device = own_device(self.vllm_config)
        self.share = choose_share(self.ranks, self._device, self.vllm_config)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self._folders = (fetch(self.vllm_config), draft_folder(self.vllm_config))
        for group in (self.ranks, self._replicas):
            check_agreement(group, self._folders[0], self.vllm_config)
        self.parts = parts = self._load()
        self._peak_at_load = mx.get_peak_memory()  # The plan's measurement resets it.
        self.layers, self._tasks = parts.layers, parts.tasks
        self._stack, self._own = self.share.stack(self.layers)
        fit_block_size(self._stack, self.vllm_config)
        if parts.pooler and not self.layers:  # vLLM will not ask how much memory there is.
            weights = weight_bytes(parts.model.module) + weight_bytes(parts.pooler.head)
            self.plan = plan_encoder(weights, self._device, self.vllm_config)

    def _load(self) -> Parts:
        parts = Parts(*self._folders, self._device, self.share, self.vllm_config)
        self.prepare_adapters(parts.model)
        return parts

    def _features(self) -> list[Feature]:
        return [*self.parts.features, *([self.adapters] if self.adapters else ())]

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return specs.layer_configs(self.layers, self.vllm_config, self._own.start)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return [specs.LAYOUT]

    def determine_available_memory(self) -> int:
        config = self.vllm_config
        pages = specs.pages(self._stack, config)[self._own.start : self._own.stop]
        backends = self.ranks.gather(checked_backend(self.backend, self.layers, pages))
        self.backend = Backend.PORTABLE if Backend.PORTABLE in backends else self.backend
        shape = self.parts.shape()._replace(layers=self._stack, own=self._own)
        shape = with_adapters(shape, self.adapters, config) if self.adapters else shape
        self.plan, offered = apply_plan(shape, self.backend, self._device, config, self.ranks)
        return offered

    def planned_settings(self) -> dict[tuple[str, str], Any]:
        return planned_settings(self.vllm_config)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self._pool_config, parts = kv_cache_config, self.parts
        self._wired = start_plan(self.plan, self.backend, self._device, self.vllm_config)
        runner, sampler = choose_runner(self.share, self.vllm_config)
        self.runner = runner(
            parts.model, self._new_pool(), sampler, parts.speculator(), self._features()
        )

    def _new_pool(self) -> KVPool:
        return KVPool.for_vllm(self.backend, self.layers, self._pool_config, self._own.start)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """The start-up check has compiled the shaders."""
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self._tasks

    def execute_model(
        self, scheduler_output: SchedulerOutput
    ) -> ModelRunnerOutput | PooledOutput | None:
        # vLLM starts the next step before it reads the last, and that one's error is the cause.
        if self._failure is not None:
            raise self._failure
        try:
            output = self.runner.execute(scheduler_output)
            if output is None and (pooler := self.parts.pooler):
                return self.runner.pooled(pooler)
            return output
        except Exception as error:
            self._fail(error)
            raise

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> StepOutput:
        try:
            return self.runner.sample(grammar_output)
        except Exception as error:
            self._fail(error)
            raise

    def _fail(self, error: Exception) -> None:
        self._failure = error
        if self.ranks.size > 1:  # vLLM would only log it, and leave the others waiting.
            end_rank(f"A step failed:\n{''.join(traceback.format_exception(error))}")

    def take_draft_token_ids(self) -> DraftTokenIds:
        return self.runner.draft_token_ids()

    def probe_forward(self) -> str | None:
        """For /health_generate: one token, in the block that vLLM gives to no request."""
        if not (hasattr(self, "parts") and hasattr(self.runner, "pool")):
            return "the engine is asleep"
        pool = self.runner.pool
        span = Span(0, 1, [np.zeros(1, np.int32)] * len(pool.block_sizes), 0)
        try:
            logits = self.parts.model.forward(InputBatch.pack([span], mx.array([0]), [1]), pool)
            mx.eval(pool.storage.submit(logits), logits)
        except RuntimeError as error:
            self._fail(error)
            return str(error)
        return None

    def sleep(self, level: int = 1) -> None:
        """Both levels drop the weights: in unified memory, there is nowhere to offload them to."""
        self.discard(("weights", "kv_cache"))

    def discard(self, tags: Sequence[str]) -> None:
        self.runner.settle(keep=0)
        mx.synchronize()
        if "kv_cache" in tags:
            vars(self.runner).pop("pool", None)
        if "weights" in tags:
            del self.runner.model, self.runner.speculator, self.runner.features, self.parts
            if self.adapters:
                self.adapters.release()
        gc.collect()
        mx.clear_cache()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        if "weights" in (tags or ["weights"]) and not hasattr(self, "parts"):
            self.parts = parts = self._load()
            self.runner.model, self.runner.speculator = parts.model, parts.speculator()
            self.runner.features = self._features()
        if "kv_cache" in (tags or ["kv_cache"]) and not hasattr(self.runner, "pool"):
            self.runner.pool = self._new_pool()

    def reload_weights(self) -> None:
        """vLLM's recipe for level 2 calls this after `wake_up`, which has already done it."""

    def memory_stats(self) -> dict[str, int]:
        return {
            "active": mx.get_active_memory(),
            "cached": mx.get_cache_memory(),
            "peak": max(mx.get_peak_memory(), self._peak_at_load),
            "wired": self._wired,
        }

    def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        """A Metal capture, for Xcode, in the folder that --profiler-config names."""
        mx.synchronize()
        if not is_start:
            mx.metal.stop_capture()
            return
        folder = Path(self.vllm_config.profiler_config.torch_profiler_dir)
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{profile_prefix or 'metal'}-{time.time_ns()}.gputrace"
        mx.metal.start_capture(str(path))
        logger.info("Capturing to %s", path)

    def get_model(self) -> Any:
        return self.parts.model.module

    def reset_encoder_cache(self) -> None:
        if hasattr(self, "parts") and self.parts.images:
            self.parts.images.encoded.clear()

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        if hasattr(self, "parts") and self.parts.pooler:
            self.parts.pooler.late_interaction.release_queries(query_keys)

    def synchronize_device(self) -> None:
        mx.synchronize()

    def shutdown(self) -> None:
        mx.synchronize()
        if self.adapters:
            self.adapters.close()
        # vllm.LLM can start another engine in this process while this worker is still held.
        for name in ("runner", "parts", "adapters"):
            self.__dict__.pop(name, None)
