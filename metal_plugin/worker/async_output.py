"""A step's result, which stays on the device until the runner or vLLM needs it."""

from functools import cached_property

import mlx.core as mx
import numpy as np
from vllm import envs
from vllm.outputs import RequestError
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from metal_plugin.arrays import int_list
from metal_plugin.errors import NOT_FINITE, OutputWithErrors, refusal
from metal_plugin.features.interface import OnSettled
from metal_plugin.sampling.sampler import MODEL_NOT_FINITE, NO_TOKEN_LEFT, SamplerOutput
from metal_plugin.step import RequestState, Step
from metal_plugin.worker.packing import InFlightTokens

_ERRORS = {
    MODEL_NOT_FINITE: NOT_FINITE,
    NO_TOKEN_LEFT: refusal(
        "The request leaves no token that could come next. Loosen its structured output, "
        "allowed_token_ids, bad_words, logit_bias, min_tokens or penalties."
    ),
}


class AsyncOutput(AsyncModelRunnerOutput):
    """The runner calls `settle`, and vLLM calls `get_output`, in either order.

    vLLM may do so from another thread, so `get_output` changes no request.
    """

    def __init__(
        self,
        step: Step,
        sampled: SamplerOutput,
        done: mx.array,
        on_settled: OnSettled | None = None,
    ) -> None:
        """`sampled` has been submitted to the device. Evaluating `done` waits for the step."""
        self._step, self._sampled, self._done, self._on_settled = step, sampled, done, on_settled
        self.in_flight = InFlightTokens(sampled.sampled_token_ids, step.first_logits_row)
        self.has_drafts = bool(step.draft_token_ids)
        self.early_errors: dict[str, RequestError] = {}  # These requests failed as they were added.
        # vLLM takes a prompt's logprobs once, together with the request's first token.
        self._prompt_logprobs = {}
        for request in step.first_logits_row:
            if prompt_logprobs := request.sampling.prompt_logprobs:
                self._prompt_logprobs[request.req_id] = prompt_logprobs
                request.sampling.prompt_logprobs = None

    @cached_property
    def _new_token_ids(self) -> dict[RequestState, list[int]]:
        """The new tokens of each request that sampled. Reading this waits for the device.

        Every row samples as it would with no drafts. Its token counts if each draft before it
        equals the token sampled at that place. This is rejection sampling for a draft that is
        given as certain. A request whose logits were not finite ends with a negative id.
        """
        step = self._step
        if not step.sampling_states:
            mx.eval(self._done)  # Otherwise the chunks of a long prompt would pile up there.
        sampled = self._read_token_ids()
        if not step.draft_token_ids:
            return {request: [sampled[row]] for request, row in step.first_logits_row.items()}
        inputs, new = np.array(step.batch.input_ids.tolist())[step.batch.logits_indices, 0], {}
        for request, first in step.first_logits_row.items():
            row, last = first, first + len(step.draft_token_ids.get(request, ()))
            while row < last and sampled[row] == inputs[row + 1]:
                row += 1
            new[request] = sampled[first : row + 1]
        return new

    def _read_token_ids(self) -> list[int]:
        return int_list(self._sampled.reported_token_ids)

    def settle(self) -> None:
        """Append the new tokens to their requests, and move back past rejected drafts."""
        step, new_token_ids = self._step, self._new_token_ids
        for request, new in new_token_ids.items():
            # A request that has failed may take another step before the scheduler ends it.
            request.token_ids += new if new[-1] >= 0 else [*new[:-1], 0]
        for request, drafts in step.draft_token_ids.items():
            num_accepted = len(new_token_ids[request]) - 1
            request.num_computed_tokens -= len(drafts) - num_accepted
            request.sampling = step.sampling_states[step.first_logits_row[request] + num_accepted]
        if self._on_settled:
            self._on_settled({request: len(new) - 1 for request, new in new_token_ids.items()})
            self._on_settled = None  # It may hold the step's activations.

    def get_output(self) -> ModelRunnerOutput:
        step, prompts = self._step, self._prompt_logprobs.items()
        # The scheduler trims these lists in place, so it gets copies.
        new = {request.req_id: ids[:] for request, ids in self._new_token_ids.items()}
        drafted = {request.req_id: len(ids) for request, ids in step.draft_token_ids.items()}
        num_drafts = [drafted.get(req_id, 0) for req_id in step.scheduled_req_ids]
        errors = {req_id: _ERRORS[ids[-1]] for req_id, ids in new.items() if ids[-1] < 0}
        errors |= {req_id: NOT_FINITE for req_id, prompt in prompts if prompt.has_nans()}
        if NOT_FINITE in errors.values() and envs.VLLM_RAISE_ON_LOGIT_NANS:
            raise RuntimeError(f"{NOT_FINITE.message} VLLM_RAISE_ON_LOGIT_NANS ends the engine.")
        return OutputWithErrors(
            request_errors=errors | self.early_errors,
            req_ids=step.scheduled_req_ids,
            sampled_token_ids=[new.get(req_id, []) for req_id in step.scheduled_req_ids],
            logprobs=self._logprobs(),
            prompt_logprobs_dict={req_id: prompt.top_logprobs() for req_id, prompt in prompts},
            prompt_token_id_logprobs_dict={
                req_id: prompt.token_id_logprobs() for req_id, prompt in prompts
            },
            num_drafted_tokens_per_req=num_drafts,
            num_verified_tokens_per_req=num_drafts,
        )

    def get_kv_connector_output(self) -> None:
        return None

    def _logprobs(self) -> LogprobsLists | None:
        if self._sampled.logprobs is None:
            return None
        index_of = {row: index for index, row in enumerate(self._sampled.logprob_rows)}
        firsts = {r.req_id: index_of.get(row, 0) for r, row in self._step.first_logits_row.items()}
        # vLLM finds a request's rows by this offset, and only if the request asked for logprobs.
        offsets = [firsts.get(req_id, 0) for req_id in self._step.scheduled_req_ids]
        return LogprobsLists(*(np.array(array) for array in self._sampled.logprobs), offsets)
