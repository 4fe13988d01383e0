"""Refuses, at start-up, the engine flags that ask for something that the worker cannot do.

A feature refuses its own flags. The flags that are accepted with a warning, because they have no
effect here, are in `metal_plugin.platform.ignored_flags`.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from metal_plugin.backend import VARIABLE, selected_backend
from metal_plugin.options import AUTO_DRAFT, IDLE, INTERNAL, KV_BITS, TIER, TIER_CHOICES, WIRE
from metal_plugin.platform.idle_config import idle_obstacle


class Setting(NamedTuple):
    """Where a flag's value lands in `VllmConfig`, and which of its values the worker honours."""

    path: str  # The attribute's dotted name, starting from `VllmConfig`.
    honoured: tuple[object, ...] = (None, False, [], {})  # By default, the flag must be off.


# Each of these flags is refused, under this name, unless its value is one that is honoured.
REFUSED_FLAGS = {
    "--prefill-context-parallel-size": Setting(
        "parallel_config.prefill_context_parallel_size", (1,)
    ),
    "--decode-context-parallel-size": Setting("parallel_config.decode_context_parallel_size", (1,)),
    "--data-parallel-external-lb": Setting("parallel_config.data_parallel_external_lb"),
    "--enable-fault-tolerance": Setting("parallel_config.enable_fault_tolerance"),
    "--enable-expert-parallel": Setting("parallel_config.enable_expert_parallel"),
    "--enable-dbo": Setting("parallel_config.enable_dbo"),
    "--ubatch-size": Setting("parallel_config.ubatch_size", (0, 1)),
    "--numa-bind": Setting("parallel_config.numa_bind"),
    "--kv-cache-dtype-skip-layers": Setting("cache_config.kv_cache_dtype_skip_layers"),
    "--ec-transfer-config": Setting("ec_transfer_config"),
    "--weight-transfer-config": Setting("weight_transfer_config"),
    "--watermark-config": Setting("watermark_config"),
    "--diffusion-config": Setting("diffusion_config"),
    "--aux-output-config or --enable-return-routed-experts": Setting("aux_output_config.enabled"),
    "--moe-backend": Setting("kernel_config.moe_backend", ("auto",)),
    "--linear-backend": Setting("kernel_config.linear_backend", ("auto",)),
    "--cpu-offload-gb": Setting("offload_config.uva.cpu_offload_gb", (0,)),
    "--offload-group-size": Setting("offload_config.prefetch.offload_group_size", (0,)),
    "--kv-sharing-fast-prefill": Setting("cache_config.kv_sharing_fast_prefill"),
    "--mamba-cache-dtype": Setting("cache_config.mamba_cache_dtype", ("auto",)),
    "--mamba-ssm-cache-dtype": Setting("cache_config.mamba_ssm_cache_dtype", ("auto", "float32")),
    "--disable-hybrid-kv-cache-manager": Setting(
        "scheduler_config.disable_hybrid_kv_cache_manager"
    ),
    "--performance-mode": Setting("performance_mode", ("balanced",)),
    "--profiler-config max_iterations": Setting("profiler_config.max_iterations"),
    "--profiler-config delay_iterations": Setting("profiler_config.delay_iterations"),
    "--use-replayssm": Setting("cache_config.use_replayssm"),
    "--load-format": Setting("load_config.load_format", ("auto", "safetensors", "hf")),
    "--model-loader-extra-config": Setting("load_config.model_loader_extra_config"),
    "--safetensors-load-strategy": Setting("load_config.safetensors_load_strategy", (None, "lazy")),
    "--runner": Setting("model_config.runner_type", ("generate", "pooling")),
    "--model-impl": Setting("model_config.model_impl", ("auto",)),
    "--model-class-overrides": Setting("model_config.model_class_overrides"),
    "--hf-config-path": Setting("model_config.hf_config_path"),
    "--quantization-config": Setting("model_config.quantization_config"),
    "--return-sampling-mask": Setting("model_config.return_sampling_mask"),
    "--use-fp64-gumbel": Setting("model_config.use_fp64_gumbel"),
    "--enable-layerwise-nvtx-tracing": Setting(
        "observability_config.enable_layerwise_nvtx_tracing"
    ),
    "--cudagraph-metrics": Setting("observability_config.cudagraph_metrics"),
}

