"""Every engine flag of vLLM's is honoured, refused by name, or named in a warning."""

import logging
import pickle
import re
import shlex
from collections import Counter
from dataclasses import fields

import pytest
from vllm import AsyncEngineArgs, EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from metal_plugin.log import logger
from metal_plugin.platform.flags import REFUSED_FLAGS
from metal_plugin.platform.ignored_flags import NO_EFFECT, TUNING_OF_REFUSED
from tests.support.arguments import serve_arguments
from tests.support.engine import DEFAULTS, engine


def words(text):
    return text.split()


# Our platform or worker honours these fields, though it may refuse some of their values.
HONOURED = words("""
    model revision download_dir ignore_patterns hf_token hf_overrides trust_remote_code dtype seed
    load_format config_format use_tqdm_on_load runner convert pooler_config enforce_eager
    max_model_len block_size kv_cache_dtype gpu_memory_utilization kv_cache_memory_bytes
    num_gpu_blocks_override enable_prefix_caching prefix_cache_retention_interval prefix_match_unit
    enable_mamba_shared_prefix_checkpoint max_num_seqs max_num_batched_tokens
    max_num_scheduled_tokens async_scheduling logprobs_mode logits_processors masked_token_ids
    reasoning_config enable_prompt_embeds enable_trace_replay enable_sleep_mode profiler_config
    additional_config speculative_config spec_method spec_model spec_tokens
    enable_lora max_loras max_cpu_loras max_lora_rank max_expert_lora_rank lora_dtype
    lora_target_modules language_model_only limit_mm_per_prompt mm_processor_kwargs
    tensor_parallel_size pipeline_parallel_size data_parallel_size data_parallel_size_local
    distributed_executor_backend distributed_timeout_seconds master_addr master_port nnodes
    node_rank checkpoint_prepare_on_startup
""")
# vLLM's front end, scheduler or executor applies these fields, so they work unchanged.
APPLIED_BY_VLLM = words("""
    served_model_name model_weights code_revision tokenizer tokenizer_mode tokenizer_revision
    skip_tokenizer_init tokens_only generation_config override_generation_config max_logprobs
    disable_sliding_window structured_outputs_config reasoning_parser reasoning_parser_plugin
    io_processor_plugin renderer_num_workers stream_interval fail_on_environ_validation
    allowed_local_media_path allowed_media_domains interleave_mm_strings media_io_kwargs
    mm_processor_cache_gb mm_hasher_algorithm mm_tensor_ipc mm_processor_device
    mm_device_do_normalize encoder_cache_size ec_manager_config disable_chunked_mm_input
    scheduler_cls scheduling_policy scheduler_reserve_full_isl watermark enable_chunked_prefill
    long_prefill_token_threshold long_prefill_token_threshold_adaptive prefill_schedule_interval
    cache_aware_admission_window cache_aware_admission_threshold pp_microbatch_min_tokens
    max_num_active_seqs max_num_queued_reqs max_num_queued_tokens async_scheduling_depth
    prefix_caching_hash_algo kv_events_config ec_events_config
    worker_cls worker_extension_cls enable_shm_tensor_arena shutdown_timeout watchdog_config
    data_parallel_address data_parallel_rpc_port data_parallel_start_rank data_parallel_hybrid_lb
    data_parallel_coordinator_startup_timeout_seconds _api_process_count _api_process_rank
    logging_config log_level enable_log_requests disable_log_stats aggregate_engine_logging
    enable_logging_iteration_details show_hidden_metrics_for_version otlp_traces_endpoint
    per_request_spec_decode_metrics kv_cache_metrics kv_cache_metrics_sample enable_mfu_metrics
    custom_histogram_buckets enable_mm_processor_stats
""")
# A feature's checks refuse these fields, when that feature is in use.
REFUSED_BY_A_FEATURE = words("""
    default_mm_loras fully_sharded_loras lora_split_k_reduction enable_lora_embedding_modules
    enable_tower_connector_lora specialize_active_lora enable_mixed_moe_lora_format
    enable_moe_shared_loras max_lora_cls_labels enable_mm_embeds mm_encoder_only
    mm_encoder_attn_backend mm_encoder_attn_dtype mm_processor_cache_type video_pruning_rate
    data_parallel_backend
""")
# The platform refuses each of these flags with this value, and its error names the flag.
REFUSED = """
    --prefill-context-parallel-size 2
    --decode-context-parallel-size 2 --tensor-parallel-size 4
    --distributed-executor-backend external_launcher
    --data-parallel-external-lb --data-parallel-rank 0 --data-parallel-size 2
    --enable-fault-tolerance --data-parallel-rank 0 --data-parallel-size 2
    --enable-expert-parallel
    --enable-dbo
    --ubatch-size 2
    --numa-bind
    --kv-cache-dtype fp8
    --kv-cache-dtype-skip-layers 0
    --kv-transfer-config '{"kv_connector": "ExampleConnector", "kv_role": "kv_both"}'
    --ec-transfer-config '{"ec_connector": "ECExampleConnector", "ec_role": "ec_consumer"}'
    --weight-transfer-config '{"backend": "ipc"}'
    --watermark-config '{"key": 1}'
    --diffusion-config '{"canvas_length": 8}'
    --aux-output-config '{"enable_return_routed_experts": true}'
    --enable-return-routed-experts
    --attention-backend FLASH_ATTN
    --moe-backend triton
    --linear-backend cutlass
    --monokernel
    --gdn-prefill-backend triton
    --kda-prefill-backend triton
    --kda-decode-backend triton
    --cpu-offload-gb 1
    --offload-group-size 2
    --kv-offloading-size 1 --no-enable-prefix-caching
    --kv-sharing-fast-prefill
    --mamba-cache-dtype float16
    --mamba-ssm-cache-dtype float16
    --mamba-block-size 32
    --disable-hybrid-kv-cache-manager
    --performance-mode throughput
    --profiler-config '{"profiler": "cuda"}'
    --profiler-config '{"max_iterations": 1}'
    --profiler-config '{"delay_iterations": 1}'
    --use-replayssm
    --load-format dummy
    --model-loader-extra-config '{"enable_multithread_load": true}'
    --safetensors-load-strategy eager
    --runner draft
    --model-impl vllm
    --model-class-overrides '{"Other": "other:Other"}'
    --hf-config-path MODEL
    --quantization fp8
    --quantization-config '{"linear": "fp8_per_tensor"}'
    --return-sampling-mask --logprobs-mode processed_logprobs
    --use-fp64-gumbel
    --enable-layerwise-nvtx-tracing
    --cudagraph-metrics
    --additional-config '{"other": 1}'
""".strip().splitlines()
# These flags end start-up with an error that has these words: either vLLM refuses them on our
# platform, or they turn on another flag that is refused.
REFUSED_IN_OTHER_WORDS = {
    "--enable-eplb": "load balancing is not supported",
    "--enable-elastic-ep": "only supported with enable_eplb",
    "--enable-extensible-kv-cache": "only supported on CUDA",
    "--enable-cumem-allocator": "cumem allocator is not supported",
    "--enable-mamba-cache-stochastic-rounding": "Stochastic rounding",
    "--ray-workers-use-nsight": "unless workers run with Ray",
    "--data-parallel-rank 0 --data-parallel-size 2": "does not support --data-parallel-external-lb",
    "--numa-bind-nodes 0": "does not support --numa-bind",
    "--numa-bind-cpus 0": "does not support --numa-bind",
}
# `vllm serve` turns this into servers with --data-parallel-rank, each of which is refused.
REFUSED_IN_CHILD_SERVERS = ["data_parallel_multi_port_external_lb"]
# This only tunes `--mm-processor-cache-type shm`, and its random default rules out a warning.
TUNING_WITHOUT_A_WARNING = ["mm_shm_cache_buffer_name"]
TUNING = [name for names in TUNING_OF_REFUSED.values() for name in names]


