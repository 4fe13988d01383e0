"""What the memory plan needs to know about a model and its features."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import mlx.nn as nn

from metal_plugin.arrays import weight_bytes
from metal_plugin.cache.layers import Layer


class MemoryProfile(NamedTuple):
    """The model's loader starts the profile, and each feature adds to it. Sizes are in bytes."""

    layers: Sequence[Layer]
    weights: int
    num_logits: int  # The width of a row of logits.
    step_token: int  # Activations, for each token of a step.
    held_token: int = 0  # What command buffers in flight can hold besides, for each such token.
    sequence: int = 0  # What features keep for each running request.
    scratch: int = 0  # What features need once, whatever the size of the step.
    score_pair: int = 0  # Attention scores, for each token of a step times each of the context.
    draft_rows: int = 0  # The rows of logits that drafts may add to a step.
    draft_row_bytes: int = 0  # What each of those rows holds besides its logits.
    min_step_tokens: int = 0  # Unless the user sets the size of a step, it is at least this.
    stage_layers: range | None = None  # The layers that this pipeline stage holds, if not all.

    def with_modules(self, modules: Iterable[nn.Module]) -> "MemoryProfile":
        """Return this profile with the weights of some more modules."""
        return self._replace(weights=self.weights + sum(map(weight_bytes, modules)))
