"""A further check for mlx-vlm's models, not all of which are causal."""

import mlx.core as mx
import numpy as np

from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.models.probe import distance, probe_pool
from metal_plugin.models.seam import ServedModel
from metal_plugin.models.sources import VlmText
from metal_plugin.models.tracing import UnsupportedModel

_TOKENS = [11, 29, 17, 43, 23, 31]
_ROUNDING = {4: 0.01, 2: 0.25}  # of the logits' spread, by the bytes of a number


def check_stepwise(model: ServedModel, name: str) -> None:
    """The probe takes a prompt in the same chunks on both sides, which hides any looking ahead."""
    if not isinstance(module := model.module, VlmText):
        return
    expected = module(mx.array([_TOKENS]), cache=module.make_cache())[0]
    pool, block_tables, rows = probe_pool(model), [np.arange(1, 5, dtype=np.int32)], []
    for position, token in enumerate(_TOKENS):
        batch = InputBatch.pack([Span(position, 1, block_tables, 0)], mx.array([token]), [1])
        rows.append(model.forward(batch, pool))
        pool.storage.submit(rows[-1])
    error = distance(mx.concatenate(rows), expected.astype(mx.float32))
    if not error <= _ROUNDING[expected.itemsize]:
        raise UnsupportedModel(
            f"Cannot serve {name}: its logits change by {error:.2g} when a prompt comes token by "
            "token, and vLLM may split one anywhere. Choose another model."
        )
