"""Refuses, at start-up, the flags that the worker would otherwise ignore."""

from operator import attrgetter
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP

from metal_plugin.backend import selected_backend
from metal_plugin.options import INTERNAL, KV_BITS, WIRE
from metal_plugin.platform.parallel import EXECUTOR

# flag: (where it lands in VllmConfig, the values that we honour)
_OFF: tuple[Any, ...] = (None, False, [], {})
_EXECUTORS = ("uni", "mp", EXECUTOR)
_HONOURED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "--prefill-context-parallel-size": ("parallel_config.prefill_context_parallel_size", (1,)),
    "--decode-context-parallel-size": ("parallel_config.decode_context_parallel_size", (1,)),
    "--distributed-executor-backend": ("parallel_config.distributed_executor_backend", _EXECUTORS),
    "--data-parallel-external-lb": ("parallel_config.data_parallel_external_lb", _OFF),
    "--enable-fault-tolerance": ("parallel_config.enable_fault_tolerance", _OFF),
    "--enable-expert-parallel": ("parallel_config.enable_expert_parallel", _OFF),
    "--enable-dbo": ("parallel_config.enable_dbo", _OFF),
    "--ubatch-size": ("parallel_config.ubatch_size", (0, 1)),
    "--numa-bind": ("parallel_config.numa_bind", _OFF),
    "--kv-cache-dtype-skip-layers": ("cache_config.kv_cache_dtype_skip_layers", _OFF),
    "--kv-transfer-config": ("kv_transfer_config", _OFF),
    "--ec-transfer-config": ("ec_transfer_config", _OFF),
    "--weight-transfer-config": ("weight_transfer_config", _OFF),
    "--watermark-config": ("watermark_config", _OFF),
    "--diffusion-config": ("diffusion_config", _OFF),
    "--aux-output-config or --enable-return-routed-experts": ("aux_output_config.enabled", _OFF),
    "--moe-backend": ("kernel_config.moe_backend", ("auto",)),
    "--linear-backend": ("kernel_config.linear_backend", ("auto",)),
    "--cpu-offload-gb": ("offload_config.uva.cpu_offload_gb", (0,)),
    "--offload-group-size": ("offload_config.prefetch.offload_group_size", (0,)),
    "--kv-offloading-size": ("cache_config.kv_offloading_size", _OFF),
    "--kv-sharing-fast-prefill": ("cache_config.kv_sharing_fast_prefill", _OFF),
    "--mamba-cache-dtype": ("cache_config.mamba_cache_dtype", ("auto",)),
    "--mamba-ssm-cache-dtype": ("cache_config.mamba_ssm_cache_dtype", ("auto", "float32")),
    "--disable-hybrid-kv-cache-manager": ("scheduler_config.disable_hybrid_kv_cache_manager", _OFF),
    "--performance-mode": ("performance_mode", ("balanced",)),
    "--profiler-config max_iterations": ("profiler_config.max_iterations", _OFF),
    "--profiler-config delay_iterations": ("profiler_config.delay_iterations", _OFF),
    "--use-replayssm": ("cache_config.use_replayssm", _OFF),
    "--load-format": ("load_config.load_format", ("auto", "safetensors", "hf")),
    "--model-loader-extra-config": ("load_config.model_loader_extra_config", _OFF),
    "--safetensors-load-strategy": ("load_config.safetensors_load_strategy", (None, "lazy")),
    "--runner": ("model_config.runner_type", ("generate", "pooling")),
    "--model-impl": ("model_config.model_impl", ("auto",)),
    "--model-class-overrides": ("model_config.model_class_overrides", _OFF),
    "--hf-config-path": ("model_config.hf_config_path", _OFF),
    "--quantization-config": ("model_config.quantization_config", _OFF),
    "--return-sampling-mask": ("model_config.return_sampling_mask", _OFF),
    "--use-fp64-gumbel": ("model_config.use_fp64_gumbel", _OFF),
    "--enable-layerwise-nvtx-tracing": ("observability_config.enable_layerwise_nvtx_tracing", _OFF),
    "--cudagraph-metrics": ("observability_config.cudagraph_metrics", _OFF),
}


def refuse_unsupported_flags(config: VllmConfig) -> None:
    refused = [
        flag for flag, (path, values) in _HONOURED.items() if attrgetter(path)(config) not in values
    ]
    model = config.model_config
    dtype = str(model.dtype).removeprefix("torch.")
    if (name := config.cache_config.cache_dtype) not in (names := ("auto", dtype, *KV_BITS)):
        refused.append(f"--kv-cache-dtype {name} (these work: {', '.join(names)})")
    # vLLM itself names a CUDA attention backend for some architectures.
    if config.attention_config.backend and model.architecture not in MODELS_CONFIG_MAP:
        refused.append("--attention-backend")
    # The engine checks its config a second time, after the worker has set this.
    if config.cache_config.mamba_block_size and not config.cache_config.num_gpu_blocks:
        refused.append("--mamba-block-size (use --block-size)")
    if config.profiler_config.profiler not in (
        None,
        "torch" if selected_backend() == "metal" else None,
    ):
        refused.append("--profiler-config, other than `torch` on the metal backend")
    for key, value in config.additional_config.items():
        if key not in INTERNAL and not (key == WIRE and isinstance(value, bool)):
            refused.append(f"--additional-config {key}={value!r} ({WIRE} takes true or false)")
    if callable(model.hf_overrides):
        refused.append("hf_overrides as a function")
    if refused:
        raise ValueError(
            f"metal-plugin does not support {', '.join(refused)}. Start without "
            f"{'it' if len(refused) == 1 else 'them'}."
        )
