"""Turns a step's hidden states into what each pooling request asked for."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.pooler.activations import PoolerNormalize, get_act_fn
from vllm.pooling_params import PoolingParams
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.pool.late_interaction_runner import LateInteractionRunner

import shim_torch
from metal_plugin.cache.pool import KVPool
from metal_plugin.errors import NOT_FINITE, OutputWithErrors
from metal_plugin.features.interface import Pooler
from metal_plugin.features.pooling.encoders import TokenTypes
from metal_plugin.features.pooling.heads import Head, HeadKind, head_kind
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch
from metal_plugin.step import RequestState, Step

# Under this key of `extra_kwargs`, vLLM gives the range of the second text of a pair.
TOKEN_TYPES = "compressed_token_type_ids"


class _Prompt(NamedTuple):
    params: PoolingParams
    length: int
    tagged_positions: np.ndarray | None  # With `step_tag_id`, only these tokens get a result.
    chunks: list[mx.array]  # The hidden states so far, if the task has a result for each token.


class _Answer(NamedTuple):
    """Where a finished request's values lie among the arrays that its step computes."""

    params: PoolingParams
    array: int
    rows: int | slice


class PromptPooler(Pooler):
    def __init__(self, head: Head, model_config: ModelConfig) -> None:
        self._head, self.modules = head, [head]
        self._pooler_config = model_config.pooler_config
        self._dtype = shim_torch.mlx_dtype(model_config.head_dtype)
        self._activation = (
            PoolerNormalize()
            if head_kind(model_config) is HeadKind.EMBEDDING
            else get_act_fn(model_config.hf_config, static_num_labels=False)
        )
        self._late_interaction = LateInteractionRunner(enable_flash=False)
        self._prompts: dict[str, _Prompt] = {}

    def remove_request(self, req_id: str, finished: bool) -> None:
        self._prompts.pop(req_id, None)
        if finished:
            self._late_interaction.on_requests_finished([req_id])

    def add_request(self, request: RequestState, data: NewRequestData) -> None:
        params, tagged = data.pooling_params, None
        if params.step_tag_id is not None:
            tagged = np.flatnonzero(np.array(request.token_ids) == params.step_tag_id)
        self._prompts[request.req_id] = _Prompt(params, data.prompt_len, tagged, [])
        self._late_interaction.register_request(request.req_id, params)

    def prepare_inputs(self, step: Step, batch: InputBatch, context: ForwardContext) -> InputBatch:
        extras = [self._prompts[r.req_id].params.extra_kwargs or {} for r in step.requests]
        if any(extras):
            bounds = np.array([extra.get(TOKEN_TYPES, (0, 0)) for extra in extras])
            start, stop = bounds.repeat(np.diff(batch.query_start_loc), axis=0).T
            is_second = (start <= batch.positions_np) & (batch.positions_np < stop)
            context.set_input(TokenTypes, TokenTypes(is_second.astype(np.int32)))
        return batch

    def make_output(
        self, step: Step, hidden_states: mx.array, pool: KVPool
    ) -> "_AsyncPoolingOutput":
        arrays, answers = self._answer_prompts(step, hidden_states[:, 0])
        done = pool.storage.submit(*arrays)

        def read() -> dict[str, torch.Tensor]:
            mx.eval(done, arrays)
            return self._read_answers(arrays, answers)

        output = _AsyncPoolingOutput(step.scheduled_req_ids, read)
        # An abort could release a query before a deferred output has been scored against it.
        if any(answer.params.late_interaction_params for answer in answers.values()):
            output.get_output()
        return output

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        self._late_interaction.release_queries(query_keys)

    def _answer_prompts(
        self, step: Step, hidden_states: mx.array
    ) -> tuple[list[mx.array], dict[str, _Answer]]:
        """Return the arrays to evaluate, and the answers of the prompts that end in this step."""
        starts, arrays, answers, pooled = step.batch.query_start_loc, list[mx.array](), {}, {}
        for index, (span, request) in enumerate(zip(step.batch.spans, step.requests, strict=True)):
            prompt = self._prompts[request.req_id]
            is_complete = span.num_computed_tokens + span.query_len == prompt.length
            if prompt.params.task.startswith("token_"):
                # Gather the rows, since a slice would keep the whole step's array alive.
                prompt.chunks.append(hidden_states[mx.arange(*starts[index : index + 2].tolist())])
                if is_complete:
                    answers[request.req_id] = _Answer(prompt.params, len(arrays), slice(None))
                    arrays.append(self._project(_token_vectors(prompt)))
                else:
                    arrays.append(prompt.chunks[-1])
            elif is_complete:
                pooled[request.req_id] = index
        for req_id, index in pooled.items():
            answers[req_id] = _Answer(self._prompts[req_id].params, len(arrays), index)
        if pooled:
            arrays.append(self._project(self._span_vectors(starts, hidden_states)))
        return arrays or [hidden_states], answers

    def _span_vectors(self, query_start_loc: np.ndarray, hidden_states: mx.array) -> mx.array:
        """Return one vector for each span. Unless the type is LAST, a span is a whole prompt."""
        if (pooling_type := self._pooler_config.seq_pooling_type) == "MEAN":
            return _means(hidden_states, np.diff(query_start_loc))
        rows = query_start_loc[:-1] if pooling_type == "CLS" else query_start_loc[1:] - 1
        return hidden_states[mx.array(rows)]

    def _project(self, vectors: mx.array) -> mx.array:
        return self._head(vectors.astype(self._dtype)).astype(mx.float32)

    def _read_answers(
        self, arrays: list[mx.array], answers: dict[str, _Answer]
    ) -> dict[str, torch.Tensor]:
        """Finish the answers on the host, since the checkpoint's activation is a torch module."""
        wanted = {answer.array for answer in answers.values()}
        tensors = {index: torch.from_numpy(np.array(arrays[index])) for index in wanted}
        outputs = self._late_interaction.postprocess_pooler_output(
            [self._activate(tensors[i][rows], params) for params, i, rows in answers.values()],
            [answer.params for answer in answers.values()],
            list(answers),
            [True] * len(answers),
        )
        return dict(zip(answers, outputs, strict=True))

    def _activate(self, values: torch.Tensor, params: PoolingParams) -> torch.Tensor:
        values, config = values[..., : params.dimensions], self._pooler_config
        if config.logit_mean or config.logit_sigma:
            values = (values - (config.logit_mean or 0)) / (config.logit_sigma or 1)
        return self._activation(values) if params.use_activation else values.clone()


