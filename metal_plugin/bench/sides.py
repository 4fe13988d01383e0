"""The two sides of the benchmark that run in this process: the plugin and mlx-lm.

They share one copy of the weights.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import LRUPromptCache
from mlx_lm.sample_utils import make_sampler
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.llm_engine import LLMEngine

import shim_torch
from metal_plugin.arrays import named_parameters, weight_bytes
from metal_plugin.bench.figures import Reply, Turns
from metal_plugin.bench.workloads import Workload
from metal_plugin.features.interface import Speculator
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.loading import build_module, read_weights

Prompts = list[list[int]]  # The token ids of one prompt for each stream.
_MLX_LM_BATCH_SIZE = 32  # This is mlx-lm's default for `completion_batch_size`.


class MlxLimits(NamedTuple):
    """MLX's process-wide limits, in bytes."""

    memory: int  # The limit on all of MLX's memory.
    cache: int  # The limit on the free buffers that MLX keeps for reuse.


def mlx_limits() -> MlxLimits:
    """Return the current limits. MLX reveals one only when it is set, so each is set and reset."""
    limits = MlxLimits(mx.set_memory_limit(2**62), mx.set_cache_limit(0))
    set_mlx_limits(limits)
    return limits


def set_mlx_limits(limits: MlxLimits) -> None:
    mx.set_memory_limit(limits.memory)
    mx.set_cache_limit(limits.cache)


class Side(ABC):
    """A way to generate tokens in this process, whose time and memory are measured."""

    resident: int  # The bytes that the side holds between requests.
    limits: MlxLimits  # The limits that the side would run under in a process of its own.
    stream: mx.Stream | None = None  # The MLX stream that it computes on, if not the default.

    def run(self, workload: Workload, additions: Sequence[Prompts]) -> tuple[Turns, int]:
        """Run one round of a workload, and return the replies and the peak memory in bytes.

        `additions` has the tokens that each turn appends to each stream's conversation so far.
        """
        set_mlx_limits(self.limits)
        mx.reset_peak_memory()
        active_before = mx.get_active_memory()
        turns: Turns = []
        histories: Prompts = [[] for _ in workload.prompts]
        for added in additions:
            prompts = [old + new for old, new in zip(histories, added, strict=True)]
            turns.append(self.generate(workload, prompts, last=len(turns) + 1 == len(additions)))
            histories = [old + new.token_ids for old, new in zip(prompts, turns[-1], strict=True)]
        # A step that was queued ahead must finish now, and not on the next side's time.
        mx.synchronize(self.stream)
        return turns, self.resident + max(0, mx.get_peak_memory() - active_before)

    @abstractmethod
    def generate(self, workload: Workload, prompts: Prompts, last: bool) -> list[Reply]:
        """Generate a reply to all the prompts at once. `last` is true in a round's final turn."""


class Ours(Side):
    """The plugin, through vLLM's engine. With `drafts` false, it runs without speculation."""

    def __init__(self, engine: LLMEngine, resident: int, drafts: bool = True) -> None:
        self._engine, self.resident, self.limits = engine, resident, mlx_limits()
        self._runner = engine.model_executor.driver_worker.worker.model_runner
        features = self._runner.loaded.features
        self._features = [f for f in features if drafts or not isinstance(f, Speculator)]

    def run(self, workload: Workload, additions: Sequence[Prompts]) -> tuple[Turns, int]:
        self._engine.reset_prefix_cache()
        self._runner.loaded.features = self._features
        return super().run(workload, additions)

    def generate(self, workload: Workload, prompts: Prompts, last: bool) -> list[Reply]:
        sent = time.perf_counter()
        params = SamplingParams(
            max_tokens=workload.max_tokens,
            temperature=workload.temperature,
            top_p=workload.top_p,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        replies = {str(stream): Reply(sent) for stream in range(len(prompts))}
        for req_id, prompt in zip(replies, prompts, strict=True):
            self._engine.add_request(req_id, {"type": "token", "prompt_token_ids": prompt}, params)
        while self._engine.has_unfinished_requests():
            outputs, now = self._engine.step(), time.perf_counter()
            for output in outputs:
                replies[output.request_id].add(now, output.outputs[0].token_ids)
        return list(replies.values())


class MlxLm(Side):
    """mlx-lm's own batched generation, with a prompt cache between turns as its server has."""

    def __init__(self, generator: BatchGenerator, limits: MlxLimits) -> None:
        self._generator, self.limits, self.stream = generator, limits, generator.stream
        self.resident = weight_bytes(generator.model)
        self._caches = LRUPromptCache()

    def generate(self, workload: Workload, prompts: Prompts, last: bool) -> list[Reply]:
        sent, num_running = time.perf_counter(), len(prompts)
        caches, uncached = zip(
            *(self._caches.fetch_nearest_cache("", prompt) for prompt in prompts), strict=True
        )
        uids = self._generator.insert(
            list(uncached),
            max_tokens=[workload.max_tokens] * len(prompts),
            caches=list(caches),
            all_tokens=[
                prompt[: len(prompt) - len(rest)]
                for prompt, rest in zip(prompts, uncached, strict=True)
            ],
            samplers=[make_sampler(workload.temperature, workload.top_p)] * len(prompts),
        )
        # The previous turn's caches are dropped here, so that they do not add to the peak memory.
        del caches
        self._caches = LRUPromptCache(max_size=len(prompts))
        replies = {uid: Reply(sent) for uid in uids}
        while num_running:
            responses, now = self._generator.next_generated(), time.perf_counter()
            for response in responses:
                replies[response.uid].add(now, [response.token])
                num_running -= response.finish_reason is not None
                if response.finish_reason and not last:
                    self._caches.insert_cache("", response.all_tokens, response.prompt_cache)
        return list(replies.values())


def load_mlx_lm_model(served: nn.Module, checkpoint: Checkpoint, config: ModelConfig) -> nn.Module:
    """Return the model as mlx-lm builds it, sharing its weights with the plugin's `served` model.

    A weight is read from the checkpoint again only if `served` lacks it or holds it in another
    shape or dtype.
    """
    dtype = shim_torch.mlx_dtype(config.dtype)
    overrides, trusted = config.hf_overrides, config.trust_remote_code
    module = build_module(checkpoint, dtype, overrides, trusted, None, config.max_model_len)
    loaded = named_parameters(served)
    shared = {
        path: weight
        for path, lazy in named_parameters(module).items()
        if (weight := loaded.get(path)) is not None
        and (weight.shape, weight.dtype) == (lazy.shape, lazy.dtype)
    }
    module.load_weights(list(shared.items()), strict=False)
    read_weights(module, progress=False, skip=shared)
    return module


@contextmanager
def batch_generator(module: nn.Module, streams: int) -> Iterator[BatchGenerator]:
    """Open mlx-lm's `BatchGenerator`, and close it afterwards. Use one for a whole benchmark.

    A generator changes MLX's wired limit when it opens and when it closes, which is safe only
    while the device is idle.
    """
    mx.synchronize()
    generator = BatchGenerator(module, completion_batch_size=max(_MLX_LM_BATCH_SIZE, streams))
    try:
        yield generator
    finally:
        mx.synchronize()
        generator.close()
