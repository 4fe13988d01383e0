"""An adapter's weights, in the form that a step multiplies by."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx


class LoRAWeights(NamedTuple):
    """One layer's two factors. For a layer of experts, each has a leading axis of experts."""

    lora_a: mx.array  # [input_dims, rank]
    lora_b: mx.array  # [rank, output_dims], with the adapter's scale applied


@dataclass(eq=False)
class Adapter:
    """One adapter's weights, which vLLM calls a LoRAModel."""

    layers: dict[str, LoRAWeights]  # By the path of each adapted layer in the MLX model.
