"""The model's input for one step, in which every scheduled token is a row of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np


class Span(NamedTuple):
    """The consecutive rows that one sequence adds in a step."""

    num_computed_tokens: int  # This is also the position of the span's first row.
    query_len: int
    block_tables: Sequence[np.ndarray]  # The sequence's block ids, for each KV cache group.
    # The span's place in the scheduler's order. It may read blocks that an earlier span fills.
    schedule_order: int
    # Unless this is 0, recurrent layers also save their state after this many of the span's rows.
    checkpoint: int = 0


class InputsEmbeds(NamedTuple):
    """Prompt embeddings, which take the place of the token embeddings of some rows."""

    rows: np.ndarray  # [num_embeds], ascending
    values: mx.array  # [num_embeds, hidden_size]

    def within(self, rows: range) -> "InputsEmbeds | None":
        """Return the embeddings that lie in `rows`, numbered from the start of that range."""
        first, last = np.searchsorted(self.rows, [rows.start, rows.stop]).tolist()
        if first == last:
            return None
        return InputsEmbeds(self.rows[first:last] - rows.start, self.values[first:last])


class MmPrefixRange(NamedTuple):
    """Positions of one span, usually an image's, that attend to each other in both directions."""

    span: int
    start: int
    stop: int
    sliding_only: bool  # If set, the layers with full attention stay causal.


@dataclass(frozen=True)
class InputBatch:
    """The rows of a step, and the sequences that they belong to."""

    spans: Sequence[Span]  # The shortest come first, so that all decodes are neighbours.
    query_start_loc: np.ndarray  # [num_spans + 1], the row at which each span starts
    input_ids: mx.array  # [num_tokens, 1]
    positions: mx.array  # [num_tokens], for RoPE. After an image, M-RoPE shifts these.
    positions_np: np.ndarray  # [num_tokens], each row's index in its sequence
    logits_indices: np.ndarray  # The rows that need logits, in ascending order.
    inputs_embeds: InputsEmbeds | None
    # Whether every span has one row, and none reads a block that another writes in this step.
    only_decodes: bool
    mm_prefix_ranges: Sequence[MmPrefixRange] = ()

    @property
    def num_tokens(self) -> int:
        return len(self.positions_np)

    @classmethod
    def pack(
        cls,
        spans: Sequence[Span],
        token_ids: mx.array,
        num_logits: Sequence[int],
        inputs_embeds: InputsEmbeds | None = None,
        has_new: bool = True,
    ) -> "InputBatch":
        """Build the batch of `spans`, whose tokens lie end to end in `token_ids`.

        `num_logits` says for how many of each span's last rows logits are wanted. `has_new` says
        whether a sequence joins in this step, since only such a one can get a prefix cache hit
        on blocks that another span is filling.
        """
        positions = np.array([span.num_computed_tokens for span in spans], np.int32)
        if one_row_each := token_ids.size == len(spans):
            query_start_loc = np.arange(len(spans) + 1, dtype=np.int32)
            logits_indices = np.array(num_logits).nonzero()[0]
        else:
            query_lens, wanted = np.array([span.query_len for span in spans]), np.array(num_logits)
            query_start_loc, positions = cumulative(query_lens), ranges(positions, query_lens)
            logits_indices = ranges(query_start_loc[1:] - wanted, wanted)
        return cls(
            spans=spans,
            query_start_loc=query_start_loc,
            input_ids=token_ids[:, None],
            positions=mx.array(positions),
            positions_np=positions,
            logits_indices=logits_indices,
            inputs_embeds=inputs_embeds,
            only_decodes=one_row_each and not has_new,
        )


def cumulative(counts: np.ndarray) -> np.ndarray:
    """Return the running sums of `counts` after a leading zero: [2, 3] gives [0, 2, 5]."""
    sums = np.zeros(len(counts) + 1, np.int32)
    np.add.accumulate(counts, out=sums[1:])
    return sums


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the ranges of `counts[i]` integers from `starts[i]`, joined end to end."""
    sums = cumulative(counts)
    return ((starts - sums[:-1]).repeat(counts) + np.arange(sums[-1])).astype(np.int32)
