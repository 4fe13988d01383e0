"""The worker's life cycle: the calls that vLLM's executor makes, in their order."""

import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

import shim_torch
from metal_plugin.backend import Backend, selected_backend
from metal_plugin.cache import specs
from metal_plugin.cache.defaults import fit_block_size
from metal_plugin.errors import FILES_CHANGED, NO_ROOM
from metal_plugin.features import enabled_features
from metal_plugin.features.interface import LoRAManager
from metal_plugin.kernels.tuning import UNTUNED, Tuning
from metal_plugin.log import logger, one_line
from metal_plugin.memory.device import Device, gib, unwire
from metal_plugin.memory.pressure import watch_pressure
from metal_plugin.models.checkpoint import fetch_checkpoint
from metal_plugin.parallel.agreement import check_agreement
from metal_plugin.parallel.pipeline import PipelineStage
from metal_plugin.parallel.ranks import join_ranks, join_replicas
from metal_plugin.parallel.setup import choose_shard, num_local_workers, worker_device
from metal_plugin.parallel.watch import end_rank
from metal_plugin.tuning import timing
from metal_plugin.tuning.steps import step_times
from metal_plugin.tuning.tuner import USABLE_SECONDS, model_contests, tune
from metal_plugin.worker.backends import check_pool, checked_backend
from metal_plugin.worker.executor import PlannedSettings, planned_settings
from metal_plugin.worker.failures import let_requests_fail
from metal_plugin.worker.idle import shortfall, with_own_memory
from metal_plugin.worker.model_runner import MetalModelRunner
from metal_plugin.worker.pipeline_runner import PipelineModelRunner
from metal_plugin.worker.planning import apply_plan, memory_claim, plan_without_cache, start_plan
from metal_plugin.worker.residency import SLEEP_TAGS, Residency


