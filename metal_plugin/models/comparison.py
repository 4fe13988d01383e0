"""Short runs of a model at load, and the comparison of their logits with a reference.

The probe, the speed-ups, prompt embeddings, rewinding and the check for causality each change how
a model is run. Each proves here that the logits stay the same.
"""

import math
from collections.abc import Sequence
from typing import cast

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.cache.pool import KVPool, Placement
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch, InputsEmbeds, Span
from metal_plugin.models.interface import Model

TOKEN_IDS = (11, 29, 17, 43, 23, 31, 13, 47, 19, 37, 41)  # Any few distinct tokens would do.
_BLOCK_SIZE = 4


class DummyRun:
    """A few short sequences that a model takes step by step, in a small pool of their own."""

    def __init__(self, model: Model, num_seqs: int = 1, max_len: int = 16) -> None:
        self._model = model
        num_blocks = num_seqs * math.ceil(max_len / _BLOCK_SIZE)
        placements = [Placement(0, slab, 0) for slab in range(len(model.layers))]
        self.pool = KVPool(
            Backend.PORTABLE, 1 + num_blocks, [_BLOCK_SIZE], model.layers, placements
        )
        # The blocks descend and interleave, so that taking them for contiguous gives an error.
        self._block_tables = np.arange(num_blocks, 0, -1, dtype=np.int32).reshape(-1, num_seqs).T
        self.num_computed_tokens = [0] * num_seqs

    def next_batch(
        self,
        *chunks: Sequence[int],
        all_logits: bool = False,
        inputs_embeds: InputsEmbeds | None = None,
    ) -> InputBatch:
        """Return the batch that adds a chunk of tokens to each sequence.

        It asks for the logits of each chunk's last token, or with `all_logits` of every token.
        A span's `schedule_order` is the index of its sequence.
        """
        spans = [
            Span(self.num_computed_tokens[seq], len(chunk), [self._block_tables[seq]], seq)
            for seq, chunk in enumerate(chunks)
        ]
        spans.sort(key=lambda span: span.query_len)
        for span in spans:
            self.num_computed_tokens[span.schedule_order] += span.query_len
        token_ids = mx.array([token for span in spans for token in chunks[span.schedule_order]])
        num_logits = [span.query_len if all_logits else 1 for span in spans]
        return InputBatch.pack(spans, token_ids, num_logits, inputs_embeds)

    def logits(self, batch: InputBatch, context: ForwardContext | None = None) -> mx.array:
        """Run one step, and return its logits."""
        logits = self._model.logits(batch, self.pool, context)
        self.pool.storage.submit(logits)
        return logits

    def step(self, token_ids: Sequence[int], context: ForwardContext | None = None) -> mx.array:
        """Add tokens to the only sequence, and return the last one's logits in float32."""
        return self.logits(self.next_batch(token_ids), context).astype(mx.float32)


def logits_error(actual: mx.array, expected: mx.array) -> float:
    """Return the worst row's root-mean-square error, relative to the spread of that row's logits.

    The result is infinite if a logit is NaN. If `actual` has 16 bits, rounding can send one token
    to another expert, so the second worst row is taken instead.
    """
    errors = mx.sqrt(mx.square(actual - expected).mean(axis=-1)) / (expected.std(axis=-1) + 1e-9)
    if mx.isnan(errors).any():
        return math.inf
    return cast(float, mx.sort(errors)[-1 if actual.dtype == mx.float32 else -2].item())
