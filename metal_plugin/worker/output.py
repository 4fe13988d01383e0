"""A step's result, which stays on the device until someone needs it."""

from collections.abc import Sequence
from functools import cached_property

import mlx.core as mx
import numpy as np
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from metal_plugin.sampling.sampler import Sampled
from metal_plugin.worker.requests import Request


class StepOutput(AsyncModelRunnerOutput):
    """vLLM may call `get_output` from another thread, so that changes no request."""

    def __init__(
        self, request_ids: list[str], requests: Sequence[Request], sampled: Sampled, done: mx.array
    ) -> None:
        """`requests` are those that sampled. The arrays have been submitted."""
        self._request_ids, self._sampled, self._done = request_ids, sampled, done
        self.rows = {request: row for row, request in enumerate(requests)}
        self.tokens = sampled.tokens
        # A prompt's scores go out once, with the first token.
        self._scorers = {r.id: scorer for r in requests if (scorer := r.sampling.prompt_scorer)}
        for request in requests:
            request.sampling.prompt_scorer = None

    @cached_property
    def _host_tokens(self) -> list[int]:
        if not self.rows:
            mx.eval(self._done)  # Or the chunks of a long prompt would pile up on the device.
        return self.tokens.tolist()

    def settle(self) -> None:
        """Append the tokens to their requests. Waits for the step."""
        for request, token in zip(self.rows, self._host_tokens, strict=True):
            request.tokens.append(token)

    def get_output(self) -> ModelRunnerOutput:
        tokens = {r.id: [token] for r, token in zip(self.rows, self._host_tokens, strict=True)}
        scorers = self._scorers.items()
        return ModelRunnerOutput(
            req_ids=self._request_ids,
            sampled_token_ids=[tokens.get(request_id, []) for request_id in self._request_ids],
            logprobs=self._logprobs(),
            prompt_logprobs_dict={key: scorer.top() for key, scorer in scorers},
            prompt_token_id_logprobs_dict={key: scorer.named() for key, scorer in scorers},
        )

    def get_kv_connector_output(self) -> None:
        return None

    def _logprobs(self) -> LogprobsLists | None:
        if self._sampled.scores is None:
            return None
        ids = [request.id for request in self.rows]
        places = {ids[row]: place for place, row in enumerate(self._sampled.scored_rows)}
        # vLLM looks up each request's row, and only if the request asked for logprobs.
        starts = [places.get(request_id, 0) for request_id in self._request_ids]
        return LogprobsLists(*(np.array(array) for array in self._sampled.scores), starts)
