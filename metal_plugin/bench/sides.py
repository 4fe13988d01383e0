"""The two sides that run in this process, on one copy of the weights."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import LRUPromptCache
from mlx_lm.sample_utils import make_sampler
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.llm_engine import LLMEngine

import shim_torch
from metal_plugin.bench.figures import Reply, Turns
from metal_plugin.bench.workloads import Workload
from metal_plugin.models.loading import build_module, weight_bytes

Prompts = list[list[int]]  # one for each stream
_MLX_LM_BATCH = 32  # its default


def mlx_limits() -> tuple[int, int]:
    """On all memory, and on the cache of free buffers. MLX tells them only as they are set."""
    memory, cache = mx.set_memory_limit(2**62), mx.set_cache_limit(0)
    mx.set_memory_limit(memory)
    mx.set_cache_limit(cache)
    return memory, cache


def set_mlx_limits(limits: tuple[int, int]) -> None:
    mx.set_memory_limit(limits[0])
    mx.set_cache_limit(limits[1])


class Side(ABC):
    resident: int  # the bytes that it holds between requests
    limits: tuple[int, int]  # those that it would run under alone
    stream: mx.Stream | None = None

    def run(self, workload: Workload, additions: Sequence[Prompts]) -> tuple[Turns, int]:
        """Each turn adds to the conversations so far. Returns the replies and the peak bytes."""
        set_mlx_limits(self.limits)
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        turns: Turns = []
        histories: Prompts = [[] for _ in workload.prompts]
        for added in additions:
            prompts = [old + new for old, new in zip(histories, added, strict=True)]
            turns.append(self.generate(workload, prompts, last=len(turns) + 1 == len(additions)))
            histories = [old + new.tokens for old, new in zip(prompts, turns[-1], strict=True)]
        mx.synchronize(self.stream)  # A step that was queued ahead must not run in another's time.
        return turns, self.resident + max(0, mx.get_peak_memory() - before)

    @abstractmethod
    def generate(self, workload: Workload, prompts: Prompts, last: bool) -> list[Reply]: ...


class Ours(Side):
    def __init__(self, engine: LLMEngine, resident: int, drafts: bool = True) -> None:
        self._engine, self.resident, self.limits = engine, resident, mlx_limits()
        self._runner = engine.model_executor.driver_worker.worker.runner
        self._speculator = self._runner.speculator if drafts else None

    def run(self, workload: Workload, additions: Sequence[Prompts]) -> tuple[Turns, int]:
        self._engine.reset_prefix_cache()
        self._runner.speculator = self._speculator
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
        for name, prompt in zip(replies, prompts, strict=True):
            self._engine.add_request(name, {"type": "token", "prompt_token_ids": prompt}, params)
        while self._engine.has_unfinished_requests():
            outputs, now = self._engine.step(), time.perf_counter()
            for output in outputs:
                replies[output.request_id].add(now, output.outputs[0].token_ids)
        return list(replies.values())


class MlxLm(Side):
    def __init__(self, generator: BatchGenerator, limits: tuple[int, int]) -> None:
        self._generator, self.limits, self.stream = generator, limits, generator.stream
        self.resident = weight_bytes(generator.model)
        self._caches = LRUPromptCache()  # as its server keeps between turns

    def generate(self, workload: Workload, prompts: Prompts, last: bool) -> list[Reply]:
        sent, count = time.perf_counter(), len(prompts)
        caches, rests = zip(
            *(self._caches.fetch_nearest_cache("", p) for p in prompts), strict=True
        )
        uids = self._generator.insert(
            list(rests),
            max_tokens=[workload.max_tokens] * count,
            caches=list(caches),
            all_tokens=[p[: len(p) - len(rest)] for p, rest in zip(prompts, rests, strict=True)],
            samplers=[make_sampler(workload.temperature, workload.top_p)] * count,
        )
        del caches
        self._caches = LRUPromptCache(max_size=count)
        replies = {uid: Reply(sent) for uid in uids}
        while count:
            responses, now = self._generator.next_generated(), time.perf_counter()
            for response in responses:
                replies[response.uid].add(now, [response.token])
                count -= response.finish_reason is not None
                if response.finish_reason and not last:
                    self._caches.insert_cache("", response.all_tokens, response.prompt_cache)
        return list(replies.values())


def plain_twin(served: nn.Module, folder: Path, config: ModelConfig) -> nn.Module:
    """mlx-lm's model untouched. Only the weights that `served` has reshaped are read again."""
    dtype = shim_torch.mlx_dtype(config.dtype)
    module = build_module(folder, dtype, config.hf_overrides, config.trust_remote_code)
    loaded = dict(tree_flatten(served.parameters()))

    def shared(path: str, lazy: mx.array) -> mx.array:
        ours = loaded.get(path, lazy)
        return ours if (ours.shape, ours.dtype) == (lazy.shape, lazy.dtype) else lazy

    module.update(tree_map_with_path(shared, module.parameters()))
    mx.eval(module.parameters())
    return module


@contextmanager
def batch_generator(module: nn.Module, streams: int) -> Iterator[BatchGenerator]:
    """Use one for a whole run. Each moves the wired limit twice, which is safe only when idle."""
    mx.synchronize()
    generator = BatchGenerator(module, completion_batch_size=max(_MLX_LM_BATCH, streams))
    try:
        yield generator
    finally:
        mx.synchronize()
        generator.close()
