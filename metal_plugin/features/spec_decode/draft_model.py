"""Drafts with a smaller model, whose caches lie in the same pool under the same block ids."""

import mlx.core as mx

from metal_plugin.cache.layers import StateLayer
from metal_plugin.cache.pool import KVPool
from metal_plugin.features.spec_decode.drafter import (
    Drafter,
    Drafts,
    NumDrafts,
    by_request,
    last_token_ids,
    rounds,
)
from metal_plugin.features.spec_decode.rewinding import Rewinder
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.models.seam import DecoderModel
from metal_plugin.step import Step


class DraftModelDrafter(Drafter):
    def __init__(self, model: DecoderModel, vocab_size: int) -> None:
        self._model, self.modules, self.layers = model, [model.module], model.layers
        self._vocab_size = vocab_size
        self._is_recurrent = any(isinstance(layer, StateLayer) for layer in model.layers)

    def propose(self, num_drafts: NumDrafts, pool: KVPool) -> Drafts:
        pool = pool.last_layers(len(self.layers))
        columns = [last_token_ids(num_drafts)]  # Each round appends a column of drafts.
        for index, states in enumerate(rounds(num_drafts)):
            # Drafting stores no recurrent state, so such a model takes the earlier drafts again.
            first, count = 0 if self._is_recurrent else index, len(states)
            spans = [
                Span(
                    request.num_computed_tokens + first, index + 1 - first, request.block_tables, 0
                )
                for request in (state.request for state in states)
            ]
            token_ids = mx.stack([column[:count] for column in columns[first:]], axis=1).flatten()
            batch = InputBatch.pack(spans, token_ids, [1] * count, has_new=False)
            rewinder = Rewinder(frozenset(range(count)))
            logits = self._model.logits(batch, pool, ForwardContext(deferred_states=rewinder))
            rewinder.close()
            columns.append(self.sample(logits[:, : self._vocab_size], states, index))
            pool.storage.submit(columns[-1])
        return by_request(num_drafts, columns[1:])

    def observe(
        self, step: Step, context: ForwardContext, sampled_token_ids: mx.array, pool: KVPool
    ) -> None:
        """Run every step, even one without drafts: a cached block must be whole in all layers."""
        draft_context = ForwardContext(deferred_states=context.deferred_states)
        self._model.forward(step.batch, pool.last_layers(len(self.layers)), draft_context)
