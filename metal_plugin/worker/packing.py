"""Packs the scheduled requests into a step."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from metal_plugin.cache.checkpoints import CheckpointRule
from metal_plugin.input_batch import InputBatch, InputsEmbeds, Span
from metal_plugin.sampling.sampler import SamplingState
from metal_plugin.step import DraftTokens, RequestState, Step

_Scheduled = Sequence[tuple[Span, RequestState]]


class InFlightTokens(NamedTuple):
    """The tokens that the latest step samples, which may not have been computed yet."""

    token_ids: mx.array
    rows: dict[RequestState, int]  # Each request's index in `token_ids`.


def pack_step(
    num_tokens: dict[RequestState, int],
    drafts: DraftTokens,
    in_flight: InFlightTokens | None,
    has_new: bool,
    checkpoint_rule: CheckpointRule | None = None,
) -> Step:
    """Build the step, and count its tokens as computed.

    `num_tokens` is in the scheduler's order, and does not count the drafts. `has_new` says
    whether a request joins in this step.
    """
    scheduled = []
    for order, (request, query_len) in enumerate(num_tokens.items()):
        if request in drafts:
            query_len += len(drafts[request])
        start, checkpoint = request.num_computed_tokens, 0
        if checkpoint_rule and start + 1 < request.prefill_len:
            checkpoint = checkpoint_rule(start + query_len, query_len)
        span = Span(start, query_len, request.block_tables, order, checkpoint)
        scheduled.append((span, request))
        request.num_computed_tokens += query_len
    # The kernels and the recurrent layers take spans of equal length together.
    scheduled.sort(key=lambda pair: pair[0].query_len)

    first_logits_row, num_logits = {}, []
    sampling_states: list[SamplingState] = []
    sampled_positions: list[int] = []
    for _, request in scheduled:
        if (end := request.num_computed_tokens) < request.prefill_len:
            num_logits.append(0)
            continue
        sampling = request.sampling
        states = sampling.with_drafts(drafts[request]) if request in drafts else [sampling]
        first_logits_row[request] = len(sampling_states)
        sampling_states += states
        sampled_positions += range(end + 1 - len(states), end + 1)
        num_logits.append(len(states))

    spans, requests = [span for span, _ in scheduled], [request for _, request in scheduled]
    token_ids = _with_drafts(scheduled, drafts) if drafts else _token_ids(scheduled, in_flight)
    batch = InputBatch.pack(spans, token_ids, num_logits, _inputs_embeds(scheduled), has_new)
    req_ids = [request.req_id for request in num_tokens]
    return Step(
        req_ids, batch, requests, drafts, first_logits_row, sampling_states, sampled_positions
    )


def _token_ids(scheduled: _Scheduled, in_flight: InFlightTokens | None) -> mx.array:
    """Return the step's tokens, without waiting for those that the latest step samples."""
    known: list[int] = []
    sources: dict[int, int] = {}  # For each row whose token is in flight, its index there.
    for span, request in scheduled:
        start = span.num_computed_tokens
        if in_flight is None or start < len(request.token_ids):
            known += request.token_ids[start : start + span.query_len]
        else:
            sources[len(known)] = in_flight.rows[request]
            known.append(0)
    if in_flight is None or not sources:
        return mx.array(known)
    # In steady decoding, the latest step's output is this step's input as it is.
    if len(known) == in_flight.token_ids.size and list(sources.values()) == list(range(len(known))):
        return in_flight.token_ids
    token_ids = mx.array(known)
    token_ids[mx.array(list(sources))] = in_flight.token_ids[mx.array(list(sources.values()))]
    return token_ids


def _with_drafts(scheduled: _Scheduled, drafts: DraftTokens) -> mx.array:
    """Return the tokens of a step with drafts, which may be in flight when no other token is."""
    parts = []
    for span, request in scheduled:
        start = span.num_computed_tokens
        parts.append(mx.array(request.token_ids[start : start + span.query_len]))
        parts += [drafts[request]] if request in drafts else []
    return mx.concatenate(parts)


def _inputs_embeds(scheduled: _Scheduled) -> InputsEmbeds | None:
    rows, values, first_row = [], [], 0
    for span, request in scheduled:
        if request.prompt_embeds is not None and request.is_embed is not None:
            start = span.num_computed_tokens
            offsets = np.flatnonzero(request.is_embed[start : start + span.query_len])
            if len(offsets):
                rows.append(first_row + offsets)
                values.append(request.prompt_embeds[mx.array(start + offsets)])
        first_row += span.query_len
    return InputsEmbeds(np.concatenate(rows), mx.concatenate(values)) if rows else None
