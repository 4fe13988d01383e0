"""The record of one step: every scheduled token, packed as a row of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

# The LoRA adapters of the rows that a module is being called on, if any has one
ADAPTERS: ContextVar[Any] = ContextVar("adapters", default=None)


class Span(NamedTuple):
    """What one sequence adds in a step."""

    num_computed_tokens: int  # of its first new token, so also the number already computed
    query_len: int
    block_tables: Sequence[np.ndarray]  # its block ids, for each of vLLM's cache groups
    schedule_order: (
        int  # in the scheduler's order. A span may hit blocks that an earlier turn fills.
    )


class InputsEmbeds(NamedTuple):
    """Embeddings that take the place of some rows' tokens."""

    rows: np.ndarray  # ascending
    values: mx.array  # [rows, hidden]

    def within(self, start: int, stop: int) -> "InputsEmbeds | None":
        """Those of a range of rows, counted from its start."""
        first, last = np.searchsorted(self.rows, [start, stop]).tolist()
        return (
            InputsEmbeds(self.rows[first:last] - start, self.values[first:last])
            if last > first
            else None
        )


class Tentative(NamedTuple):
    """The spans that end in drafts. Their recurrent state is stored only by `keep`."""

    spans: frozenset[int]
    keepers: list[Callable[[int, int], None]]  # Each call of a recurrent module adds one.

    def keep(self, span: int, num_tokens: int) -> None:
        for keeper in self.keepers:
            keeper(span, num_tokens)

    def close(self) -> None:
        """The keepers hold the batch that holds them, and with it the step's activations."""
        self.keepers.clear()


class Bidirectional(NamedTuple):
    """Positions of one span that also see the later ones among them."""

    span: int
    start: int
    stop: int
    windows_only: bool  # in sliding layers alone


@dataclass(frozen=True)
class InputBatch:
    spans: Sequence[Span]  # shortest first, so that decodes are neighbours
    query_start_loc: np.ndarray  # [spans + 1], the row at which each span starts
    input_ids: mx.array  # [rows, 1]
    positions: Any  # [rows], as the model's RoPE takes them
    positions_np: np.ndarray
    logits_indices: np.ndarray  # the rows that need logits, ascending
    inputs_embeds: InputsEmbeds | None
    only_decodes: bool  # one row each, and no span reads what another writes
    tentative: Tentative | None
    bidirectional: Sequence[Bidirectional] = ()
    token_types: np.ndarray | None = None  # [rows], 1 in the second text of a pair
    adapters: Any = None  # of its rows

    @contextmanager
    def adapting(self, start: int, stop: int) -> Iterator[None]:
        """Surrounds a call of a module on that range of rows."""
        token = ADAPTERS.set(self.adapters and self.adapters.within(start, stop))
        try:
            yield
        finally:
            ADAPTERS.reset(token)

    @classmethod
    def pack(
        cls,
        spans: Sequence[Span],
        tokens: mx.array,
        num_logits: Sequence[int],
        embeds: InputsEmbeds | None = None,
        has_new: bool = True,
        tentative: Tentative | None = None,
    ) -> "InputBatch":
        """`num_logits` says for how many of each span's last rows logits are wanted.

        Only a sequence that is new in this step can hit blocks that another fills in it.
        """
        positions = np.array([span.num_computed_tokens for span in spans], np.int32)
        if one_each := tokens.size == len(spans):
            query_start_loc = np.arange(len(spans) + 1, dtype=np.int32)
            logits_indices = np.array(num_logits).nonzero()[0]
        else:
            lengths, wanted = np.array([span.query_len for span in spans]), np.array(num_logits)
            query_start_loc, positions = cumulative(lengths), ranges(positions, lengths)
            logits_indices = ranges(query_start_loc[1:] - wanted, wanted)
        arrays = (tokens[:, None], mx.array(positions), positions, logits_indices)
        return cls(spans, query_start_loc, *arrays, embeds, one_each and not has_new, tentative)


def cumulative(counts: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 2, 5]."""
    sums = np.zeros(len(counts) + 1, np.int32)
    np.add.accumulate(counts, out=sums[1:])
    return sums


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of `counts[i]` integers from `starts[i]`, end to end."""
    sums = cumulative(counts)
    return ((starts - sums[:-1]).repeat(counts) + np.arange(sums[-1])).astype(np.int32)
