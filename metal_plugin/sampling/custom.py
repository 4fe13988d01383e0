"""Runs the torch logits processors that users pass in `--logits-processors`.

They read the logits and the token history on the host, so a step that needs one of them waits
for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.logits_processor.loader import build_custom_logits_processors

import shim_torch

_CPU = torch.device("cpu")


class _HostBuffer:
    """An int32 array with the attributes of the CUDA runner's buffers.

    A processor may read it as `.np`, `.cpu` or `.gpu`. All three share one block of host memory.
    """

    def __init__(self, *shape: int) -> None:
        self.np = np.zeros(shape, np.int32)
        self.cpu = self.gpu = torch.from_numpy(self.np)


@dataclass(eq=False)
class _RequestStates:
    """The `req_states` that vLLM passes to a processor. Each request has one row, its `req_idx`."""

    device: torch.device
    max_num_reqs: int
    vocab_size: int
    all_token_ids: _HostBuffer  # [max_num_reqs, max_model_len]
    prompt_len: _HostBuffer  # [max_num_reqs]
    prefill_len: _HostBuffer  # [max_num_reqs], the prompt plus any output from before a preemption
    total_len: _HostBuffer  # [max_num_reqs], the number of valid entries in `all_token_ids`


class CustomProcessors:
    """The user's logits processors, and the request states that vLLM's interface promises them."""

    def __init__(self, config: VllmConfig) -> None:
        model_config, max_num_reqs = config.model_config, config.scheduler_config.max_num_seqs
        self._req_states = _RequestStates(
            device=_CPU,
            max_num_reqs=max_num_reqs,
            vocab_size=model_config.get_vocab_size(),
            all_token_ids=_HostBuffer(max_num_reqs, model_config.max_model_len),
            prompt_len=_HostBuffer(max_num_reqs),
            prefill_len=_HostBuffer(max_num_reqs),
            total_len=_HostBuffer(max_num_reqs),
        )
        self._processors = build_custom_logits_processors(
            config, self._req_states, False, model_config.logits_processors or ()
        )
        self._free_indices = list(range(max_num_reqs))
        self._req_id_to_index: dict[str, int] = {}
        # The ids of the requests to which at least one processor applies.
        self.active_req_ids: set[str] = set()

    def add_request(
        self, req_id: str, params: SamplingParams, token_ids: list[int], prompt_len: int
    ) -> None:
        """Give the request a row, and ask each processor whether it applies to the request."""
        if not self._processors:
            return
        self.remove_request(req_id)
        req_idx = self._req_id_to_index[req_id] = self._free_indices.pop()
        self._req_states.prompt_len.np[req_idx] = prompt_len
        self._req_states.prefill_len.np[req_idx] = len(token_ids)
        self._req_states.total_len.np[req_idx] = 0
        self._append_new_tokens(req_idx, token_ids)
        for processor in self._processors:
            if processor.add_request(req_idx, params):
                self.active_req_ids.add(req_id)
            processor.apply_staged_writes()

    def remove_request(self, req_id: str) -> None:
        if req_id in self._req_id_to_index:
            self._free_indices.append(self._req_id_to_index.pop(req_id))
            self.active_req_ids.discard(req_id)

    def apply(self, logits: mx.array, requests: Sequence[tuple[str, list[int]]]) -> mx.array:
        """Return the [rows, vocab_size] logits, in float32, after every processor has run.

        `requests` has one entry for each row: the request's id, and all of its token ids so far.
        """
        idx_mapping = np.array([self._req_id_to_index[req_id] for req_id, _ in requests], np.int32)
        for req_idx, (_, token_ids) in zip(idx_mapping, requests, strict=True):
            self._append_new_tokens(req_idx, token_ids)
        seq_lens = self._req_states.total_len.np[idx_mapping]
        context = LogitsContext(
            expanded_idx_mapping=torch.from_numpy(idx_mapping),
            idx_mapping=torch.from_numpy(idx_mapping),
            idx_mapping_np=idx_mapping,
            expanded_local_pos=torch.zeros(len(idx_mapping), dtype=torch.int32),
            input_ids=torch.tensor([token_ids[-1] for _, token_ids in requests], dtype=torch.int32),
            pos=torch.from_numpy(seq_lens - 1).long(),
            seq_lens_upper_bound_np=seq_lens,
        )
        tensor = shim_torch.to_torch(logits.astype(mx.float32), _CPU).clone()
        for processor in self._processors:
            tensor = processor.apply(tensor, context)
        return shim_torch.to_mlx(tensor)

    def _append_new_tokens(self, req_idx: int, token_ids: list[int]) -> None:
        """Copy into the request's row the end of `token_ids` that the row does not have yet."""
        start, stop = self._req_states.total_len.np[req_idx], len(token_ids)
        self._req_states.all_token_ids.np[req_idx, start:stop] = token_ids[start:]
        self._req_states.total_len.np[req_idx] = stop
