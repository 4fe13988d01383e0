"""Starts vLLM's engine in this process, no larger than the workloads need."""

from collections.abc import Sequence
from typing import NoReturn

from vllm import EngineArgs
from vllm.config import VllmConfig
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from metal_plugin.bench.workloads import Workload
from metal_plugin.cache.specs import cache_groups

# In each cache group. With fewer for the pool, the memory plan would shorten its steps.
_SPARE_STREAM_BLOCKS, _SPARE_POOL_BLOCKS = 2, 4


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(
            f"{message}. After MODEL come the flags of `metal-plugin bench --help`, and the "
            "engine's from `vllm serve --help=all`."
        )


def parse_flags(model: str, flags: Sequence[str], streams: int) -> EngineArgs:
    parser = EngineArgs.add_cli_args(_Parser(allow_abbrev=False))
    parser.set_defaults(model=model, max_num_seqs=streams, skip_tokenizer_init=True)
    parsed = parser.parse_args(list(flags))
    if parsed.model != model:
        parser.error("--model names a second model")
    if parsed.tensor_parallel_size * parsed.pipeline_parallel_size * parsed.data_parallel_size > 1:
        raise ValueError("It runs one worker. Start a server with several, and pass --against.")
    return EngineArgs.from_cli_args(parsed)


def fit_context(
    arguments: EngineArgs, config: VllmConfig, workloads: Sequence[Workload]
) -> list[Workload]:
    """Clips the workloads to the model's context, and by default the context to them."""
    model = config.model_config
    clipped = [workload.clipped(model.max_model_len) for workload in workloads]
    if arguments.max_model_len is None:
        longest = max(max(workload.prompts) + workload.growth for workload in clipped)
        model.max_model_len = model.original_max_model_len = longest
    return clipped


def start_engine(config: VllmConfig, workloads: Sequence[Workload]) -> LLMEngine:
    cache, model = config.cache_config, config.model_config

    def num_blocks(workload: Workload, block_size: int) -> int:
        lengths = [prompt + workload.growth for prompt in workload.prompts]
        if model.original_max_model_len > 0:  # vLLM wants room for one whole context.
            lengths[lengths.index(max(lengths))] = model.max_model_len
        return _SPARE_POOL_BLOCKS + sum(-(-n // block_size) + _SPARE_STREAM_BLOCKS for n in lengths)

    class Executor(UniProcExecutor):
        def determine_available_memory(self) -> list[int]:
            """The first call at which the model's layers, and so its blocks, are known."""
            given = (cache.kv_cache_memory_bytes, cache.gpu_memory_utilization)
            if given == (None, None) and cache.num_gpu_blocks_override is None:
                groups = cache_groups(self.driver_worker.worker.layers, config)
                cache.num_gpu_blocks_override = max(
                    sum(num_blocks(workload, group.block_size) for group in groups)
                    for workload in workloads
                )
            return super().determine_available_memory()

    return LLMEngine(config, Executor, log_stats=False, usage_context=UsageContext.LLM_CLASS)
