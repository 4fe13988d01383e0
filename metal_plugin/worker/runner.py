"""The step: update the requests, pack them, run the model, sample, and return early."""

from collections import deque
from collections.abc import Sequence

import mlx.core as mx
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from metal_plugin.batch import Batch, Span
from metal_plugin.cache.pool import Pool
from metal_plugin.models.seam import ServedModel
from metal_plugin.sampling.sampler import sample
from metal_plugin.worker.output import StepOutput
from metal_plugin.worker.requests import Request, Requests


class Runner:
    def __init__(self, model: ServedModel, pool: Pool, seed: int | None) -> None:
        self.model, self.pool = model, pool
        self.requests = Requests(seed)
        self._unsettled: deque[StepOutput] = deque()
        self._forwarded: tuple[list[str], list[Request], list[int], mx.array] | None = None

    def execute(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        """Build the step's forward pass. Unless the step is empty, `sample` must follow."""
        # The latest step may still be running, and its tokens feed this one on the device.
        while len(self._unsettled) > 1:
            self._unsettled.popleft().settle()
        self.requests.apply(step)
        # Blocks that vLLM lists for zeroing are left alone: nothing reads an unwritten slot.
        if step.kv_cache_block_copies:
            self.pool.storage.copy(step.kv_cache_block_copies)
        if not step.total_num_scheduled_tokens:
            return ModelRunnerOutput(req_ids=[])

        scheduled = []
        for turn, (request_id, length) in enumerate(step.num_scheduled_tokens.items()):
            request = self.requests[request_id]
            scheduled.append((Span(request.num_computed, length, request.tables, turn), request))
        scheduled.sort(key=lambda pair: pair[0].length)
        samples = [span.position + span.length >= r.prefill_length for span, r in scheduled]
        batch = Batch.pack([span for span, _ in scheduled], self._tokens(scheduled), samples)

        self._forwarded = (
            list(step.num_scheduled_tokens),
            [request for (_, request), wanted in zip(scheduled, samples, strict=True) if wanted],
            (batch.positions_np[batch.logit_rows] + 1).tolist(),
            self.model.forward(batch, self.pool),
        )
        return None

    def sample(self) -> StepOutput:
        assert self._forwarded is not None
        (request_ids, requests, positions, logits), self._forwarded = self._forwarded, None
        tokens = sample(logits, [request.settings for request in requests], positions)
        done = self.pool.storage.submit(tokens)
        self._unsettled.append(StepOutput(request_ids, requests, tokens, done))
        return self._unsettled[-1]

    def _tokens(self, scheduled: Sequence[tuple[Span, Request]]) -> mx.array:
        """The step's input, without waiting for the tokens that the latest step samples."""
        known: list[int] = []
        sources: dict[int, int] = {}  # this step's row: the latest step's row
        for span, request in scheduled:
            if span.position < len(request.tokens):
                known += request.tokens[span.position : span.position + span.length]
            else:
                sources[len(known)] = self._unsettled[-1].rows[request]
                known.append(0)
        if not sources:
            return mx.array(known)
        latest = self._unsettled[-1].tokens
        if len(known) == latest.size and list(sources.values()) == list(range(len(known))):
            return latest
        tokens = mx.array(known)
        tokens[mx.array(list(sources))] = latest[mx.array(list(sources.values()))]
        return tokens
