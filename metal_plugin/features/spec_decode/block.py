"""Drafts a whole block in one pass, from the hidden states of several layers of the target."""

from collections.abc import Sequence

import mlx.core as mx
from vllm.config import ModelConfig

from metal_plugin.cache.pool import KVPool
from metal_plugin.features.spec_decode.drafter import (
    Drafter,
    Drafts,
    NumDrafts,
    aux_hidden_states,
    last_token_ids,
)
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import Span
from metal_plugin.models.families.block_heads import BlockHead
from metal_plugin.step import Step


class BlockDrafter(Drafter):
    def __init__(self, head: BlockHead, layer_ids: Sequence[int], config: ModelConfig) -> None:
        self._head, self.modules, self.layers = head, [head.module], head.layers
        self._layer_ids, self._config, self._vocab_size = layer_ids, config, config.get_vocab_size()
        self.block_drafts = head.block_sizes[-1] - 1

    def propose(self, num_drafts: NumDrafts, pool: KVPool) -> Drafts:
        """Draft a block of a fixed size, since its rows see each other, and keep what is wanted."""
        wanted = min(max(num_drafts.values()), self.block_drafts)
        block_size = next(size for size in self._head.block_sizes if size > wanted)
        num_rows = self._head.num_rows(block_size)
        # vLLM gives a request no slots past the longest context.
        limit = self._config.max_model_len - num_rows
        counts = {s: n for s, n in num_drafts.items() if s.request.num_computed_tokens <= limit}
        if not counts:
            return {}
        requests = [state.request for state in counts]
        spans = [Span(r.num_computed_tokens, num_rows, r.block_tables, 0) for r in requests]
        drafts = self._head.draft(spans, last_token_ids(counts), block_size, pool)
        drafts = mx.minimum(drafts, self._vocab_size - 1)  # An output head may be padded.
        pool.storage.submit(drafts)
        return {state: drafts[row, :count] for row, (state, count) in enumerate(counts.items())}

    def observe(
        self, step: Step, context: ForwardContext, sampled_token_ids: mx.array, pool: KVPool
    ) -> None:
        """Store every row's context. That of a rejected draft is written again later."""
        self._head.write_context(step.batch, aux_hidden_states(context, self._layer_ids), pool)
