"""Warns, at start-up, of the engine flags that are accepted and have no effect on this platform.

They are not refused, because a command line that was written for a CUDA machine gives the same
answers without them. The flags that are refused are in `metal_plugin.platform.flags`.
"""

from dataclasses import MISSING, Field, fields

from vllm.config import EPLBConfig
from vllm.engine.arg_utils import EngineArgs

from metal_plugin.log import logger

# Fields of EngineArgs that only the parts of vLLM that this plugin replaces would read.
NO_EFFECT = (
    # Nothing is compiled by torch or Triton, and there are no CUDA graphs.
    "compilation_config",
    "optimization_level",
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "jit_monitor_mode",
    "jit_monitor_verbose",
    # These choose among vLLM's kernels, none of which runs.
    "attention_config",
    "kernel_config",
    "ir_op_priority",
    "enable_flashinfer_autotune",
    "sparse_indexer_topk_backend",
    "mamba_config",
    "mamba_backend",
    "mamba_prefill_backend",
    "mamba_ssu_algorithm",
    # These are options of vLLM's torch models, and the models here are MLX's.
    "engram_config",
    "swa_bounded_replay",
    "enable_hc_sp",
    "mm_encoder_tp_mode",
    # MLX reads the weights, and not vLLM's loaders.
    "pt_load_map_location",
    "shuffle_safetensors_files",
    "max_parallel_loading_workers",
    # A machine has one device, ranks talk through MLX, and replicas never wait for each other.
    "device_ids",
    "disable_custom_all_reduce",
    "enable_batch_sharded_sampling",
    "cpu_distributed_timeout_seconds",
    "disable_nccl_for_dp_synchronization",
    "dp_sync_interval",
    # The memory plan computes what images need from the config, and the GPU decodes no media.
    "skip_mm_profiling",
    "mm_ipc_gpu_memory_gb",
    # Sleep always drops all weights, and waking reads them from the checkpoint again.
    "sleep_mode_backend",
    "sleep_mode_offload_cudagraph",
    "sleep_preserve_parameter_names",
    "enable_nccl_comm_suspend",
    # The worker reports no timings for a request's trace.
    "collect_detailed_traces",
)

# Maps a field of EngineArgs that is refused to the fields that only tune it. Those pass every
# check when they are given without it, and then have no effect either.
TUNING_OF_REFUSED = {
    "decode_context_parallel_size": (
        "dcp_comm_backend",
        "dcp_q_replicate",
        "dcp_kv_cache_interleave_size",
        "cp_kv_cache_interleave_size",
    ),
    "enable_expert_parallel": (
        "all2all_backend",
        "enable_ep_weight_filter",
        "expert_placement_strategy",
    ),
    "enable_eplb": ("eplb_config",),
    "enable_elastic_ep": ("elastic_ep_max_dp_size",),
    "enable_dbo": ("dbo_decode_token_threshold", "dbo_prefill_token_threshold", "dbo_schedule"),
    "enable_fault_tolerance": ("fault_tolerance_config",),
    "cpu_offload_gb": ("offload_backend", "cpu_offload_params"),
    "offload_group_size": ("offload_num_in_group", "offload_prefetch_step", "offload_params"),
    "kv_offloading_size": ("kv_offloading_backend",),
    "kv_transfer_config": ("max_num_inflight_kv_loads", "max_async_kv_loads_per_step"),
    "use_replayssm": ("replayssm_buffer_len",),
    "enable_mamba_cache_stochastic_rounding": ("mamba_cache_philox_rounds",),
    "safetensors_load_strategy": (
        "safetensors_prefetch_num_threads",
        "safetensors_prefetch_block_size",
    ),
    "quantization": ("allow_deprecated_quantization",),
    # `mm_shm_cache_buffer_name` is left out: its default is random in each process, so it would
    # look given in an API server that got its arguments from another process.
    "mm_processor_cache_type": ("mm_shm_cache_max_object_size_mb",),
    "mm_encoder_attn_dtype": (
        "mm_encoder_fp8_scale_path",
        "mm_encoder_fp8_scale_save_path",
        "mm_encoder_fp8_scale_save_margin",
    ),
    "video_pruning_rate": ("video_pruning_method",),
}


def warn_of_ignored_flags(arguments: EngineArgs) -> None:
    """Log one warning that names the flags in `arguments` that have no effect, if there are any.

    A flag counts as given when its value differs from the default of its field, so this must run
    before `create_engine_config` has filled in the values that it derives.
    """
    ignored = set(NO_EFFECT).union(*TUNING_OF_REFUSED.values())
    flags = []
    for field in fields(arguments):
        value = getattr(arguments, field.name)
        if field.name in ignored and _is_given(field, value):
            flags.append(("--no-" if value is False else "--") + field.name.replace("_", "-"))
    if flags:
        logger.warning(
            "metal-plugin ignores %s, which %s no effect here. You can start without %s.",
            ", ".join(sorted(flags)),
            *(("has", "it") if len(flags) == 1 else ("have", "them")),
        )


def _is_given(field: Field[object], value: object) -> bool:
    """Return whether `value` is one that the user chose for this field of EngineArgs."""
    # vLLM writes this 0 into the default object. With several API servers, each of them then
    # builds its config from arguments that have been used once.
    if value is None or value == EPLBConfig(num_redundant_experts=0):
        return False
    # The default comes from the field, because `EngineArgs()` may look for vLLM's default model.
    return value != (field.default if field.default_factory is MISSING else field.default_factory())
