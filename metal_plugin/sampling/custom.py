"""Users' torch logits processors. A step that needs one waits for the device."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.logits_processor.loader import build_custom_logits_processors

import shim_torch

_CPU = torch.device("cpu")


def _buffer(*shape: int) -> Any:
    """Stands for one of the CUDA runner's buffers, which processors read as `.gpu` or `.np`."""
    array = np.zeros(shape, np.int32)
    tensor = torch.from_numpy(array)
    return SimpleNamespace(np=array, cpu=tensor, gpu=tensor)


class CustomProcessors:
    """Keeps the table of request slots that vLLM's interface promises them."""

    def __init__(self, config: VllmConfig) -> None:
        model, count = config.model_config, config.scheduler_config.max_num_seqs
        self._table = SimpleNamespace(
            device=_CPU,
            max_num_reqs=count,
            vocab_size=model.get_vocab_size(),
            all_token_ids=_buffer(count, model.max_model_len),
            prompt_len=_buffer(count),
            prefill_len=_buffer(count),
            total_len=_buffer(count),
        )
        self._processors = build_custom_logits_processors(
            config, self._table, False, model.logits_processors or ()
        )
        self._free = list(range(count))
        self._slots: dict[str, int] = {}
        self.wanted_by: set[str] = set()

    def add(self, request_id: str, params: SamplingParams, tokens: list[int], prompt: int) -> None:
        if not self._processors:
            return
        self.remove(request_id)
        slot = self._slots[request_id] = self._free.pop()
        self._table.prompt_len.np[slot], self._table.prefill_len.np[slot] = prompt, len(tokens)
        self._table.total_len.np[slot] = 0
        self._catch_up(slot, tokens)
        for processor in self._processors:
            if processor.add_request(slot, params):
                self.wanted_by.add(request_id)
            processor.apply_staged_writes()

    def remove(self, request_id: str) -> None:
        if request_id in self._slots:
            self._free.append(self._slots.pop(request_id))
            self.wanted_by.discard(request_id)

    def apply(self, logits: mx.array, requests: Sequence[tuple[str, list[int]]]) -> mx.array:
        """`requests` holds each row's id and all its tokens so far."""
        slots = np.array([self._slots[request_id] for request_id, _ in requests], np.int32)
        for slot, (_, tokens) in zip(slots, requests, strict=True):
            self._catch_up(slot, tokens)
        lengths = self._table.total_len.np[slots]
        context = LogitsContext(
            expanded_idx_mapping=torch.from_numpy(slots),
            idx_mapping=torch.from_numpy(slots),
            idx_mapping_np=slots,
            expanded_local_pos=torch.zeros(len(slots), dtype=torch.int32),
            input_ids=torch.tensor([tokens[-1] for _, tokens in requests], dtype=torch.int32),
            pos=torch.from_numpy(lengths - 1).long(),
            seq_lens_upper_bound_np=lengths,
        )
        tensor = shim_torch.to_torch(logits.astype(mx.float32), _CPU).clone()
        for processor in self._processors:
            tensor = processor.apply(tensor, context)
        return shim_torch.to_mlx(tensor)

    def _catch_up(self, slot: int, tokens: list[int]) -> None:
        known = self._table.total_len.np[slot]
        self._table.all_token_ids.np[slot, known : len(tokens)] = tokens[known:]
        self._table.total_len.np[slot] = len(tokens)
