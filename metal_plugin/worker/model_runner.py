"""The step: update the requests, draft, pack, run the model, sample, and return without waiting."""

from collections import deque
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from vllm.config import VllmConfig
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, ModelRunnerOutput

import shim_torch
from metal_plugin import upstream
from metal_plugin.arrays import int_list
from metal_plugin.backend import Backend
from metal_plugin.cache.checkpoints import checkpoint_rule
from metal_plugin.cache.pool import KVPool
from metal_plugin.errors import RequestFailed
from metal_plugin.features.interface import (
    KVTransfer,
    LoadedFeature,
    LoRAManager,
    Pooler,
    Speculator,
)
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.tuning import Tuning
from metal_plugin.log import logger
from metal_plugin.models.interface import Model
from metal_plugin.parallel.shard import Shard
from metal_plugin.step import DraftTokens, EncoderInputs, RequestState, Step
from metal_plugin.worker.async_output import AsyncOutput
from metal_plugin.worker.packing import pack_step
from metal_plugin.worker.residency import SLEEP_TAGS, LoadedState, Residency


class _ExecuteModelState(NamedTuple):
    """What `execute_model` leaves for `sample_tokens`."""

    step: Step
    context: ForwardContext
    hidden_states: mx.array
    loaded: LoadedState
    pool: KVPool


