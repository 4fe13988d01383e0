"""The worker's copy of the running requests, kept in step with the scheduler."""

from dataclasses import dataclass

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput

from metal_plugin.sampling.sampler import Settings


@dataclass(slots=True, eq=False)
class Request:
    id: str
    tokens: list[int]  # prompt and output. The latest token may still be on the device.
    prefill_length: int  # it samples once this many tokens are computed
    num_computed: int
    tables: list[np.ndarray]  # block ids, for each cache group
    settings: Settings


class Requests(dict[str, Request]):
    def __init__(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(None if seed is None else seed % 2**64)

    def apply(self, step: SchedulerOutput) -> None:
        # A preempted request comes back as a new one, with the scheduler's tokens.
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            tokens = list(new.prefill_token_ids)  # In one process, that is the scheduler's own.
            tables = [np.array(blocks, np.int32) for blocks in new.block_ids]
            settings = Settings.of(new.sampling_params, self._rng)
            self[new.req_id] = Request(
                new.req_id, tokens, len(tokens), new.num_computed_tokens, tables, settings
            )
        cached = step.scheduled_cached_reqs
        for request_id, num_computed, new_blocks in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            request = self[request_id]
            request.num_computed = num_computed
            if new_blocks is not None:
                request.tables = [
                    np.concatenate([table, np.array(blocks, np.int32)])
                    for table, blocks in zip(request.tables, new_blocks, strict=True)
                ]
