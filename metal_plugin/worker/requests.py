"""The worker's copy of the running requests, kept in step with the scheduler."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

import shim_torch
from metal_plugin.sampling.sampler import Sampler, SamplingState
from metal_plugin.speculate.drafter import Drafting


@dataclass(slots=True, eq=False)
class Request:
    id: str
    tokens: list[int]  # prompt and output. The latest token may still be on the device.
    prefill_length: int  # it samples once this many tokens are computed
    num_computed: int  # with the steps in flight, and without the drafts that were rejected
    block_tables: list[np.ndarray]  # block ids, for each cache group
    sampling: SamplingState
    embeds: mx.array | None  # [prompt, hidden]
    is_embed: np.ndarray | None  # [prompt], where those stand in for the tokens
    drafting: Drafting = field(default_factory=Drafting)


class Requests(dict[str, Request]):
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def apply(self, step: SchedulerOutput) -> None:
        # A preempted request comes back as a new one, with the scheduler's tokens.
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.pop(request_id, None)
            self._sampler.remove_request(request_id)
        for new in step.scheduled_new_reqs:
            self[new.req_id] = self._start(new)
        cached = step.scheduled_cached_reqs
        # The scheduler's own count of computed tokens takes every draft in flight as accepted.
        for request_id, new_blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if new_blocks is not None:
                request = self[request_id]
                request.block_tables = [
                    np.concatenate([table, np.array(blocks, np.int32)])
                    for table, blocks in zip(request.block_tables, new_blocks, strict=True)
                ]

    def room_for_drafts(self, step: SchedulerOutput) -> dict[Any, int]:
        """The scheduler only reserves the rows. It also pads a new request, which cannot draft."""
        reserved = ((self[key], len(x)) for key, x in step.scheduled_spec_decode_tokens.items())
        return {r: count for r, count in reserved if r.num_computed >= r.prefill_length}

    def _start(self, new: NewRequestData) -> Request:
        tokens = list(new.prefill_token_ids)  # In one process, that is the scheduler's own.
        # In one process vLLM skips this, which is what makes its scheduler stop at
        # the end-of-sequence ids of the generation config.
        params = new.sampling_params or SamplingParams()  # A pooling request never uses them.
        params.__post_init__()
        embeds = is_embed = None
        if new.prompt_embeds is not None:
            embeds = shim_torch.to_mlx(new.prompt_embeds)
            is_embed = ~np.array(new.prompt_is_token_ids or [False] * new.prompt_len)
        return Request(
            new.req_id,
            tokens,
            len(tokens),
            new.num_computed_tokens,
            [np.array(blocks, np.int32) for blocks in new.block_ids],
            self._sampler.add_request(new.req_id, params, tokens, new.prompt_len),
            embeds,
            is_embed,
        )
