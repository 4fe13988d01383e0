"""Speculation's part of a step: it decides who drafts and how far, and learns from the outcome."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData

from metal_plugin.cache.layers import Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.features.interface import OnSettled, Speculator
from metal_plugin.features.spec_decode.drafter import Drafter, DraftState
from metal_plugin.features.spec_decode.pacing import MAX_ROWS
from metal_plugin.features.spec_decode.rewinding import RecurrentStates
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch
from metal_plugin.step import DraftTokens, RequestState, Step


class PacedSpeculator(Speculator):
    def __init__(
        self, drafter: Drafter, target_layers: Sequence[Layer], vllm_config: VllmConfig
    ) -> None:
        self.drafter, self.modules, self.layers = drafter, drafter.modules, drafter.layers
        self._vllm_config, self.reads_hidden_states = vllm_config, bool(drafter.modules)
        self._recurrent = RecurrentStates((*target_layers, *drafter.layers), vllm_config)
        self._states: dict[str, DraftState] = {}

    def remove_request(self, req_id: str, finished: bool) -> None:
        self._states.pop(req_id, None)
        self._recurrent.remove_request(req_id, finished)

    def add_request(self, request: RequestState, data: NewRequestData) -> None:
        self._states[request.req_id] = DraftState(request)

    def choose_num_drafts(
        self, reserved: dict[RequestState, int], num_reqs: int, num_tokens: int
    ) -> dict[RequestState, int]:
        spare_rows = (MAX_ROWS - num_tokens) // max(len(reserved), 1)
        if spare_rows <= 0:
            return {}
        counts = {}
        for request, num_reserved in reserved.items():
            state = self._states[request.req_id]
            limit = min(num_reserved, spare_rows, self._max_drafts(request))
            count = state.acceptance.best_num_drafts(limit, num_reqs, self.drafter.cost)
            if count and self.drafter.may_propose(state):
                counts[request] = count
        return dict(sorted(counts.items(), key=lambda item: -item[1]))

    def propose(self, num_drafts: dict[RequestState, int], pool: KVPool) -> DraftTokens:
        counts = {self._states[request.req_id]: count for request, count in num_drafts.items()}
        return {state.request: ids for state, ids in self.drafter.propose(counts, pool).items()}

    def prepare_inputs(self, step: Step, batch: InputBatch, context: ForwardContext) -> InputBatch:
        self._recurrent.prepare_inputs(step, context)
        return batch

    def observe(
        self, step: Step, context: ForwardContext, sampled_token_ids: mx.array, pool: KVPool
    ) -> OnSettled:
        hidden_states = self.drafter.observe(step, context, sampled_token_ids, pool)
        states = [self._states[request.req_id] for request in step.first_logits_row]
        settle_states = self._recurrent.observe(step, context, pool)
        return partial(_settle, step, states, hidden_states, settle_states)

    def _max_drafts(self, request: RequestState) -> int:
        """Return the most drafts that would be valid for a request in its next step."""
        params, num_tokens = request.sampling.params, request.num_computed_tokens + 1
        # Only the asynchronous scheduler asks for the drafts before it makes a grammar's masks.
        is_async = self._vllm_config.scheduler_config.async_scheduling
        if params.structured_outputs is not None and not is_async:
            return 0
        max_model_len = self._vllm_config.speculative_config.draft_model_config.max_model_len
        limit = min(max_model_len, request.sampling.prompt_len + params.max_tokens - 1) - num_tokens
        return self._recurrent.max_drafts(request, limit)


def _settle(
    step: Step,
    states: list[DraftState],
    hidden_states: mx.array | None,
    settle_states: OnSettled,
    num_accepted: dict[RequestState, int],
) -> None:
    for state in states:
        request, accepted = state.request, num_accepted[state.request]
        num_drafted = len(step.draft_token_ids.get(request, ()))
        state.acceptance.observe(num_drafted, accepted)
        if hidden_states is not None:
            state.hidden_states = (hidden_states, step.first_logits_row[request] + accepted)
    settle_states(num_accepted)
