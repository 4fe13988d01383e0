"""The step: update the requests, draft, pack, run the model, sample, and return early."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from metal_plugin.cache.pool import KVPool
from metal_plugin.models.seam import ServedModel
from metal_plugin.sampling.sampler import Sampler
from metal_plugin.speculate.speculator import Speculator
from metal_plugin.tasks.feature import Feature
from metal_plugin.tasks.pooling.pooler import Pooler
from metal_plugin.worker.output import StepOutput
from metal_plugin.worker.packing import Packed, pack
from metal_plugin.worker.pooling import PooledOutput
from metal_plugin.worker.requests import Requests


class Runner:
    def __init__(
        self,
        model: ServedModel,
        pool: KVPool,
        sampler: Sampler,
        speculator: Speculator | None,
        features: Sequence[Feature],
    ) -> None:
        self.model, self.pool, self.sampler, self.speculator = model, pool, sampler, speculator
        self.requests, self.features = Requests(sampler), features
        self._unsettled: deque[StepOutput] = deque()
        self._forwarded: tuple[Packed, mx.array] | None = None

    def execute(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        """Build the step's forward pass. Unless the step is empty, `sample` must follow."""
        self.settle(keep=self._may_stay(step))
        self.requests.apply(step)
        for feature in self.features:
            feature.update(step)
        # Blocks that vLLM lists for zeroing are left alone: nothing reads an unwritten slot.
        if step.kv_cache_block_copies:
            self.pool.storage.copy(step.kv_cache_block_copies)
        if not step.total_num_scheduled_tokens:
            return ModelRunnerOutput(req_ids=[])
        drafts = self._draft(step)
        latest = self._unsettled[-1].in_flight if self._unsettled else None
        packed = pack(self.requests, step, latest, drafts)
        batch = packed.batch
        for feature in self.features:
            batch = feature.prepare(batch, [request.id for request in packed.requests])
        hidden = self.model.backbone(batch, self.pool)
        if step.pending_structured_output_tokens:  # `sample` will wait for the latest step.
            self.pool.storage.submit(hidden)
        self._forwarded = (packed, hidden)
        return None

    def sample(self, grammar: GrammarOutput | None) -> StepOutput:
        assert self._forwarded is not None
        (packed, hidden), self._forwarded = self._forwarded, None
        if self.sampler.needs_history(packed.rows):
            self.settle(keep=0)
        batch, seeds = packed.batch, None
        logits = self.model.head(hidden, batch.logits_indices)
        sampled = self.sampler.sample(logits, packed.rows, packed.positions, grammar)
        done = self.pool.storage.submit(sampled.sampled_token_ids, *(sampled.logprobs or ()))
        if self.speculator and (drafter := self.speculator.drafter).module is not None:
            seeds = drafter.follow(
                batch, packed.requests, hidden, sampled.sampled_token_ids, self.pool
            )
            done = self.pool.storage.submit()
        self._score_prompts(packed, hidden)
        self._unsettled.append(StepOutput(packed, sampled, done, seeds))
        return self._unsettled[-1]

    def pooled(self, pooler: Pooler) -> PooledOutput:
        """Follows `execute` in place of `sample`."""
        assert self._forwarded is not None
        (packed, hidden), self._forwarded = self._forwarded, None
        return PooledOutput(pooler, packed, hidden, self.pool)

    def settle(self, keep: int) -> None:
        while len(self._unsettled) > keep:
            self._unsettled.popleft().settle()

    def draft_token_ids(self) -> DraftTokenIds:
        """Within a step, its drafts, for a grammar. Between steps, the rows to reserve for some."""
        if self._forwarded is not None:
            drafts = self._forwarded[0].drafts
            return DraftTokenIds([r.id for r in drafts], [x.tolist() for x in drafts.values()])
        count = self.speculator.max_drafts if self.speculator else 0
        return DraftTokenIds(list(self.requests), [[-1] * count for _ in self.requests])

    def _may_stay(self, step: SchedulerOutput) -> int:
        """The latest step's tokens feed this one on the device, if it is known how many count."""
        return 0 if self._unsettled and self._unsettled[-1].has_drafts else 1

    def _draft(self, step: SchedulerOutput) -> dict[Any, mx.array]:
        # Users' processors are promised one row for each request.
        if self.speculator is None or self.sampler.custom.wanted_by:
            return {}
        reserved = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        sizes = (len(step.num_scheduled_tokens), step.total_num_scheduled_tokens - reserved)
        if not (counts := self.speculator.plan(self.requests.room_for_drafts(step), *sizes)):
            return {}
        self.settle(keep=0)
        return self.speculator.drafter.propose(counts, self.pool)

    def _score_prompts(self, packed: Packed, hidden: mx.array) -> None:
        rows = packed.batch.query_start_loc.tolist()
        for span, request, row in zip(packed.batch.spans, packed.requests, rows, strict=False):
            if scorer := request.sampling.prompt_logprobs:
                head = partial(self.model.head, hidden[row:])
                scorer.add_chunk(span.num_computed_tokens, span.query_len, head)