class MetalWorker(WorkerBase):
    model_runner: MetalModelRunner

    # Start-up

    def init_device(self) -> None:
        self.backend, self.tuning = selected_backend(), UNTUNED
        self._tuning_seconds = 0.0
        self.features = enabled_features(self.vllm_config)
        self._failure: Exception | None = None
        # Idle release has freed the memory; a request has since claimed it; the wiring is off.
        self._is_released = self._is_reserved = self._is_unwired = False
        self._stopped = threading.Event()
        shim_torch.guard_device_calls()
        self.device = shim_torch.default_device()
        self.ranks = join_ranks(
            self.parallel_config, self.rank, self.local_rank, self.distributed_init_method
        )
        self._replicas = join_replicas(self.vllm_config, self.rank)
        # The plan needs the free memory as it is before the weights load.
        self._claim = memory_claim(self.vllm_config)
        self._device_facts = worker_device(self.vllm_config)
        self._foreign_bytes = mx.get_active_memory()
        self.shard = choose_shard(self.ranks, self._device_facts, self.vllm_config)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self._checkpoint = checkpoint = fetch_checkpoint(self.vllm_config, self.model_config)
        for feature in self.features:
            feature.fetch()
        for group in (self.ranks, self._replicas):
            check_agreement(group, checkpoint, self.vllm_config)
        runner = PipelineModelRunner if isinstance(self.shard, PipelineStage) else MetalModelRunner
        self.residency = Residency(
            self.vllm_config, self.features, checkpoint, self._device_facts, self.shard
        )
        self.model_runner = runner(self.vllm_config, self.residency, self.shard)
        self.residency.load_model()
        self._peak_at_load = mx.get_peak_memory()  # Measuring the activations resets MLX's peak.
        # These are the cache layers of this worker, and with a pipeline, those of all stages.
        self.layers = self.residency.require_loaded().layers
        self._all_layers, self._stage_layers = self.shard.all_layers(self.layers)
        fit_block_size(self._all_layers, self.vllm_config)
        if not self.layers:  # vLLM then skips `determine_available_memory`.
            profile = self.residency.profile_memory()
            self.plan = plan_without_cache(profile, self._device_facts, self.vllm_config)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return specs.layer_configs(self.layers, self.vllm_config, self._stage_layers.start)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return [specs.LAYOUT]

    def determine_available_memory(self) -> int:
        """Check the shaders, make the memory plan, and return the bytes to offer for the pool."""
        stage = self._stage_layers
        page_sizes = specs.page_sizes(self._all_layers, self.vllm_config)[stage.start : stage.stop]
        backends = self.ranks.gather(checked_backend(self.backend, self.layers, page_sizes))
        self.backend = Backend.PORTABLE if Backend.PORTABLE in backends else self.backend
        self.tuning = self._tune(page_sizes)
        profile = self.residency.profile_memory()
        profile = profile._replace(layers=self._all_layers, stage_layers=stage)
        self.plan, offered = apply_plan(
            profile,
            self.backend,
            self._device_facts,
            self.vllm_config,
            self.ranks,
            self._claim,
            self.tuning,
        )
        return offered

    def _tune(self, page_sizes: Sequence[tuple[int, int]]) -> Tuning:
        """Return this Mac's choices among the kernels, and time those that it has not made yet."""
        model = self.residency.require_loaded().model
        contests = model_contests(self.backend, model, self.layers, page_sizes)
        started = timing.now()
        tuning = tune(contests, self._can_time())
        self._tuning_seconds = timing.now() - started
        return tuning

    def _can_time(self) -> bool:
        """Workers that share the GPU would disturb each other's timing."""
        return self.backend is Backend.METAL and num_local_workers(self.vllm_config) == 1

    def planned_settings(self) -> PlannedSettings:
        """Tell `PlannedExecutor` what the plan has chosen."""
        return planned_settings(self.vllm_config)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self._device_at_start = self._claim.beside_others(self._device_facts)
        self._start_plan(self._device_at_start)
        watch_pressure(self.plan.pool, self._stopped)
        let_requests_fail(self.scheduler_config)  # A lone worker shares the scheduler's config.
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks  # As vLLM's workers do.
        start_layer = self._stage_layers.start
        self.model_runner.initialize_kv_cache(
            kv_cache_config, self.backend, start_layer, self.tuning
        )
        self._claim.publish(self.plan.total, is_allocated=True)
        loaded = self.residency.require_loaded()
        assert loaded.pool is not None
        check_pool(loaded.pool, loaded.layers)

    def _start_plan(self, device: Device) -> None:
        self._wired = start_plan(
            self.plan, self.backend, device, self.vllm_config, self._foreign_bytes
        )

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Find what steps cost, for speculation. The start-up check has compiled the shaders."""
        if self.vllm_config.speculative_config is not None:
            loaded = self.residency.require_loaded()
            assert loaded.pool is not None
            # A rank that stopped timing before the others would leave them waiting.
            can_time = self._can_time() and self.ranks.size == 1
            seconds = USABLE_SECONDS - self._tuning_seconds if can_time else 0
            times = step_times(loaded.model, loaded.pool, self.vllm_config, seconds)
            self.residency.set_step_times(self.ranks.gather(times)[0])
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], object]:
        """Give the scheduler's connector the feature that it works with, in this process."""
        return {(0, 0): self.model_runner.kv_transfer}  # type: ignore[attr-defined]

    def get_supported_tasks(self) -> tuple[str, ...]:
        tasks = tuple(task for feature in self.features for task in feature.supported_tasks())
        return tasks or ("generate",)

    # Steps

    def execute_model(
        self, scheduler_output: SchedulerOutput
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput | None:
        # vLLM starts a step before it reads the previous one, whose error is the real cause.
        if self._failure is not None:
            raise self._failure
        was_asleep = bool(self.residency.sleeping_tags)
        try:
            if self._is_reserved:  # The request's step has overtaken the call of `restore_memory`.
                self.restore_memory()
                was_asleep = False
            output = self.model_runner.execute_model(scheduler_output)
        except Exception as error:
            self._fail(error)
            raise
        if was_asleep and not self.residency.sleeping_tags:
            self._finish_waking()
        return output

    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput:
        try:
            return self.model_runner.sample_tokens(grammar_output)
        except Exception as error:
            self._fail(error)
            raise

    def take_draft_token_ids(self) -> DraftTokenIds:
        return self.model_runner.take_draft_token_ids()

    def probe_forward(self) -> str | None:
        """Answer /health_generate: return None if the model runs, and otherwise the reason."""
        if self._is_released:  # It ran until then, and a check of its health must not wake it.
            return None
        if self.residency.sleeping_tags:
            return "the engine is asleep"
        try:
            self.model_runner.dummy_run()
        except RuntimeError as error:
            self._fail(error)
            return str(error)
        return None

    def _fail(self, error: Exception) -> None:
        self._failure = error
        if self.ranks.size > 1:  # vLLM would only log the error, and leave the others waiting.
            end_rank(f"A step failed:\n{''.join(traceback.format_exception(error))}")

    # Sleep

    def sleep(self, level: int = 1) -> None:
        """Drop the weights at both levels, since unified memory has nowhere to offload them to."""
        self.model_runner.discard(SLEEP_TAGS)
        self._claim.withdraw()
        self._is_released = self._is_reserved = False  # No request ends vLLM's own sleep.

    def discard(self, tags: Sequence[str]) -> None:
        self.model_runner.discard(tags)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        self.residency.wake_up(tags or SLEEP_TAGS)
        if self.residency.loaded:
            self._finish_waking()

    def _finish_waking(self) -> None:
        self._claim.publish(self.plan.total, is_allocated=True)
        if self._is_unwired:
            mx.synchronize()
            self._start_plan(self._claim.beside_others(self._device_facts))
        self._is_released = self._is_reserved = self._is_unwired = False

    def reload_weights(self) -> None:
        """Do nothing. vLLM's recipe for level 2 calls this after `wake_up`, which has read them."""

    def checkpoint_prepare(self) -> None:
        """Do nothing for POST /checkpoint/prepare. vLLM itself pauses, and frees the KV cache."""

    def checkpoint_restore(self) -> None:
        """Do nothing for POST /checkpoint/restore. vLLM itself wakes the KV cache."""

    # Idle release, for which platform/serving/idle_release.py makes the calls

    def release_memory(self) -> None:
        """Free the pool, the weights and the wiring. The scheduler has emptied its caches."""
        self.sleep()
        if self._wired:
            unwire()
        self._wired, self._is_released, self._is_unwired = 0, True, True
        self._released_at = time.monotonic()
        logger.info("Idle: released %s until the next request", gib(self.plan.total))

    def is_released(self) -> bool:
        return self._is_released

    def reserve_memory(self) -> tuple[str, str] | None:
        """Claim the plan's memory again, or return a code and a message for why it cannot."""
        if not self._is_released or self._is_reserved:
            return None
        try:
            self._checkpoint.check_still_same()
        except (ValueError, OSError) as error:
            return _obstacle(FILES_CHANGED, one_line(error))
        with self._claim.planning():
            self._claim.count_allocated()
            facts = worker_device(self.vllm_config)
            released_for = time.monotonic() - self._released_at
            self._device_facts = with_own_memory(facts, self.plan, released_for)
            device = self._claim.beside_others(self._device_facts)
            if reason := shortfall(self.plan, self._device_at_start, device, self.cache_config):
                return _obstacle(NO_ROOM, f"Its plan no longer fits: {reason}")
            self._claim.publish(self.plan.total, is_allocated=False)
        self._is_reserved = True
        return None

    def restore_memory(self) -> None:
        """Load what `reserve_memory` has made room for, unless a step or a sleep came first."""
        if not self._is_reserved:
            return
        started = time.perf_counter()
        try:
            self.wake_up()
        except Exception:
            self.release_memory()
            raise
        logger.info("Woke in %.2f s", time.perf_counter() - started)

    # Calls that may come at any time, awake or asleep

    def add_lora(self, lora_request: LoRARequest) -> bool:
        try:
            return self._lora_manager().add_lora(lora_request)
        finally:
            if self.residency.loaded is None:  # MLX would keep the buffers that checked it.
                mx.synchronize()
                mx.clear_cache()

    def remove_lora(self, lora_id: int) -> bool:
        return self._lora_manager().remove_lora(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self._lora_manager().pin_lora(lora_id)

    def list_loras(self) -> set[int]:
        return self._lora_manager().list_loras() if self.lora_config else set()

    def _lora_manager(self) -> LoRAManager:
        for feature in self.features:
            if isinstance(feature, LoRAManager):
                return feature
        raise ValueError("Adapters need --enable-lora. Start with it.")

    def reset_encoder_cache(self) -> None:
        for feature in self.model_runner.loaded_features:
            feature.reset_encoder_cache()

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        for feature in self.model_runner.loaded_features:
            feature.release_late_interaction_query_cache(query_keys)

    def get_model(self) -> nn.Module:
        return self.residency.require_loaded().model.module

    def memory_stats(self) -> dict[str, int]:
        """Return the bytes for the `metal_memory_bytes` metric, by kind."""
        return {
            "active": mx.get_active_memory(),
            "cached": mx.get_cache_memory(),
            "peak": max(mx.get_peak_memory(), self._peak_at_load),
            "wired": self._wired,
        }

    def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        """Start or stop a Metal capture, for Xcode, in the folder that --profiler-config names."""
        mx.synchronize()
        if not is_start:
            mx.metal.stop_capture()
            return
        folder = Path(self.vllm_config.profiler_config.torch_profiler_dir)
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{profile_prefix or 'metal'}-{time.time_ns()}.gputrace"
        mx.metal.start_capture(str(path))
        logger.info("Capturing to %s", path)

    def synchronize_device(self) -> None:
        mx.synchronize()

    def shutdown(self) -> None:
        mx.synchronize()
        if self.model_runner is None:  # Start-up failed before the model was loaded.
            return
        self._stopped.set()
        self._claim.withdraw()
        # vllm.LLM can start another engine in this process while it still holds this worker.
        self.model_runner.shutdown()
        for feature in self.features:
            feature.shutdown()


def _obstacle(code: str, reason: str) -> tuple[str, str]:
    message = f"The server released its memory while idle, and cannot wake. {reason}"
    logger.warning(message)
    return code, message