def field_of(command):
    """Return the field of EngineArgs that the first flag of a command line sets."""
    return command.split()[0].removeprefix("--").replace("-", "_")


def refused_fields():
    commands = [*REFUSED, *REFUSED_IN_OTHER_WORDS]
    here = {field_of(command) for command in commands} - set(HONOURED)
    return [*here, *REFUSED_BY_A_FEATURE, *REFUSED_IN_CHILD_SERVERS]


def test_every_engine_flag_is_accounted_for_once():
    groups = [HONOURED, APPLIED_BY_VLLM, refused_fields(), TUNING, TUNING_WITHOUT_A_WARNING]
    counts = Counter(name for group in [*groups, NO_EFFECT] for name in group)
    known = {field.name for field in fields(AsyncEngineArgs)}
    gained, lost = sorted(known - set(counts)), sorted(set(counts) - known)
    assert not gained, (
        f"vLLM's AsyncEngineArgs has gained {gained}. Find what reads each in vLLM's source. If "
        "the front end, the scheduler or the executor does, add it to APPLIED_BY_VLLM in this "
        "file. If vLLM's worker or models do, then implement it and add it to HONOURED, or refuse "
        "it in platform/flags.py and add it to REFUSED, or, if it is safe to go without, add it "
        "to platform/ignored_flags.py."
    )
    assert not lost, (
        f"vLLM's AsyncEngineArgs has lost {lost}. Remove each from this file, from "
        "platform/flags.py or platform/ignored_flags.py, and from any code or docs that use it."
    )
    repeated = [name for name, count in counts.items() if count > 1]
    assert not repeated, f"{repeated} are listed more than once. Keep each in one group."


def test_tuning_flags_tune_something_that_is_refused():
    assert set(TUNING_OF_REFUSED) <= set(refused_fields())


def test_every_flag_of_the_refused_table_is_tried():
    tried = {command.split()[0] for command in REFUSED}
    assert set(re.findall(r"--[\w-]+", " ".join(REFUSED_FLAGS))) <= tried