# vLLM stores the values of these flags in `additional_config`, under these keys.
_FLAG_OF_ADDITIONAL_KEY = {
    "decode_backend": "--monokernel",
    "gdn_prefill_backend": "--gdn-prefill-backend",
    "kda_prefill_backend": "--kda-prefill-backend",
    "kda_decode_backend": "--kda-decode-backend",
}


def refuse_unsupported_flags(config: VllmConfig) -> None:
    """Raise one `ValueError` that names every unsupported flag in `config`, if there are any."""
    refused = [
        flag
        for flag, setting in REFUSED_FLAGS.items()
        if attrgetter(setting.path)(config) not in setting.honoured
    ]
    refused += _refused_by_rule(config)
    refused += _refused_additional_config(config)
    if refused:
        raise ValueError(
            f"metal-plugin does not support {', '.join(refused)}. Start without "
            f"{'it' if len(refused) == 1 else 'them'}."
        )


def refuse_attention_backend(arguments: EngineArgs) -> None:
    """Refuse the user's choice of backend. Later it cannot be told from one that vLLM has made."""
    config = arguments.attention_config
    is_given = str(arguments.attention_backend or "auto").lower() != "auto"
    if is_given or config.backend or config.backend_per_kind:
        raise ValueError(
            "metal-plugin does not support --attention-backend, or a backend in "
            f"--attention-config. Start without it: {VARIABLE} chooses among ours."
        )


def _refused_by_rule(config: VllmConfig) -> Iterator[str]:
    """Yield the unsupported flags whose honoured values are not a fixed list.

    The engine checks its config a second time, so each rule must also accept the values that the
    plugin itself has set by then.
    """
    model, cache = config.model_config, config.cache_config
    # The plugin replaces "mp" with the import path of its own subclass of that executor.
    executor = config.parallel_config.distributed_executor_backend
    if executor not in ("uni", "mp") and not str(executor).startswith("metal_plugin."):
        yield "--distributed-executor-backend"
    cache_dtypes = ("auto", str(model.dtype).removeprefix("torch."), *KV_BITS)
    if cache.cache_dtype not in cache_dtypes:
        yield f"--kv-cache-dtype {cache.cache_dtype} (these work: {', '.join(cache_dtypes)})"
    # The worker sets `mamba_block_size` for a recurrent model. It can only be the user's value
    # while the KV cache has no size yet.
    if cache.mamba_block_size and not cache.num_gpu_blocks:
        yield "--mamba-block-size (use --block-size)"
    # The worker answers a request for the `torch` profiler with a Metal capture.
    profilers = (None, "torch") if selected_backend() == "metal" else (None,)
    if config.profiler_config.profiler not in profilers:
        yield "--profiler-config, other than `torch` on the metal backend"
    # The worker merges the overrides into the dictionary that it reads from `config.json`.
    if callable(model.hf_overrides):
        yield "hf_overrides as a function"


def _refused_additional_config(config: VllmConfig) -> Iterator[str]:
    """Yield the entries of `--additional-config` that the plugin does not read."""
    for key, value in config.additional_config.items():
        if key in _FLAG_OF_ADDITIONAL_KEY:
            yield f"{_FLAG_OF_ADDITIONAL_KEY[key]} or --additional-config {key}={value!r}"
        elif key == IDLE:
            if obstacle := idle_obstacle(config):
                yield f"--additional-config {key}={value!r} ({obstacle})"
        elif key == TIER:
            if value not in TIER_CHOICES:
                yield f"--additional-config {key}={value!r} (it takes one of {TIER_CHOICES})"
        elif key not in INTERNAL and not (key in (AUTO_DRAFT, WIRE) and isinstance(value, bool)):
            hint = f"{AUTO_DRAFT} or {WIRE} takes true or false, and {IDLE} a number"
            yield f"--additional-config {key}={value!r} ({hint})"
