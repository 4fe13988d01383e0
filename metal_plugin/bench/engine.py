"""Starts vLLM's engine in this process, with no more context or cache than the workloads need."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

from vllm import EngineArgs
from vllm.config import VllmConfig
from vllm.tokenizers import TokenizerLike, get_tokenizer
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from metal_plugin.bench.edit import edit_texts
from metal_plugin.bench.workloads import Workload
from metal_plugin.cache.specs import cache_groups
from metal_plugin.models.checkpoint import Checkpoint, fetch_checkpoint
from metal_plugin.platform.auto_draft import draft_by_default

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


class Setup(NamedTuple):
    """What is known before the engine starts."""

    config: VllmConfig
    checkpoint: Checkpoint
    tokenizer: TokenizerLike | None
    workloads: list[Workload]  # These have their lengths, and fit in the context.
    clipped: set[str]  # The names of those whose prompts had to be shortened for that.


def set_up(
    model: str,
    workloads: Sequence[Workload],
    flags: Sequence[str],
    server_drafts: bool,
    wants_tokenizer: bool = False,
) -> Setup:
    """Fetch the model and make the config. `server_drafts` adds the drafts of `vllm serve`."""
    num_streams = max(1, *(len(workload.prompts) for workload in workloads))
    engine_args = _parse_flags(model, flags, num_streams)
    if server_drafts:
        draft_by_default(engine_args)
    config = engine_args.create_engine_config(UsageContext.LLM_CLASS)
    model_config, tokenizer = config.model_config, None
    checkpoint = fetch_checkpoint(config, model_config)
    texts = [workload.name for workload in workloads if workload.text]
    if (wants_tokenizer or texts) and (checkpoint.folder / "tokenizer_config.json").exists():
        tokenizer = get_tokenizer(
            model_config.tokenizer, trust_remote_code=model_config.trust_remote_code
        )
        workloads = [_with_lengths(each, tokenizer) if each.text else each for each in workloads]
    elif texts:
        raise ValueError(f"The {texts[0]} workload needs a tokenizer, and {model} has none.")
    fitted = _fit_context(engine_args, config, workloads)
    clipped = {workload.name for workload in fitted if workload not in workloads}
    return Setup(config, checkpoint, tokenizer, fitted, clipped)


def encode_prompt(workload: Workload, tokenizer: TokenizerLike) -> list[int]:
    """Return the tokens of a workload's text. An edit's has its special tokens already."""
    return tokenizer.encode(workload.text, add_special_tokens=not workload.edited)


def _with_lengths(workload: Workload, tokenizer: TokenizerLike) -> Workload:
    """Return a workload that has a text, as this tokenizer's model is given it."""
    if workload.edited:
        text, edited = edit_texts(tokenizer)
        max_tokens = len(tokenizer.encode(edited, add_special_tokens=False))
        workload = replace(workload, text=text, edited=edited, max_tokens=max_tokens)
    return replace(workload, prompts=(len(encode_prompt(workload, tokenizer)),))


def _parse_flags(model: str, flags: Sequence[str], num_streams: int) -> EngineArgs:
    """Parse the user's engine flags. By default, `max_num_seqs` is `num_streams`."""
    parser = EngineArgs.add_cli_args(_Parser(allow_abbrev=False))
    parser.set_defaults(model=model, max_num_seqs=num_streams, skip_tokenizer_init=True)
    parsed = parser.parse_args(list(flags))
    if parsed.model != model:
        parser.error("--model names a second model")
    if parsed.tensor_parallel_size * parsed.pipeline_parallel_size * parsed.data_parallel_size > 1:
        raise ValueError("It runs one worker. Start a server with several, and pass --against.")
    return EngineArgs.from_cli_args(parsed)


def _fit_context(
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
