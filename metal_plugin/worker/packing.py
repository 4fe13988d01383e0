"""Packs the scheduled requests into a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput

from metal_plugin.input_batch import InputBatch, InputsEmbeds, Span, Tentative
from metal_plugin.sampling.sampler import SamplingState
from metal_plugin.worker.requests import Request, Requests

Scheduled = Sequence[tuple[Span, Request]]
Drafts = dict[Request, mx.array]


class InFlight(NamedTuple):
    """The tokens that the latest step samples, and each request's row in them."""

    tokens: mx.array
    rows: dict[Request, int]


class Packed(NamedTuple):
    request_ids: list[str]  # in the scheduler's order
    batch: InputBatch
    requests: list[Request]  # of each span
    drafts: Drafts
    first_rows: dict[Request, int]  # among the logits, of the requests that sample
    rows: list[SamplingState]  # of each row of logits
    positions: list[int]  # of the token that each of those gives


def pack(
    requests: Requests, step: SchedulerOutput, latest: InFlight | None, drafts: Drafts
) -> Packed:
    """Also counts the step's tokens as computed."""
    scheduled, reserved = [], step.scheduled_spec_decode_tokens
    for turn, (request_id, length) in enumerate(step.num_scheduled_tokens.items()):
        request = requests[request_id]
        if request_id in reserved:
            length += len(drafts.get(request, ())) - len(reserved[request_id])
        scheduled.append((Span(request.num_computed, length, request.block_tables, turn), request))
        request.num_computed += length
    scheduled.sort(key=lambda pair: pair[0].query_len)

    first_rows, rows, positions, num_logits = {}, list[SamplingState](), list[int](), []
    for _, request in scheduled:
        own = (
            request.sampling.with_drafts(drafts[request])
            if request in drafts
            else [request.sampling]
        )
        if (end := request.num_computed) >= request.prefill_length:
            first_rows[request] = len(rows)
            rows += own
            positions += range(end + 1 - len(own), end + 1)
        num_logits.append(len(own) if request in first_rows else 0)

    spans, in_order = [span for span, _ in scheduled], [request for _, request in scheduled]
    tentative = Tentative(frozenset(map(in_order.index, drafts)), []) if drafts else None
    tokens, has_new = _tokens(scheduled, latest, drafts), bool(step.scheduled_new_reqs)
    batch = InputBatch.pack(spans, tokens, num_logits, _embeds(scheduled), has_new, tentative)
    request_ids = list(step.num_scheduled_tokens)
    return Packed(request_ids, batch, in_order, drafts, first_rows, rows, positions)


def _tokens(scheduled: Scheduled, latest: InFlight | None, drafts: Drafts) -> mx.array:
    """The step's input, without waiting for drafts or for what the latest step samples."""
    if drafts:
        pieces = []
        for span, request in scheduled:
            pieces.append(
                mx.array(
                    request.tokens[
                        span.num_computed_tokens : span.num_computed_tokens + span.query_len
                    ]
                )
            )
            pieces += [drafts[request]] if request in drafts else []
        return mx.concatenate(pieces)
    known: list[int] = []
    sources: dict[int, int] = {}  # this step's row: the latest step's row
    for span, request in scheduled:
        if latest is None or span.num_computed_tokens < len(request.tokens):
            known += request.tokens[
                span.num_computed_tokens : span.num_computed_tokens + span.query_len
            ]
        else:
            sources[len(known)] = latest.rows[request]
            known.append(0)
    if latest is None or not sources:
        return mx.array(known)
    if len(known) == latest.tokens.size and list(sources.values()) == list(range(len(known))):
        return latest.tokens
    tokens = mx.array(known)
    tokens[mx.array(list(sources))] = latest.tokens[mx.array(list(sources.values()))]
    return tokens


def _embeds(scheduled: Scheduled) -> InputsEmbeds | None:
    rows, values, first_row = [], [], 0
    for (position, length, *_), request in scheduled:
        if request.embeds is not None and request.is_embed is not None:
            offsets = np.flatnonzero(request.is_embed[position : position + length])
            if len(offsets):
                rows.append(first_row + offsets)
                values.append(request.embeds[mx.array(position + offsets)])
        first_row += length
    return InputsEmbeds(np.concatenate(rows), mx.concatenate(values)) if rows else None
