"""Checks that embeddings can stand in for a model's tokens."""

from typing import Any

import mlx.core as mx
import numpy as np

from metal_plugin.input_batch import InputsEmbeds
from metal_plugin.models.probe import distance, probe_batch, probe_pool
from metal_plugin.models.seam import ServedModel, intercept


def enable_embeds(model: ServedModel) -> None:
    """As in vLLM, embeddings are what the first layer takes, after any scaling.

    Raises if the model also reads its token ids, or adds positions, somewhere else.
    """
    seen: list[mx.array] = []
    recording = True

    def record(layer: Any, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        if recording:
            seen.append(x.reshape(-1, x.shape[-1]))
        return layer(x, *args, **kwargs)

    intercept(model.module.layers[0], record)
    model.accept_embeds()
    tokens = [11, 29, 17, 11]
    expected = model.forward(probe_batch(tokens), probe_pool(model))
    recording = False
    if seen and len(seen[0]) == len(tokens) and mx.array_equal(seen[0][0], seen[0][-1]):
        batch = probe_batch([0] * len(tokens), InputsEmbeds(np.arange(len(tokens)), seen[0]))
        if distance(model.forward(batch, probe_pool(model)), expected) < 1e-3:
            return
    raise ValueError(
        "metal-plugin does not support --enable-prompt-embeds for this model, whose layers "
        "depend on more than its token embeddings. Start without it."
    )