@pytest.fixture(scope="module")
def folder(checkpoint):
    # vLLM lets the flags for experts and for external load balancing through only for an MoE.
    return checkpoint("qwen3_moe", architectures=["Qwen3MoeForCausalLM"])


@pytest.fixture(scope="module")
def parse(folder):
    """parse(command) gives the EngineArgs of a command line, for a tiny model."""

    def parse(command):
        # A parser's default objects are shared by all that it parses, and vLLM changes some.
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        flags = shlex.split(f"--model MODEL --skip-tokenizer-init {command}")
        flags = [str(folder) if flag == "MODEL" else flag for flag in flags]
        return EngineArgs.from_cli_args(parser.parse_args(flags))

    return parse


@pytest.mark.parametrize("command", REFUSED, ids=field_of)
def test_a_refused_flag_is_named(parse, command):
    flag = command.split()[0]
    with pytest.raises(ValueError, match=rf"metal-plugin does not support [^\[]*{flag}[ ,.]"):
        parse(command).create_engine_config()


@pytest.mark.parametrize("command", REFUSED_IN_OTHER_WORDS, ids=field_of)
def test_a_flag_that_is_refused_in_other_words(parse, command):
    with pytest.raises(ValueError, match=REFUSED_IN_OTHER_WORDS[command]):
        parse(command).create_engine_config()


@pytest.fixture
def warnings():
    """A list that gains the text of each warning that the plugin logs."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


# Flags that have no effect, each with a value other than its default. Those that vLLM accepts
# only for certain models, or together with other flags, are left out.
IGNORED = """
    --compilation-config '{"mode": 3}' --optimization-level 3 --cudagraph-capture-sizes 1 2
    --max-cudagraph-capture-size 2 --jit-monitor-mode error --jit-monitor-verbose
    --attention-config '{"flash_attn_version": 2}' --kernel-config '{"enable_jit_warmup": false}'
    --ir-op-priority '{"rms_norm": ["native"]}' --enable-flashinfer-autotune
    --sparse-indexer-topk-backend torch --mamba-backend flashinfer --no-swa-bounded-replay
    --enable-hc-sp --mm-encoder-tp-mode data --pt-load-map-location cuda
    --shuffle-safetensors-files --max-parallel-loading-workers 2 --device-ids 1
    --disable-custom-all-reduce --cpu-distributed-timeout-seconds 5 --dp-sync-interval 2
    --disable-nccl-for-dp-synchronization --skip-mm-profiling --mm-ipc-gpu-memory-gb 1
    --sleep-mode-backend other --sleep-mode-offload-cudagraph --sleep-preserve-parameter-names a
    --enable-nccl-comm-suspend --dcp-comm-backend a2a --dcp-q-replicate
    --dcp-kv-cache-interleave-size 2 --cp-kv-cache-interleave-size 2
    --all2all-backend deepep_low_latency --enable-ep-weight-filter
    --expert-placement-strategy round_robin --eplb-config '{"window_size": 5}'
    --elastic-ep-max-dp-size 2 --dbo-decode-token-threshold 8 --dbo-prefill-token-threshold 8
    --dbo-schedule dispatch-combine-overlap --offload-backend uva --cpu-offload-params a
    --offload-num-in-group 2 --offload-prefetch-step 2 --offload-params a
    --kv-offloading-backend lmcache --max-num-inflight-kv-loads 1 --max-async-kv-loads-per-step 1
    --replayssm-buffer-len 8 --mamba-cache-philox-rounds 2 --safetensors-prefetch-num-threads 2
    --safetensors-prefetch-block-size 4096 --allow-deprecated-quantization
    --mm-encoder-fp8-scale-save-margin 2 --video-pruning-method vidcom2
"""


def test_ignored_flags_are_accepted_and_named_in_one_warning(parse, warnings):
    parse(f"{IGNORED} --enforce-eager --max-num-seqs 4").create_engine_config()
    (warning,) = warnings
    assert re.findall(r"--[\w-]+", warning) == sorted(re.findall(r"--[\w-]+", IGNORED))


def test_the_warning_from_python(folder, warnings):
    EngineArgs(str(folder), **DEFAULTS, compilation_config={"mode": 3}).create_engine_config()
    assert warnings == [
        "metal-plugin ignores --compilation-config, which has no effect here. You can start "
        "without it."
    ]


def test_a_plain_vllm_serve_gets_no_warning(folder, warnings):
    args = serve_arguments(folder, "--skip-tokenizer-init")
    args.model = args.model_tag
    AsyncEngineArgs.from_cli_args(args).create_engine_config()
    # With several API servers, each gets a copy of the arguments that the first process has used,
    # and has a different default for this name.
    args.mm_shm_cache_buffer_name = "of_the_first_process"
    pickle.loads(pickle.dumps(AsyncEngineArgs.from_cli_args(args))).create_engine_config()
    assert warnings == []


def test_a_plain_llm_gets_no_warning(folder, warnings):
    with engine(folder, record=False):
        assert warnings == []
