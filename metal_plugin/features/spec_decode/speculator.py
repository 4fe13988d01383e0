"""Speculation's part of a step: it decides who drafts and how far, and learns from the outcome."""

import time
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData

from metal_plugin.cache.layers import Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.features.interface import NumRows, OnSettled, Speculator
from metal_plugin.features.spec_decode.acceptance import Acceptance, drafter_odds
from metal_plugin.features.spec_decode.drafter import Drafter, DraftState, NumDrafts
from metal_plugin.features.spec_decode.ngram import NgramDrafter
from metal_plugin.features.spec_decode.pacing import Forecasts, Pacer
from metal_plugin.features.spec_decode.rewinding import RecurrentStates
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch
from metal_plugin.models.findings import Findings
from metal_plugin.step import MAX_ROWS, DraftTokens, RequestState, Step, StepTimes

# Beside another drafter, these take the place of prompt_lookup_min and prompt_lookup_max.
_COPY_LENGTHS = (6, 32)


class PacedSpeculator(Speculator):
    """Gives each request a copy from its own text, the drafter's drafts, or nothing."""

    def __init__(
        self,
        drafter: Drafter,
        target_layers: Sequence[Layer],
        vllm_config: VllmConfig,
        findings: Findings,
    ) -> None:
        """What it learns of costs and odds is kept in `findings`, and so survives sleep."""
        self.drafter, self.modules, self.layers = drafter, drafter.modules, drafter.layers
        self._vllm_config, self.reads_hidden_states = vllm_config, drafter.reads_last_layers
        self._recurrent = RecurrentStates((*target_layers, *drafter.layers), vllm_config)
        self.copier = drafter if isinstance(drafter, NgramDrafter) else NgramDrafter(*_COPY_LENGTHS)
        self.copier.vocab_size = vllm_config.model_config.get_vocab_size()
        self.copier.odds = findings.setdefault("odds of copies", self.copier.odds)
        self._odds, self._findings = findings.once("odds of drafts", drafter_odds), findings
        self._states: dict[str, DraftState] = {}
        self._acceptances: dict[str, Acceptance] = {}  # These are for the drafter's drafts.
        self._drafted: dict[RequestState, int] = {}  # The drafter's part of the step being built.
        self._previous_requests: list[RequestState] = []

    def set_step_times(self, step_times: StepTimes) -> None:
        # All ranks must make the same plans, and their clocks differ.
        is_live = self._vllm_config.parallel_config.world_size == 1
        cost, is_block = self.drafter.cost, self.drafter.block_drafts > 0
        self._pacer = self._findings.once(
            "pacer", lambda: Pacer(step_times, is_live, cost, is_block)
        )

    def remove_request(self, req_id: str, finished: bool) -> None:
        if state := self._states.pop(req_id, None):
            self.copier.forget(state)
            del self._acceptances[req_id]
        self._recurrent.remove_request(req_id, finished)

    def add_request(self, request: RequestState, data: NewRequestData) -> None:
        self._states[request.req_id] = DraftState(request)
        self._acceptances[request.req_id] = Acceptance()

    def should_wait(self, reserved: NumRows, num_tokens: NumRows) -> bool:
        return any(self.plan(reserved, num_tokens))

    def propose(self, reserved: NumRows, num_tokens: NumRows, pool: KVPool) -> DraftTokens:
        num_copied, num_drafted = self.plan(reserved, num_tokens)
        # The drafter goes first, so that the device has work as soon as possible.
        drafts = self.drafter.propose(num_drafted, pool) if num_drafted else {}
        self._drafted = {state.request: len(ids) for state, ids in drafts.items()}
        copies = self.copier.propose(num_copied, pool) if num_copied else {}
        return {state.request: ids for state, ids in (drafts | copies).items()}

    def plan(self, reserved: NumRows, num_tokens: NumRows) -> tuple[NumDrafts, NumDrafts]:
        """Return how many tokens each request should copy, and how many the drafter should make."""
        if sum(num_tokens.values()) >= MAX_ROWS:
            return {}, {}
        states = [self._states[request.req_id] for request in num_tokens]
        copies: Forecasts = {}
        drafts: Forecasts = {}
        for span, state in enumerate(states):
            request = state.request
            if not (num_reserved := reserved.get(request)):
                continue
            if self.copier.may_propose(state) and (
                count := self.max_drafts(request, num_reserved, self.copier)
            ):
                copies[span] = self.copier.forecast(state, count)
            if self.drafter is self.copier or not self.drafter.may_propose(state):
                continue
            if count := self.max_drafts(request, num_reserved, self.drafter):
                acceptance = self._acceptances[request.req_id]
                drafts[span] = self._odds.forecast(acceptance, np.arange(count))
        spans = [(request.num_computed_tokens, count) for request, count in num_tokens.items()]
        plan = self._pacer.plan(spans, copies, drafts)
        return _by_state(plan.copies, states), _by_state(plan.drafts, states)

    def max_drafts(self, request: RequestState, num_reserved: int, source: Drafter) -> int:
        """Return the most drafts from `source` that would be valid in a request's next step."""
        params, num_tokens = request.sampling.params, request.num_computed_tokens + 1
        config = self._vllm_config
        # Only the asynchronous scheduler asks for the drafts before it makes a grammar's masks.
        if params.structured_outputs is not None and not config.scheduler_config.async_scheduling:
            return 0
        max_len = request.sampling.prompt_len + params.max_tokens - 1
        max_len = min(max_len, config.model_config.max_model_len)
        if source is not self.copier:
            max_len = min(max_len, config.speculative_config.draft_model_config.max_model_len)
        limit = min(max_len - num_tokens, num_reserved, source.block_drafts or num_reserved)
        return max(0, self._recurrent.max_drafts(request, limit))

    def prepare_inputs(self, step: Step, batch: InputBatch, context: ForwardContext) -> InputBatch:
        self._recurrent.prepare_inputs(step, context)
        return batch

    def observe(
        self, step: Step, context: ForwardContext, sampled_token_ids: mx.array, pool: KVPool
    ) -> OnSettled:
        hidden_states = self.drafter.observe(step, context, sampled_token_ids, pool)
        settle_states = self._recurrent.observe(step, context, pool)
        drafted, self._drafted = self._drafted, {}
        spans = [(span.num_computed_tokens, span.query_len) for span in step.batch.spans]
        self._pacer.begin_step(spans, list(drafted.values()), self._is_steady(step))
        self._previous_requests = step.requests
        running = [
            (self._states[request.req_id], self._acceptances[request.req_id], row)
            for request, row in step.first_logits_row.items()
        ]

        def settle(num_accepted: dict[RequestState, int]) -> None:
            self._pacer.end_step(time.perf_counter())
            for state, acceptance, first_row in running:
                accepted = num_accepted[state.request]
                if count := drafted.get(state.request):
                    self._odds.observe(acceptance, np.arange(count), accepted)
                acceptance.age(1 + accepted)
                if hidden_states is not None:
                    state.hidden_states = (hidden_states, first_row + accepted)
            settle_states(num_accepted)

        return settle

    def _is_steady(self, step: Step) -> bool:
        """Return whether a step only decodes, and for a request that the previous step had too."""
        spans = zip(step.batch.spans, step.requests, strict=True)
        only_decodes = all(span.num_computed_tokens >= r.prefill_len for span, r in spans)
        return only_decodes and any(map(self._previous_requests.__contains__, step.requests))


def _by_state(counts: dict[int, int], states: Sequence[DraftState]) -> NumDrafts:
    return {states[span]: counts[span] for span in sorted(counts, key=lambda span: -counts[span])}
