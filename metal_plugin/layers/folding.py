"""What the fused gated delta layers do in a step that has drafts, or that follows one.

Such a layer stores its state without the drafts, and keeps its projected inputs as a tape. Its next
launch folds the drafts that were accepted into the state, before it runs the new tokens.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

import mlx.core as mx

from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.interface import DeltaWeights, States
from metal_plugin.kernels.metadata import DeltaSpan, DeltaSpans, StateIndices


class Tape(NamedTuple):
    """One layer's projected inputs in one step, and the weights that fold them into a state."""

    projected: mx.array  # [num_rows, 1, width]
    weights: DeltaWeights


Tapes = dict[int, Tape]  # The key is the `id` of a layer's `States`, which a tape must not keep.


def can_fold(span: Span, max_len: int) -> bool:
    """Return whether a span can be part of a launch that takes up to `max_len` tokens of each."""
    return span.query_len <= max_len and not span.checkpoint


class Folding:
    """The forward context's record for such a step. Its short spans share one launch a layer."""

    def __init__(
        self,
        batch: InputBatch,
        max_len: int,
        num_drafts: Mapping[int, int],
        accepted: Mapping[int, range],
        tapes: Tapes,
    ) -> None:
        """By span, `num_drafts` has its drafts, and `accepted` the rows of `tapes` to fold."""
        self._earlier = tapes
        self.tapes: Tapes = {}  # The layers fill this in, if the step has drafts.
        self.draft_rows: dict[int, range] = {}  # By span, these are its drafts' rows in `tapes`.
        # These are the launches, by their spans. Only a span with a checkpoint makes a second one.
        self.launches: dict[range, DeltaSpans] = {}
        num_taped = 0
        for is_short, group in groupby(enumerate(batch.spans), lambda x: can_fold(x[1], max_len)):
            if not is_short:
                continue
            spans, row = {}, 0
            for index, span in group:
                count, folded = num_drafts.get(index, 0), accepted.get(index, range(0))
                spans[index] = DeltaSpan(row, span.query_len, count, folded.start, len(folded))
                row, num_taped = row + span.query_len, num_taped + span.query_len
                if count:
                    self.draft_rows[index] = range(num_taped - count, num_taped)
            self.launches[range(min(spans), max(spans) + 1)] = DeltaSpans(list(spans.values()))
        assert len(self.draft_rows) == len(num_drafts), "a span with drafts is too long to fold"

    def run(
        self,
        states: States,
        state_indices: StateIndices,
        spans: DeltaSpans,
        projected: mx.array,
        weights: DeltaWeights,
    ) -> mx.array:
        """Run one of `launches` in one layer, and put its inputs on that layer's new tape."""
        key = id(states)
        if key in self.tapes:
            self.tapes[key] = Tape(mx.concatenate([self.tapes[key].projected, projected]), weights)
        elif self.draft_rows:
            self.tapes[key] = Tape(projected, weights)
        tape = self._earlier[key].projected if self._earlier else projected
        return states.delta_layer(state_indices, spans, projected, tape, weights)

    def close(self) -> Tapes:
        """Return the step's tapes, and keep none, since the context may outlive the step."""
        tapes, self.tapes, self._earlier = self.tapes, {}, {}
        return tapes
