"""Makes a model's recurrent state rewindable, and checks that it is."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.input_batch import InputBatch, Span, Tentative
from metal_plugin.layers.replay import projected_once
from metal_plugin.models.probe import distance, probe_pool
from metal_plugin.models.seam import ServedModel, Tier, intercept

_TOKENS, _REJECTED = [11, 29, 17, 43, 23], [31, 13]
_ROUNDING = 0.1  # of the logits' spread


def enable_rewinding(model: ServedModel) -> None:
    if not model.trace.recurrent:
        return
    for recurrent in model.trace.recurrent:
        for inner in recurrent.modules():
            if isinstance(inner, nn.Linear | nn.QuantizedLinear):
                intercept(inner, projected_once)
    if model.tier is not Tier.PAGED or not (
        distance(_last_logits(model, _REJECTED), _last_logits(model, [])) <= _ROUNDING
    ):
        raise ValueError(
            "metal-plugin cannot rewind this model's recurrent state, which speculation needs. "
            "Start without --speculative-config."
        )


def _last_logits(model: ServedModel, rejected: list[int]) -> mx.array:
    pool, block_tables = probe_pool(model), [np.arange(1, 5, dtype=np.int32)]

    def run(position: int, tokens: list[int], tentative: Tentative | None = None) -> mx.array:
        span = Span(position, len(tokens), block_tables, 0)
        logits = model.forward(
            InputBatch.pack([span], mx.array(tokens), [1], tentative=tentative), pool
        )
        pool.storage.submit(logits)
        return logits.astype(mx.float32)

    run(0, _TOKENS[:2])
    tentative = Tentative(frozenset([0] if rejected else []), [])
    run(2, _TOKENS[2:4] + rejected, tentative)
    if rejected:
        tentative.keep(0, 2)
        tentative.close()
    return run(4, _TOKENS[4:])