class MetalModelRunner:
    """Keeps the requests, and takes the steps. Nothing else reads a `SchedulerOutput`."""

    def __init__(self, vllm_config: VllmConfig, residency: Residency, shard: Shard) -> None:
        self.vllm_config, self.residency, self._shard = vllm_config, residency, shard
        self.requests: dict[str, RequestState] = {}
        # These steps have been submitted, and their tokens are not yet in their requests.
        self._unsettled: deque[AsyncOutput] = deque()
        self._execute_model_state: _ExecuteModelState | None = None
        self._early_errors: dict[str, RequestError] = {}  # The next output will carry these.
        self._dropped_req_ids: list[str] = []  # Those of a step that sleep has cut short.
        self._num_placeholders = 0  # The most drafts that the scheduler allows in the next step.
        self._is_mid_step = False  # It stays set if a step fails.
        self.kv_transfer = next((f for f in residency.features if isinstance(f, KVTransfer)), None)
        residency.on_new_pool.append(self._attach_pool)

    # The life cycle

    @property
    def loaded(self) -> LoadedState | None:
        return self.residency.loaded

    @property
    def loaded_features(self) -> Sequence[LoadedFeature]:
        return self.loaded.features if self.loaded else ()

    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, backend: Backend, start_layer: int, tuning: Tuning
    ) -> None:
        """Allocate the pool. The plan has now settled the limits, so make the sampler too."""
        self._checkpoint_rule = checkpoint_rule(kv_cache_config, self.vllm_config)
        self.residency.initialize_kv_cache(kv_cache_config, backend, start_layer, tuning)
        self.sampler = self._shard.make_sampler(self.vllm_config)

    def discard(self, tags: Collection[str]) -> None:
        """Finish the steps in flight, and free what `tags` name. Idle release comes here too."""
        self.settle(keep=0)
        mx.synchronize()
        if self._execute_model_state:  # vLLM defers sampling for a grammar, and can sleep first.
            self._dropped_req_ids = self._take_execute_model_state().step.scheduled_req_ids
        if not set(tags).isdisjoint(SLEEP_TAGS):
            self._detach_pool()
        self.residency.discard(tags)

    def shutdown(self) -> None:
        self._detach_pool()
        self._unsettled.clear()
        self.requests.clear()
        self._execute_model_state = None
        self.residency.unload()

    def _attach_pool(self, pool: KVPool) -> None:
        if self.kv_transfer:
            managers = (f for f in self.residency.features if isinstance(f, LoRAManager))
            layers = self.residency.require_loaded().layers
            self.kv_transfer.attach_pool(pool, layers, next(managers, None))

    def _detach_pool(self) -> None:
        is_intact, self._is_mid_step = not self._is_mid_step, False
        if self.kv_transfer:
            if is_intact:
                self.settle(keep=0)
            self.kv_transfer.detach_pool(is_intact)

    # The step

    def execute_model(
        self, scheduler_output: SchedulerOutput
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput | None:
        """Build the step's forward pass. If this returns None, `sample_tokens` must follow."""
        has_tokens = scheduler_output.total_num_scheduled_tokens > 0
        needs_pool = has_tokens or (self.kv_transfer and self.kv_transfer.needs_pool)
        if needs_pool and self.residency.sleeping_tags:  # POST /resume does not wake the worker.
            logger.info("Waking up, since the scheduler was resumed during sleep")
            self.residency.wake_up(SLEEP_TAGS)
        self._is_mid_step = True
        self.settle(keep=self._num_overlapping_steps(scheduler_output.num_scheduled_tokens))
        self._update_requests(scheduler_output)
        loaded = self.loaded
        if pool := loaded and loaded.pool:
            self._update_blocks(scheduler_output, pool)
        if not (loaded and pool and has_tokens):
            self._is_mid_step = False
            return ModelRunnerOutput(req_ids=[])

        self._num_placeholders = scheduler_output.num_spec_tokens_to_schedule
        step = self._pack(scheduler_output, pool)
        batch = step.batch
        context = ForwardContext(needs_hidden_states=self.needs_hidden_states(step))
        for feature in loaded.features:
            batch = feature.prepare_inputs(step, batch, context)
        hidden_states = loaded.model.forward(batch, pool, context)
        for feature in loaded.features:
            if isinstance(feature, Pooler):
                return feature.make_output(step, hidden_states, pool)
        # A grammar's mask waits for the previous step's tokens, so start the device meanwhile.
        if scheduler_output.pending_structured_output_tokens:
            pool.storage.submit(hidden_states)
        self._execute_model_state = _ExecuteModelState(step, context, hidden_states, loaded, pool)
        return None

    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> ModelRunnerOutput | AsyncOutput:
        """Sample, and submit the step to the device. The output is read later."""
        req_ids, self._dropped_req_ids = self._dropped_req_ids, []
        if req_ids:  # The scheduler has aborted or preempted them all.
            return ModelRunnerOutput(req_ids, sampled_token_ids=[[] for _ in req_ids])
        output = self.sample_step(grammar_output)
        output.early_errors, self._early_errors = self._early_errors, {}
        self._is_mid_step = False
        return output

    def sample_step(self, grammar_output: GrammarOutput | None) -> AsyncOutput:
        step, context, hidden_states, loaded, pool = self._take_execute_model_state()
        if self.sampler.needs_history(step.sampling_states):
            self.settle(keep=0)
        logits = loaded.model.compute_logits(hidden_states, step.batch.logits_indices)
        sampled = self.sampler.sample(
            logits, step.sampling_states, step.sampled_positions, grammar_output
        )
        done = pool.storage.submit(sampled.reported_token_ids, *(sampled.logprobs or ()))
        on_settled = None
        if speculator := self._speculator():
            on_settled = speculator.observe(step, context, sampled.sampled_token_ids, pool)
            done = pool.storage.submit() if speculator.modules else done
        _compute_prompt_logprobs(step, hidden_states, loaded.model)
        self._unsettled.append(AsyncOutput(step, sampled, done, on_settled))
        return self._unsettled[-1]

    def settle(self, keep: int) -> None:
        """Wait for all but the latest `keep` steps, and add their tokens to their requests."""
        while len(self._unsettled) > keep:
            self._unsettled.popleft().settle()

    def take_draft_token_ids(self) -> DraftTokenIds:
        """Within a step, return its drafts, for a grammar's masks.

        Between steps, return placeholders, for which the scheduler reserves rows in the next.
        """
        if self._execute_model_state is not None:
            drafts = self._execute_model_state.step.draft_token_ids
            return DraftTokenIds([r.req_id for r in drafts], list(map(int_list, drafts.values())))
        count = self._num_placeholders if self._speculator() else 0
        return DraftTokenIds(list(self.requests), [[-1] * count for _ in self.requests])

    def dummy_run(self) -> None:
        """Run one token, in the null block that vLLM gives to no request, and wait for it."""
        loaded = self.residency.require_loaded()
        assert loaded.pool is not None
        span = Span(0, 1, [np.zeros(1, np.int32)] * len(loaded.pool.block_sizes), 0)
        logits = loaded.model.logits(InputBatch.pack([span], mx.array([0]), [1]), loaded.pool)
        mx.eval(loaded.pool.storage.submit(logits), logits)

    def needs_hidden_states(self, step: Step) -> bool:
        """Return False for a step that only fills the caches, as a prompt's early chunks do."""
        return (
            bool(step.sampling_states)
            or any(request.sampling.prompt_logprobs for request in step.requests)
            or any(feature.reads_hidden_states for feature in self.loaded_features)
        )

    def _num_overlapping_steps(self, req_ids: Collection[str]) -> int:
        """Return how many steps may stay unsettled while one for these requests is built.

        The latest step's tokens can feed the next on the device. That does not work after a step
        with drafts, since the next positions depend on how many were accepted.
        """
        return 0 if self._unsettled and self._unsettled[-1].has_drafts else 1

    def _update_requests(self, scheduler_output: SchedulerOutput) -> None:
        for req_id in scheduler_output.finished_req_ids:
            self._remove_request(req_id, finished=True)
        # A preempted request comes back as a new one, with the scheduler's list of its tokens.
        for req_id in scheduler_output.preempted_req_ids or ():
            self._remove_request(req_id, finished=False)
        for data in scheduler_output.scheduled_new_reqs:
            self._add_request(data)
        # The runner keeps its own count of computed tokens, because the scheduler's count takes
        # every draft in flight as accepted.
        cached = scheduler_output.scheduled_cached_reqs
        for req_id, new_block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if new_block_ids is not None:
                request = self.requests[req_id]
                request.block_tables = [
                    np.concatenate([block_table, np.array(block_ids, np.int32)])
                    for block_table, block_ids in zip(
                        request.block_tables, new_block_ids, strict=True
                    )
                ]
        for feature in self.loaded_features:
            feature.execute_encoder(
                EncoderInputs(
                    scheduler_output.scheduled_encoder_inputs,
                    scheduler_output.encoder_input_updates,
                    scheduler_output.free_encoder_mm_hashes,
                )
            )

    def _update_blocks(self, scheduler_output: SchedulerOutput, pool: KVPool) -> None:
        # The blocks in `new_block_ids_to_zero` are left alone, as nothing reads an unwritten slot.
        copies = scheduler_output.kv_cache_block_copies or ()
        if self.kv_transfer:
            self.kv_transfer.begin_step(_new_block_ids(scheduler_output, pool), copies)
        if copies:
            pool.storage.copy(copies)
        if self.kv_transfer:
            self.kv_transfer.transfer(scheduler_output.num_scheduled_tokens)

    def _remove_request(self, req_id: str, finished: bool) -> None:
        self.requests.pop(req_id, None)
        self.sampler.remove_request(req_id)
        for feature in self.loaded_features:
            feature.remove_request(req_id, finished)

    def _add_request(self, data: NewRequestData) -> None:
        if data.req_id in self.requests:  # A streaming session goes on under the same id.
            self._remove_request(data.req_id, finished=False)
        token_ids = list(data.prefill_token_ids)  # In one process, that list is the scheduler's.
        params = data.sampling_params or SamplingParams()  # A pooling request has none.
        # In one process these are the scheduler's own parameters, and it needs the change.
        upstream.finish_sampling_params(params)
        prompt_embeds = is_embed = None
        if data.prompt_embeds is not None:
            prompt_embeds = shim_torch.to_mlx(data.prompt_embeds)
            is_embed = ~np.array(data.prompt_is_token_ids or [False] * data.prompt_len)
        request = self.requests[data.req_id] = RequestState(
            req_id=data.req_id,
            token_ids=token_ids,
            prefill_len=len(token_ids),
            num_computed_tokens=data.num_computed_tokens,
            block_tables=[np.array(block_ids, np.int32) for block_ids in data.block_ids],
            sampling=self.sampler.add_request(data.req_id, params, token_ids, data.prompt_len),
            prompt_embeds=prompt_embeds,
            is_embed=is_embed,
        )
        for feature in self.loaded_features:
            try:
                feature.add_request(request, data)
            except RequestFailed as error:  # It is in this step all the same.
                self._early_errors[data.req_id] = RequestError("request_failed", str(error))

    def _pack(self, scheduler_output: SchedulerOutput, pool: KVPool) -> Step:
        # The scheduler only reserves rows for drafts, and counts them among the scheduled tokens.
        num_tokens = {self.requests[k]: n for k, n in scheduler_output.num_scheduled_tokens.items()}
        reserved = {}
        for req_id, placeholders in scheduler_output.scheduled_spec_decode_tokens.items():
            request = self.requests[req_id]
            num_tokens[request] -= len(placeholders)
            if request.num_computed_tokens >= request.prefill_len:  # It also pads new requests.
                reserved[request] = len(placeholders)
        drafts = self._propose_drafts(reserved, num_tokens, pool) if reserved else {}
        in_flight = self._unsettled[-1].in_flight if self._unsettled else None
        has_new = bool(scheduler_output.scheduled_new_reqs)
        return pack_step(num_tokens, drafts, in_flight, has_new, self._checkpoint_rule)

    def _propose_drafts(
        self, reserved: dict[RequestState, int], num_tokens: dict[RequestState, int], pool: KVPool
    ) -> DraftTokens:
        # vLLM promises users' logits processors one row for each request.
        if (speculator := self._speculator()) is None or self.sampler.custom.active_req_ids:
            return {}
        if self._unsettled and not speculator.should_wait(reserved, num_tokens):
            return {}
        self.settle(keep=0)
        return speculator.propose(reserved, num_tokens, pool)

    def _speculator(self) -> Speculator | None:
        return self.loaded.speculator if self.loaded else None

    def _take_execute_model_state(self) -> _ExecuteModelState:
        state, self._execute_model_state = self._execute_model_state, None
        assert state is not None, "sample_tokens follows an execute_model that returned None"
        return state


def _new_block_ids(scheduler_output: SchedulerOutput, pool: KVPool) -> set[int]:
    """Return the blocks that a step's requests have just been given to write to."""
    new: set[int] = set()
    for tables in filter(None, scheduler_output.scheduled_cached_reqs.new_block_ids):
        new.update(*tables)
    for data in scheduler_output.scheduled_new_reqs:
        for table, size in zip(data.block_ids, pool.block_sizes, strict=True):
            new.update(table[data.num_computed_tokens // size :])
    return new


def _compute_prompt_logprobs(step: Step, hidden_states: mx.array, model: Model) -> None:
    first_rows = step.batch.query_start_loc.tolist()
    for span, request, row in zip(step.batch.spans, step.requests, first_rows, strict=False):
        if prompt_logprobs := request.sampling.prompt_logprobs:
            compute_logits = partial(model.compute_logits, hidden_states[row:])
            prompt_logprobs.add_chunk(span.num_computed_tokens, span.query_len, compute_logits)
