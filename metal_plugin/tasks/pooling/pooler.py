"""Turns a step's hidden states into what each request asked for."""

from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.pooler.activations import PoolerNormalize, get_act_fn
from vllm.pooling_params import PoolingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.pool.late_interaction_runner import LateInteractionRunner

import shim_torch
from metal_plugin.input_batch import InputBatch
from metal_plugin.tasks.pooling.heads import Head, Kind, kind_of

TOKEN_TYPES = "compressed_token_type_ids"  # the range of a pair's second text


class Prompt(NamedTuple):
    params: PoolingParams
    length: int
    tagged: np.ndarray | None  # the positions that end a step of reasoning, if only they count
    chunks: list[mx.array]  # hidden states so far, if every token's is wanted


class Answer(NamedTuple):
    """A request's part of one of the step's results, before the activation."""

    params: PoolingParams
    result: int
    rows: int | slice


class Pooler:
    def __init__(self, head: Head, model: ModelConfig) -> None:
        self.head, self.kind, self._settings = head, kind_of(model), model.pooler_config
        self._dtype = shim_torch.mlx_dtype(model.head_dtype)
        self._activation = (
            PoolerNormalize()
            if self.kind is Kind.EMBEDDING
            else get_act_fn(model.hf_config, static_num_labels=False)
        )
        self.late_interaction = LateInteractionRunner(enable_flash=False)
        self.prompts: dict[str, Prompt] = {}

    def update(self, step: SchedulerOutput) -> None:
        self.late_interaction.on_requests_finished(step.finished_req_ids)
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.prompts.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            params, tagged = new.pooling_params, None
            if params.step_tag_id is not None:
                tagged = np.flatnonzero([t == params.step_tag_id for t in new.prefill_token_ids])
            self.prompts[new.req_id] = Prompt(params, new.prompt_len, tagged, [])
            self.late_interaction.register_request(new.req_id, params)

    def prepare(self, batch: InputBatch, request_ids: list[str]) -> InputBatch:
        extras = [self.prompts[key].params.extra_kwargs or {} for key in request_ids]
        if not any(extras):
            return batch
        bounds = np.array([extra.get(TOKEN_TYPES, (0, 0)) for extra in extras])
        start, stop = bounds.repeat(np.diff(batch.query_start_loc), axis=0).T
        is_second = (start <= batch.positions_np) & (batch.positions_np < stop)
        return replace(batch, token_types=is_second.astype(np.int32))

    def pool(
        self, batch: InputBatch, request_ids: list[str], hidden: mx.array
    ) -> tuple[list[mx.array], dict[str, Answer]]:
        """The arrays to evaluate, and where they answer the prompts that end in this step."""
        hidden, results, answers, pooled = hidden[:, 0], list[mx.array](), {}, {}
        for index, (span, key) in enumerate(zip(batch.spans, request_ids, strict=True)):
            prompt = self.prompts[key]
            is_whole = span.num_computed_tokens + span.query_len == prompt.length
            if prompt.params.task.startswith("token_"):
                # Gathered, since a slice would keep the whole step's array.
                prompt.chunks.append(
                    hidden[mx.arange(*batch.query_start_loc[index : index + 2].tolist())]
                )
                if is_whole:
                    answers[key] = Answer(prompt.params, len(results), slice(None))
                results.append(self._project(_by_token(prompt)) if is_whole else prompt.chunks[-1])
            elif is_whole:
                pooled[key] = index
        for key, index in pooled.items():
            answers[key] = Answer(self.prompts[key].params, len(results), index)
        if pooled:
            results.append(self._project(self._by_span(batch.query_start_loc, hidden)))
        return results or [hidden], answers

    def finish(self, values: torch.Tensor, params: PoolingParams) -> torch.Tensor:
        """On the host, where the checkpoint's activation is a torch module."""
        values, settings = values[..., : params.dimensions], self._settings
        if settings.logit_mean or settings.logit_sigma:
            values = (values - (settings.logit_mean or 0)) / (settings.logit_sigma or 1)
        return self._activation(values) if params.use_activation else values.clone()

    def _project(self, vectors: mx.array) -> mx.array:
        return self.head(vectors.astype(self._dtype)).astype(mx.float32)

    def _by_span(self, query_start_loc: np.ndarray, hidden: mx.array) -> mx.array:
        """Only under LAST can a span be less than a prompt."""
        if (mode := self._settings.seq_pooling_type) == "MEAN":
            return _means(hidden, np.diff(query_start_loc))
        return hidden[mx.array(query_start_loc[:-1] if mode == "CLS" else query_start_loc[1:] - 1)]


def _by_token(prompt: Prompt) -> mx.array:
    hidden = mx.concatenate(prompt.chunks)
    prompt.chunks.clear()
    if late := prompt.params.late_chunking_params:
        return _means(hidden, np.diff([*range(0, prompt.length, late.chunk_size), prompt.length]))
    return hidden if prompt.tagged is None else hidden[mx.array(prompt.tagged)]


def _means(hidden: mx.array, counts: np.ndarray) -> mx.array:
    """Of consecutive runs of rows, in float32."""
    runs = mx.array(np.arange(len(counts)).repeat(counts))
    sums = mx.zeros((len(counts), hidden.shape[1])).at[runs].add(hidden.astype(mx.float32))
    return sums / mx.array(counts)[:, None]
