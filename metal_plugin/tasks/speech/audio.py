"""Encodes each request's audio, and keeps its cross-attention keys while it runs."""

import mlx.core as mx
import torch
from vllm.v1.core.sched.output import SchedulerOutput

import shim_torch
from metal_plugin.input_batch import InputBatch
from metal_plugin.tasks.speech.whisper import Clip, Clips, Whisper


class Audio:
    def __init__(self, module: Whisper) -> None:
        self._module = module
        self.clips: dict[str, Clip] = {}
        # Language detection, `n` and beam search each send one clip several times in a row.
        self._latest: tuple[torch.Tensor, Clip] | None = None

    def update(self, step: SchedulerOutput) -> None:
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.clips.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            (feature,) = new.mm_features
            self.clips[new.req_id] = self._encode(feature.data["input_features"].data)

    def prepare(self, batch: InputBatch, request_ids: list[str]) -> InputBatch:
        clips = [self.clips[request_id] for request_id in request_ids]
        self._module.listen(Clips(clips, batch.query_start_loc[1:-1].tolist()))
        return batch

    def _encode(self, mel: torch.Tensor) -> Clip:
        if self._latest is None or not torch.equal(mel, self._latest[0]):
            self._latest = (mel, self._module.encode(shim_torch.to_mlx(mel)))
            mx.eval(self._latest[1])  # so that one clip's activations exist at a time
        return self._latest[1]
