"""The part of a model that one rank holds."""

from collections.abc import Sequence

import mlx.nn as nn

from metal_plugin.cache.layers import Layer
from metal_plugin.models.probe import whole_model
from metal_plugin.models.seam import ServedModel
from metal_plugin.parallel.ranks import Ranks


class Share:
    """All of it. The methods are called in their order, each time that the model is loaded."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def take(self, module: nn.Module) -> None:
        """Drop the other ranks' weights, none of which has been read yet."""

    def serve(self, module: nn.Module) -> ServedModel:
        """The model to probe."""
        return whole_model(module)

    def fitted(self) -> None:
        """The probe is done."""

    def connect(self) -> None:
        """From now on, every call of the model is a step that all the ranks take."""

    def stack(self, layers: Sequence[Layer]) -> tuple[list[Layer], range]:
        """The cache layers of the whole model, and which of them are these."""
        return list(layers), range(len(layers))