class _AsyncPoolingOutput(AsyncModelRunnerOutput):
    """A step's answers, which stay on the device until vLLM asks for them."""

    def __init__(self, req_ids: list[str], read: Callable[[], dict[str, torch.Tensor]]) -> None:
        self._req_ids, self._read = req_ids, read

    @cached_property
    def _answers(self) -> dict[str, torch.Tensor]:
        return self._read()

    def get_output(self) -> ModelRunnerOutput:
        outputs = [self._answers.get(req_id) for req_id in self._req_ids]
        errors = {
            req_id: NOT_FINITE for req_id, x in self._answers.items() if not x.isfinite().all()
        }
        return OutputWithErrors(self._req_ids, pooler_output=outputs, request_errors=errors)

    def get_kv_connector_output(self) -> None:
        return None


def _token_vectors(prompt: _Prompt) -> mx.array:
    """Return the vectors of a complete prompt for a token task, and free its chunks."""
    hidden_states = mx.concatenate(prompt.chunks)
    prompt.chunks.clear()
    if late_chunking := prompt.params.late_chunking_params:
        edges = [*range(0, prompt.length, late_chunking.chunk_size), prompt.length]
        return _means(hidden_states, np.diff(edges))
    if prompt.tagged_positions is not None:
        return hidden_states[mx.array(prompt.tagged_positions)]
    return hidden_states


def _means(hidden_states: mx.array, counts: np.ndarray) -> mx.array:
    """Return the float32 mean of each consecutive run of `counts[i]` rows."""
    runs = mx.array(np.arange(len(counts)).repeat(counts))
    sums = mx.zeros((len(counts), hidden_states.shape[1]))
    return sums.at[runs].add(hidden_states.astype(mx.float32)) / mx.array(counts)[:, None]
