"""Tensor parallelism: every rank has a slice of each layer, cut by mlx-lm's own `shard` method."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput

from metal_plugin.parallel.ranks import Ranks
from metal_plugin.parallel.shard import Shard
from metal_plugin.sampling.sampler import Sampler, SamplerOutput, SamplingState


class TensorShard(Shard):
    def drop_other_weights(self, module: nn.Module) -> None:
        try:
            module.shard(self.ranks.group)
            # Heads that do not divide show only in a call. Nothing is evaluated.
            module(mx.array([[1, 2]]), cache=make_prompt_cache(module))
        except Exception as error:  # Each model checks its sizes in its own way.
            raise ValueError(
                f"mlx-lm cannot divide this model by --tensor-parallel-size {self.ranks.size}: "
                f"{str(error).rstrip('.')}. Choose another size, or use --pipeline-parallel-size."
            ) from error

    def make_sampler(self, vllm_config: VllmConfig) -> Sampler:
        return _FirstRankSampler(vllm_config, self.ranks)


class _FirstRankSampler(Sampler):
    """Gives every rank the tokens of rank 0, since different chips can round to different ones."""

    def __init__(self, vllm_config: VllmConfig, ranks: Ranks) -> None:
        super().__init__(vllm_config)
        self._ranks = ranks

    def sample(
        self,
        logits: mx.array,
        states: Sequence[SamplingState],
        positions: Sequence[int],
        grammar_output: GrammarOutput | None,
    ) -> SamplerOutput:
        sampled = super().sample(logits, states, positions, grammar_output)
        if not sampled.sampled_token_ids.size:
            return sampled
        # Multiply and do not select, so that every rank still evaluates its own tokens, and with
        # them the collectives that the others are waiting in.
        addend = sampled.sampled_token_ids * int(self._ranks.rank == 0)
        agreed = mx.distributed.all_sum(addend, group=self._ranks.group)
        return sampled._replace(sampled_token_ids=agreed)
