"""Packs the scheduled requests into a batch."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput

from metal_plugin.batch import Batch, Embeds, Span
from metal_plugin.worker.output import StepOutput
from metal_plugin.worker.requests import Request, Requests

Scheduled = Sequence[tuple[Span, Request]]


def pack(
    requests: Requests, step: SchedulerOutput, latest: StepOutput | None
) -> tuple[Batch, list[Request]]:
    """The batch, and the request of each of its spans."""
    scheduled = []
    for turn, (request_id, length) in enumerate(step.num_scheduled_tokens.items()):
        request = requests[request_id]
        scheduled.append((Span(request.num_computed, length, request.tables, turn), request))
    scheduled.sort(key=lambda pair: pair[0].length)
    samples = [span.position + span.length >= r.prefill_length for span, r in scheduled]
    spans = [span for span, _ in scheduled]
    tokens, has_new = _tokens(scheduled, latest), bool(step.scheduled_new_reqs)
    batch = Batch.pack(spans, tokens, samples, _embeds(scheduled), has_new)
    return batch, [request for _, request in scheduled]


def _tokens(scheduled: Scheduled, latest: StepOutput | None) -> mx.array:
    """The step's input, without waiting for the tokens that the latest step samples."""
    known: list[int] = []
    sources: dict[int, int] = {}  # this step's row: the latest step's row
    for span, request in scheduled:
        if latest is None or span.position < len(request.tokens):
            known += request.tokens[span.position : span.position + span.length]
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


def _embeds(scheduled: Scheduled) -> Embeds | None:
    rows, values, first_row = [], [], 0
    for (position, length, *_), request in scheduled:
        if request.embeds is not None and request.is_embed is not None:
            offsets = np.flatnonzero(request.is_embed[position : position + length])
            if len(offsets):
                rows.append(first_row + offsets)
                values.append(request.embeds[mx.array(position + offsets)])
        first_row += length
    return Embeds(np.concatenate(rows), mx.concatenate(values)) if rows else None
