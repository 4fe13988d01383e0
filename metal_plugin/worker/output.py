"""A step's result, which stays on the device until someone needs it."""

from functools import cached_property

import mlx.core as mx
import numpy as np
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from metal_plugin.sampling.sampler import SamplerOutput
from metal_plugin.worker.packing import InFlight, Packed


class StepOutput(AsyncModelRunnerOutput):
    """vLLM may call `get_output` from another thread, so that changes no request."""

    def __init__(
        self, step: Packed, sampled: SamplerOutput, done: mx.array, seeds: mx.array | None
    ) -> None:
        """All but the drafter's `seeds` have been submitted."""
        self._step, self._sampled, self._done, self._seeds = step, sampled, done, seeds
        self.in_flight = InFlight(sampled.sampled_token_ids, step.first_rows)
        self.has_drafts = bool(step.drafts)
        # A prompt's scores go out once, with the first token.
        self._scorers = {}
        for request in step.first_rows:
            if scorer := request.sampling.prompt_logprobs:
                self._scorers[request.id], request.sampling.prompt_logprobs = scorer, None

    @cached_property
    def _new_tokens(self) -> list[list[int]]:
        """Of each request that sampled.

        Every row samples as it would with no drafts, and counts if the drafts before it are
        what was sampled. That is rejection sampling, for a draft that is given as certain.
        """
        step = self._step
        if not step.rows:
            mx.eval(self._done)  # Or the chunks of a long prompt would pile up on the device.
        tokens = self._sampled.sampled_token_ids.tolist()
        if not step.drafts:
            return [[token] for token in tokens]
        inputs, new = np.array(step.batch.input_ids)[step.batch.logits_indices, 0], []
        for request, first in step.first_rows.items():
            row, last = first, first + len(step.drafts.get(request, ()))
            while row < last and tokens[row] == inputs[row + 1]:
                row += 1
            new.append(tokens[first : row + 1])
        return new

    def settle(self) -> None:
        """Append the tokens to their requests, and rewind past rejected drafts. Waits."""
        step, tentative = self._step, self._step.batch.tentative
        for (request, first), new in zip(step.first_rows.items(), self._new_tokens, strict=True):
            request.tokens += new
            drafted, accepted = len(step.drafts.get(request, ())), len(new) - 1
            request.drafting.acceptance.observe(drafted, accepted)
            if self._seeds is not None:
                request.drafting.seed = (self._seeds, first + accepted)
            if tentative and drafted:
                request.num_computed -= drafted - accepted
                request.sampling = step.rows[first + accepted]
                tentative.keep(step.requests.index(request), len(new))
        if tentative:
            tentative.close()

    def get_output(self) -> ModelRunnerOutput:
        step, scorers = self._step, self._scorers.items()
        tokens = {r.id: new[:] for r, new in zip(step.first_rows, self._new_tokens, strict=True)}
        drafted = {request.id: len(drafts) for request, drafts in step.drafts.items()}
        counts = [drafted.get(request_id, 0) for request_id in step.request_ids]
        return ModelRunnerOutput(
            req_ids=step.request_ids,
            sampled_token_ids=[tokens.get(request_id, []) for request_id in step.request_ids],
            logprobs=self._logprobs(),
            prompt_logprobs_dict={key: scorer.top() for key, scorer in scorers},
            prompt_token_id_logprobs_dict={key: scorer.named() for key, scorer in scorers},
            num_drafted_tokens_per_req=counts,
            num_verified_tokens_per_req=counts,
        )

    def get_kv_connector_output(self) -> None:
        return None

    def _logprobs(self) -> LogprobsLists | None:
        if self._sampled.logprobs is None:
            return None
        places = {row: place for place, row in enumerate(self._sampled.logprob_rows)}
        firsts = {request.id: places.get(row, 0) for request, row in self._step.first_rows.items()}
        # vLLM looks up each request's rows, and only if the request asked for logprobs.
        starts = [firsts.get(request_id, 0) for request_id in self._step.request_ids]
        return LogprobsLists(*(np.array(array) for array in self._sampled.logprobs), starts)
