"""The part of a model that one worker holds."""

from collections.abc import Sequence

import mlx.nn as nn
from vllm.config import VllmConfig

from metal_plugin.cache.layers import Layer
from metal_plugin.models.probe import whole_model
from metal_plugin.models.seam import DecoderModel
from metal_plugin.parallel.ranks import ALONE, Ranks
from metal_plugin.sampling.sampler import Sampler


class Shard:
    """The shard of a single worker, which holds the whole model. Subclasses divide it.

    The loader calls the first four methods in their order, each time that it loads the model.
    """

    def __init__(self, ranks: Ranks = ALONE) -> None:
        self.ranks = ranks

    def drop_other_weights(self, module: nn.Module) -> None:
        """Remove the other ranks' weights from a module, before any weight is read."""

    def make_model(self, module: nn.Module) -> DecoderModel:
        """Trace this shard's layers, and return the model to probe."""
        return whole_model(module)

    def finish_probe(self) -> None:
        """Free whatever only the probe needed."""

    def connect(self) -> None:
        """From now on, treat every call of the model as a step that all the ranks take together."""

    def all_layers(self, layers: Sequence[Layer]) -> tuple[list[Layer], range]:
        """Given this shard's cache layers, return the whole model's and their range in it."""
        return list(layers), range(len(layers))

    def make_sampler(self, vllm_config: VllmConfig) -> Sampler:
        return Sampler(vllm_config)
