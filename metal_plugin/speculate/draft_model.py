"""Drafts with a smaller model, whose caches lie in the same pool under the same block ids."""

from collections.abc import Sequence

import mlx.core as mx

from metal_plugin.cache.layers import StateLayer
from metal_plugin.cache.pool import KVPool
from metal_plugin.input_batch import InputBatch, Span, Tentative
from metal_plugin.models.seam import ServedModel
from metal_plugin.speculate.drafter import Drafter, Stream, by_stream, rounds


class DraftModel(Drafter):
    def __init__(self, model: ServedModel, vocabulary: int) -> None:
        self._model, self.module, self.layers = model, model.module, model.layers
        self._vocabulary = vocabulary
        self._is_recurrent = any(isinstance(layer, StateLayer) for layer in model.layers)

    def propose(self, counts: dict[Stream, int], pool: KVPool) -> dict[Stream, mx.array]:
        pool = pool.last(len(self.layers))
        columns = [mx.array([stream.tokens[-1] for stream in counts])]
        for index, streams in enumerate(rounds(counts)):
            # No recurrent state is stored here, so each round goes over the earlier drafts again.
            first, size = 0 if self._is_recurrent else index, len(streams)
            spans = [
                Span(s.num_computed + first, index + 1 - first, s.block_tables, 0) for s in streams
            ]
            tokens = mx.stack([column[:size] for column in columns[first:]], axis=1).flatten()
            tentative = Tentative(frozenset(range(size)), [])
            batch = InputBatch.pack(spans, tokens, [1] * size, has_new=False, tentative=tentative)
            logits = self._model.forward(batch, pool)[:, : self._vocabulary]
            tentative.close()
            columns.append(self.choose(logits, streams, index))
            pool.storage.submit(columns[-1])
        return by_stream(counts, columns[1:])

    def follow(
        self,
        batch: InputBatch,
        streams: Sequence[Stream],
        hidden: mx.array,
        sampled: mx.array,
        pool: KVPool,
    ) -> None:
        """Even while nobody drafts, since a cached block must be whole in every layer."""
        self._model.backbone(batch, pool.last(len(self.layers)))
