"""What the model runner asks of a loaded model."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.cache.layers import Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch
from metal_plugin.kernels.moe import Moe
from metal_plugin.kernels.tuning import Tuning


class StepKernels(NamedTuple):
    """The forward context's record for the modules that have no cache to lead them to the pool."""

    tuning: Tuning
    moe: Moe


class Model(ABC):
    """An MLX module that can run on a packed step."""

    module: nn.Module
    layers: list[Layer]  # What the model caches, in the order of the pool's layers.

    @abstractmethod
    def forward(
        self, batch: InputBatch, pool: KVPool, context: ForwardContext | None = None
    ) -> mx.array:
        """Return the last hidden state of every row, as [num_tokens, 1, hidden_size]."""

    @abstractmethod
    def compute_logits(self, hidden_states: mx.array, logits_indices: np.ndarray) -> mx.array:
        """Return the logits of some rows, in ascending order, as [num_rows, vocab_size]."""

    def logits(
        self, batch: InputBatch, pool: KVPool, context: ForwardContext | None = None
    ) -> mx.array:
        """Run the model, and return the logits of the batch's `logits_indices`."""
        return self.compute_logits(self.forward(batch, pool, context), batch.logits_indices)
