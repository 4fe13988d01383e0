"""Drafts with a head that continues from the target's own hidden state."""

from collections.abc import Sequence

import mlx.core as mx

from metal_plugin.cache.pool import KVPool
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.models.heads import AssistantHead, MtpHead
from metal_plugin.speculate.drafter import Drafter, Stream, by_stream, rounds


class Mtp(Drafter):
    """For a head with a cache, whose slot p holds the hidden state at p and the token after it."""

    def __init__(self, head: MtpHead, vocabulary: int) -> None:
        self._head, self.module, self.layers = head, head.module, head.layers
        self._vocabulary = vocabulary

    def propose(self, counts: dict[Stream, int], pool: KVPool) -> dict[Stream, mx.array]:
        hidden, drafts = _seeds(counts), list[mx.array]()
        for index, streams in enumerate(rounds(counts)):
            if index:
                batch = _one_each(streams, index - 1, drafts[-1])
                hidden = self._head(batch, batch.input_ids, hidden[: len(streams)], pool)
            logits = self._head.logits(hidden)[:, : self._vocabulary]
            drafts.append(self.choose(logits, streams, index))
            pool.storage.submit(drafts[-1])
        return by_stream(counts, drafts)

    def follow(
        self,
        batch: InputBatch,
        streams: Sequence[Stream],
        hidden: mx.array,
        sampled: mx.array,
        pool: KVPool,
    ) -> mx.array:
        """Where a draft is accepted, the token sampled before it is that draft."""
        if len(sampled) == len(hidden):
            return self._head(batch, sampled[:, None], hidden, pool)
        known: list[int] = []
        for (position, length, _, _), stream in zip(batch.spans, streams, strict=True):
            own = stream.tokens[position + 1 : position + 1 + length]
            known += own + [0] * (length - len(own))
        following, rows = mx.array(known), mx.array(batch.logits_indices)
        if len(sampled):
            following[rows] = sampled
        return self._head(batch, following[:, None], hidden, pool)[rows]


class Assistant(Drafter):
    """For a head that reads the target's keys and values, always from its last computed token."""

    def __init__(self, head: AssistantHead, vocabulary: int) -> None:
        self._head, self.module, self._vocabulary = head, head.module, vocabulary

    def propose(self, counts: dict[Stream, int], pool: KVPool) -> dict[Stream, mx.array]:
        hidden, columns = _seeds(counts), [mx.array([stream.tokens[-1] for stream in counts])]
        for index, streams in enumerate(rounds(counts)):
            batch = _one_each(streams, -1, columns[-1])
            hidden, logits = self._head(batch, hidden[: len(streams)], pool)
            columns.append(self.choose(logits[:, : self._vocabulary], streams, index))
            pool.storage.submit(columns[-1])
        return by_stream(counts, columns[1:])

    def follow(
        self,
        batch: InputBatch,
        streams: Sequence[Stream],
        hidden: mx.array,
        sampled: mx.array,
        pool: KVPool,
    ) -> mx.array:
        return hidden if len(sampled) == len(hidden) else hidden[mx.array(batch.logits_indices)]


def _seeds(counts: dict[Stream, int]) -> mx.array:
    seeds = filter(None, (stream.drafting.seed for stream in counts))
    return mx.stack([rows[row] for rows, row in seeds])


def _one_each(streams: Sequence[Stream], offset: int, tokens: mx.array) -> InputBatch:
    spans = [Span(stream.num_computed + offset, 1, stream.block_tables, 0) for stream in streams]
    return InputBatch.pack(spans, tokens[: len(spans)], [1] * len(spans), has_new=False)
