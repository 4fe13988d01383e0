"""The worker's life cycle: the calls that vLLM's executor makes, in their order."""

import time
from typing import Any

import mlx.core as mx
import numpy as np
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

import shim_torch
from metal_plugin.backend import Backend, selected_backend
from metal_plugin.batch import Batch, Span
from metal_plugin.cache import specs
from metal_plugin.cache.defaults import fit_block_size, fit_prefix_caching
from metal_plugin.cache.pool import Pool
from metal_plugin.log import logger
from metal_plugin.memory.device import gib, read_device, set_limits
from metal_plugin.memory.plan import plan_memory
from metal_plugin.models.checkpoint import fetch
from metal_plugin.models.embeds import enable_embeds
from metal_plugin.models.loading import build_module, read_weights, weight_bytes
from metal_plugin.models.probe import fit_model
from metal_plugin.models.tuning import tune
from metal_plugin.sampling.sampler import Sampler
from metal_plugin.worker.backends import checked_backend
from metal_plugin.worker.needs import estimate_needs
from metal_plugin.worker.output import StepOutput
from metal_plugin.worker.runner import Runner


class MetalWorker(WorkerBase):
    def init_device(self) -> None:
        self.backend = selected_backend()
        shim_torch.guard_device_calls()
        self.device = shim_torch.default_device()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        config, started = self.model_config, time.perf_counter()
        folder = fetch(self.vllm_config)
        self._device = read_device()
        dtype = shim_torch.mlx_dtype(config.dtype)
        module = build_module(folder, dtype, config.hf_overrides, config.trust_remote_code)
        if (size := weight_bytes(module)) > self._device.working_set:
            raise ValueError(
                f"The model does not fit: its weights take {gib(size)}, and {self._device.name} "
                f"can use {gib(self._device.working_set)}. Choose a smaller model or a lower-bit "
                "quantization."
            )
        read_weights(module, self.load_config.use_tqdm_on_load)
        logger.info("Loaded %s of weights in %.1f s", gib(size), time.perf_counter() - started)
        self.model = fit_model(module, config.hf_config.checkpoint["model_type"], dtype)
        actual, declared = self.model.trace.num_logits, config.get_vocab_size()
        if not 0 < declared <= actual:
            raise ValueError(
                f"The model has {actual} tokens, and vLLM reads {declared} from its config. "
                "Pass --hf-overrides with the right vocab_size."
            )
        if config.enable_prompt_embeds:
            enable_embeds(self.model)
        tune(self.model)
        fit_block_size(self.model.layers, self.vllm_config)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return specs.layer_configs(self.model.layers, self.vllm_config)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]  # Each layer's pages lie together, and within a page, each head's.

    def determine_available_memory(self) -> int:
        cache, layers = self.cache_config, self.model.layers
        groups = specs.cache_groups(layers, self.vllm_config)
        fit_prefix_caching(groups, self.vllm_config)
        sizes = {name: group.block_size for group in groups for name in group.layer_names}
        block_sizes = [sizes[specs.layer_name(index)] for index in range(len(layers))]
        self.backend = checked_backend(self.backend, layers, block_sizes)

        self._block_bytes = specs.block_bytes(groups, self.backend is not Backend.PORTABLE)
        self._needs = estimate_needs(self.model, self.vllm_config, groups, self._block_bytes)
        plan = plan_memory(
            self._device, self._needs, cache.gpu_memory_utilization, cache.kv_cache_memory_bytes
        )
        largest_page = max(s.page_size_bytes for g in groups for s in g.kv_cache_specs.values())
        num_blocks = min(plan.pool // self._block_bytes, self._device.max_buffer // largest_page)
        # vLLM divides by the size that a block has when all the groups overlay each other.
        return num_blocks * specs.block_bytes(groups, overlaid=True)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        # Planned again, since --num-gpu-blocks-override may have changed the pool.
        pool_bytes = kv_cache_config.num_blocks * self._block_bytes
        plan = plan_memory(self._device, self._needs, None, pool_bytes)
        logger.info(
            "Serving on the %s backend (%s): weights %s, activations %s, KV pool %s in %d blocks",
            self.backend,
            self._device.name,
            *map(gib, (plan.weights, plan.activations, plan.pool)),
            kv_cache_config.num_blocks,
        )
        set_limits(wired=plan.total, buffer_cache=plan.activations)
        pool = Pool.for_vllm(self.backend, self.model.layers, kv_cache_config)
        self.runner = Runner(self.model, pool, Sampler(self.vllm_config))

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """The start-up check has compiled the shaders."""
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        return self.runner.execute(scheduler_output)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> StepOutput:
        return self.runner.sample(grammar_output)

    def probe_forward(self) -> str | None:
        """For /health_generate: one token, in the block that vLLM gives to no request."""
        pool = self.runner.pool
        span = Span(0, 1, [np.zeros(1, np.int32)] * len(pool.block_sizes), 0)
        try:
            logits = self.model.forward(Batch.pack([span], mx.array([0]), [1]), pool)
            mx.eval(pool.storage.submit(logits), logits)
        except RuntimeError as error:
            return str(error)
        return None

    def get_model(self) -> Any:
        return self.model.module

    def reset_encoder_cache(self) -> None:
        """There is no encoder, but vLLM calls this whenever it pauses."""

    def synchronize_device(self) -> None:
        mx.synchronize()

    def shutdown(self) -> None:
        mx.synchronize()
        # vllm.LLM can start another engine in this process while this worker is still held.
        self.__dict__.pop("runner", None)
        self.__dict__.pop("model", None)
