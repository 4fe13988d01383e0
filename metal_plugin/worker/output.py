"""A step's result, which stays on the device until someone needs it."""

from collections.abc import Sequence
from functools import cached_property

import mlx.core as mx
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from metal_plugin.worker.requests import Request


class StepOutput(AsyncModelRunnerOutput):
    """vLLM may call `get_output` from another thread, so that changes no request."""

    def __init__(
        self, request_ids: list[str], sampled: Sequence[Request], tokens: mx.array, done: mx.array
    ) -> None:
        self._request_ids = request_ids
        self.rows = {request: row for row, request in enumerate(sampled)}
        self.tokens = tokens  # [sampled], already submitted
        self._done = done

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
        sampled = [tokens.get(request_id, []) for request_id in self._request_ids]
        return ModelRunnerOutput(req_ids=self._request_ids, sampled_token_ids=sampled)

    def get_kv_connector_output(self) -> None:
        return None
