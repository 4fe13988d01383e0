"""Tensor parallelism: every rank has a slice of each layer, cut by mlx-lm's own `shard`."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from metal_plugin.parallel.share import Share
from metal_plugin.sampling.sampler import Sampler, SamplerOutput


class Slice(Share):
    def take(self, module: nn.Module) -> None:
        try:
            module.shard(self.ranks.group)
            # Heads that do not divide show only in a call. Nothing is evaluated.
            module(mx.array([[1, 2]]), cache=make_prompt_cache(module))
        except Exception as error:  # Each model checks its sizes in its own way.
            raise ValueError(
                f"mlx-lm cannot divide this model by --tensor-parallel-size {self.ranks.size}: "
                f"{str(error).rstrip('.')}. Choose another size, or use --pipeline-parallel-size."
            ) from error


class AgreedSampler(Sampler):
    """Takes rank 0's tokens, on the device. Unlike chips can round to different ones."""

    def __init__(self, config: Any, group: Any) -> None:
        super().__init__(config)
        self._group = group

    def sample(self, *arguments: Any) -> SamplerOutput:
        sampled = super().sample(*arguments)
        if not sampled.sampled_token_ids.size:
            return sampled
        # A product, so that every rank still runs the collectives behind its own tokens.
        own = sampled.sampled_token_ids * int(self._group.rank() == 0)
        return sampled._replace(sampled_token_ids=mx.distributed.all_sum(own, group=self._group))
