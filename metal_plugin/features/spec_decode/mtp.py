"""Drafts with a head that continues from the target's own hidden state."""

from collections.abc import Sequence

import mlx.core as mx

from metal_plugin.cache.pool import KVPool
from metal_plugin.features.spec_decode.drafter import (
    Drafter,
    Drafts,
    DraftState,
    NumDrafts,
    aux_hidden_states,
    by_request,
    last_token_ids,
    rounds,
)
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.models.families.eagle3_head import Eagle3Head
from metal_plugin.models.families.mtp_heads import AssistantHead, MtpHead
from metal_plugin.step import Step


class MtpDrafter(Drafter):
    """Drafts with a head whose cache holds, at p, the target's state at p and token p + 1."""

    reads_last_layers = True

    def __init__(self, head: MtpHead | Eagle3Head, vocab_size: int) -> None:
        self._head, self.modules, self.layers = head, [head.module], head.layers
        self._vocab_size = vocab_size

    def propose(self, num_drafts: NumDrafts, pool: KVPool) -> Drafts:
        # The head has already run on the last accepted token, so the first draft needs no pass.
        hidden_states, drafts = _latest_hidden_states(num_drafts), list[mx.array]()
        for index, states in enumerate(rounds(num_drafts)):
            if index:
                batch = _one_row_each(states, index - 1, drafts[-1])
                hidden_states = hidden_states[: len(states)]
                hidden_states = self._head.forward(batch, batch.input_ids, hidden_states, pool)
            logits = self._head.compute_logits(hidden_states)[:, : self._vocab_size]
            drafts.append(self.sample(logits, states, index))
            pool.storage.submit(drafts[-1])
        return by_request(num_drafts, drafts)

    def observe(
        self, step: Step, context: ForwardContext, sampled_token_ids: mx.array, pool: KVPool
    ) -> mx.array:
        """Run the head on every row of the step, with the token that follows that row.

        For a row with logits, that is its sampled token. If the next draft is accepted they are
        the same, and if it is rejected, the rows after it are written again later.
        """
        batch, hidden_states = step.batch, self._target_states(context)
        if len(sampled_token_ids) == batch.num_tokens:
            return self._head.forward(batch, sampled_token_ids[:, None], hidden_states, pool)
        known: list[int] = []
        for span, request in zip(batch.spans, step.requests, strict=True):
            start = span.num_computed_tokens + 1
            following = request.token_ids[start : start + span.query_len]
            known += following + [0] * (span.query_len - len(following))
        next_token_ids, rows = mx.array(known), mx.array(batch.logits_indices)
        if len(sampled_token_ids):
            next_token_ids[rows] = sampled_token_ids
        return self._head.forward(batch, next_token_ids[:, None], hidden_states, pool)[rows]

    def _target_states(self, context: ForwardContext) -> mx.array:
        assert context.hidden_states is not None
        return context.hidden_states


class Eagle3Drafter(MtpDrafter):
    """Drafts as an MTP head does, but from several layers of the target and among fewer tokens."""

    _head: Eagle3Head

    def __init__(self, head: Eagle3Head, layer_ids: Sequence[int], vocab_size: int) -> None:
        super().__init__(head, vocab_size)
        self._layer_ids = layer_ids

    def sample(self, logits: mx.array, states: Sequence[DraftState], index: int) -> mx.array:
        return self._head.target_ids(super().sample(logits, states, index))

    def _target_states(self, context: ForwardContext) -> mx.array:
        return self._head.combine(aux_hidden_states(context, self._layer_ids))


class AssistantDrafter(Drafter):
    """Drafts with a head that reads the target's cache, always at its last computed position."""

    def __init__(self, head: AssistantHead, vocab_size: int) -> None:
        self._head, self.modules, self._vocab_size = head, [head.module], vocab_size

    def propose(self, num_drafts: NumDrafts, pool: KVPool) -> Drafts:
        hidden_states, columns = _latest_hidden_states(num_drafts), [last_token_ids(num_drafts)]
        for index, states in enumerate(rounds(num_drafts)):
            batch = _one_row_each(states, -1, columns[-1])
            hidden_states, logits = self._head.forward(batch, hidden_states[: len(states)], pool)
            columns.append(self.sample(logits[:, : self._vocab_size], states, index))
            pool.storage.submit(columns[-1])
        return by_request(num_drafts, columns[1:])

    def observe(
        self, step: Step, context: ForwardContext, sampled_token_ids: mx.array, pool: KVPool
    ) -> mx.array:
        hidden_states = context.hidden_states
        assert hidden_states is not None
        if len(sampled_token_ids) == step.batch.num_tokens:
            return hidden_states
        return hidden_states[mx.array(step.batch.logits_indices)]


def _latest_hidden_states(num_drafts: NumDrafts) -> mx.array:
    kept = filter(None, (state.hidden_states for state in num_drafts))
    return mx.stack([hidden_states[row] for hidden_states, row in kept])


def _one_row_each(states: Sequence[DraftState], offset: int, token_ids: mx.array) -> InputBatch:
    """Return a batch with one token for each request, at `offset` from its next position."""
    requests = [state.request for state in states]
    spans = [Span(r.num_computed_tokens + offset, 1, r.block_tables, 0) for r in requests]
    return InputBatch.pack(spans, token_ids[: len(spans)], [1] * len(spans), has_new=False)
