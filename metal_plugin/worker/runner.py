"""The step: update the requests, pack them, run the model, sample, and return early."""

from collections import deque
from functools import partial

import mlx.core as mx
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from metal_plugin.batch import Batch
from metal_plugin.cache.pool import Pool
from metal_plugin.models.seam import ServedModel
from metal_plugin.sampling.sampler import Sampler
from metal_plugin.worker.output import StepOutput
from metal_plugin.worker.packing import pack
from metal_plugin.worker.requests import Request, Requests


class Runner:
    def __init__(self, model: ServedModel, pool: Pool, sampler: Sampler) -> None:
        self.model, self.pool, self.sampler = model, pool, sampler
        self.requests = Requests(sampler)
        self._unsettled: deque[StepOutput] = deque()
        self._forwarded: tuple[list[str], Batch, list[Request], mx.array] | None = None

    def execute(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        """Build the step's forward pass. Unless the step is empty, `sample` must follow."""
        self._settle(keep=1)  # The latest step's tokens feed this one on the device.
        self.requests.apply(step)
        # Blocks that vLLM lists for zeroing are left alone: nothing reads an unwritten slot.
        if step.kv_cache_block_copies:
            self.pool.storage.copy(step.kv_cache_block_copies)
        if not step.total_num_scheduled_tokens:
            return ModelRunnerOutput(req_ids=[])
        latest = self._unsettled[-1] if self._unsettled else None
        batch, requests = pack(self.requests, step, latest)
        hidden = self.model.backbone(batch, self.pool)
        if step.pending_structured_output_tokens:  # `sample` will wait for the latest step.
            self.pool.storage.submit(hidden)
        self._forwarded = (list(step.num_scheduled_tokens), batch, requests, hidden)
        return None

    def sample(self, grammar: GrammarOutput | None) -> StepOutput:
        assert self._forwarded is not None
        (request_ids, batch, requests, hidden), self._forwarded = self._forwarded, None
        ends = [span.position + span.length for span in batch.spans]
        positions = [end for end, r in zip(ends, requests, strict=True) if end >= r.prefill_length]
        sampling = [r for end, r in zip(ends, requests, strict=True) if end >= r.prefill_length]
        rows = [request.sampling for request in sampling]
        if self.sampler.needs_history(rows):
            self._settle(keep=0)
        logits = self.model.head(hidden, batch.logit_rows)
        sampled = self.sampler.sample(logits, rows, positions, grammar)
        done = self.pool.storage.submit(sampled.tokens, *(sampled.scores or ()))
        self._score_prompts(batch, requests, hidden)
        self._unsettled.append(StepOutput(request_ids, sampling, sampled, done))
        return self._unsettled[-1]

    def _settle(self, keep: int) -> None:
        while len(self._unsettled) > keep:
            self._unsettled.popleft().settle()

    def _score_prompts(self, batch: Batch, requests: list[Request], hidden: mx.array) -> None:
        for span, request, row in zip(batch.spans, requests, batch.cu_rows.tolist(), strict=False):
            if scorer := request.sampling.prompt_scorer:
                head = partial(self.model.head, hidden[row:])
                scorer.add_chunk(span.position, span.length, head)
