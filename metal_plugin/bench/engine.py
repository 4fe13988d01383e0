"""Starts vLLM's engine in this process, with no more context or cache than the workloads need."""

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

# Each KV cache group gets this many extra blocks for each stream, and for the pool as a whole.
# With fewer spare blocks in the pool, the memory plan would lower the tokens in a step.
_SPARE_STREAM_BLOCKS, _SPARE_POOL_BLOCKS = 2, 4


class _Parser(FlexibleArgumentParser):
    """Raises ValueError on a bad flag, where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(
            f"{message}. After MODEL come the flags of `metal-plugin bench --help`, and the "
            "engine's from `vllm serve --help=all`."
        )


def parse_flags(model: str, flags: Sequence[str], num_streams: int) -> EngineArgs:
    """Parse the user's engine flags. By default, `max_num_seqs` is `num_streams`."""
    parser = EngineArgs.add_cli_args(_Parser(allow_abbrev=False))
    parser.set_defaults(model=model, max_num_seqs=num_streams, skip_tokenizer_init=True)
    parsed = parser.parse_args(list(flags))
    if parsed.model != model:
        parser.error("--model names a second model")
    if parsed.tensor_parallel_size * parsed.pipeline_parallel_size * parsed.data_parallel_size > 1:
        raise ValueError("It runs one worker. Start a server with several, and pass --against.")
    return EngineArgs.from_cli_args(parsed)


def fit_context(
    engine_args: EngineArgs, config: VllmConfig, workloads: Sequence[Workload]
) -> list[Workload]:
    """Return the workloads with their prompts clipped to fit the model's context.

    Unless the user passed `--max-model-len`, this also lowers `max_model_len` in `config` to the
    length of the longest conversation.
    """
    model_config = config.model_config
    clipped = [workload.clipped(model_config.max_model_len) for workload in workloads]
    if engine_args.max_model_len is None:
        longest = max(max(workload.prompts) + workload.growth for workload in clipped)
        model_config.max_model_len = model_config.original_max_model_len = longest
    return clipped


def start_engine(config: VllmConfig, workloads: Sequence[Workload]) -> LLMEngine:
    """Start the engine. Unless a flag sizes the KV cache, it just fits the largest workload."""
    cache_config, model_config = config.cache_config, config.model_config

    def num_blocks(workload: Workload, block_size: int) -> int:
        """Return how many blocks the workload needs in one KV cache group."""
        seq_lens = [prompt_len + workload.growth for prompt_len in workload.prompts]
        if model_config.original_max_model_len > 0:
            # vLLM refuses to start unless the cache can hold one sequence of `max_model_len`.
            seq_lens[seq_lens.index(max(seq_lens))] = model_config.max_model_len
        per_stream = (-(-seq_len // block_size) + _SPARE_STREAM_BLOCKS for seq_len in seq_lens)
        return _SPARE_POOL_BLOCKS + sum(per_stream)

    class Executor(UniProcExecutor):
        def determine_available_memory(self) -> list[int]:
            """Set the number of blocks. No earlier call knows the model's KV cache groups."""
            size_flags = (cache_config.kv_cache_memory_bytes, cache_config.gpu_memory_utilization)
            if size_flags == (None, None) and cache_config.num_gpu_blocks_override is None:
                groups = cache_groups(self.driver_worker.worker.layers, config)
                cache_config.num_gpu_blocks_override = max(
                    sum(num_blocks(workload, group.block_size) for group in groups)
                    for workload in workloads
                )
            return super().determine_available_memory()

    return LLMEngine(config, Executor, log_stats=False, usage_context=UsageContext.LLM_CLASS)
