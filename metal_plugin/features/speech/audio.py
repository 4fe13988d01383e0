"""Encodes each request's audio, and keeps its cross-attention keys and values while it runs."""

import mlx.core as mx
import torch
from vllm.v1.core.sched.output import NewRequestData

import shim_torch
from metal_plugin.features.interface import LoadedFeature
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch
from metal_plugin.models.families.speech.model import (
    CrossAttentionKV,
    EncoderOutputs,
    SpeechModule,
)
from metal_plugin.models.families.speech.timestamps import DecodingRules
from metal_plugin.step import RequestState, Step


class Audio(LoadedFeature):
    def __init__(self, module: SpeechModule, rules: DecodingRules) -> None:
        self._module, self._rules = module, rules
        self.clips: dict[str, CrossAttentionKV] = {}
        # The latest spectrogram and its encoding are kept, because language detection, `n` and
        # beam search each send one clip several times in a row.
        self._latest: tuple[torch.Tensor, CrossAttentionKV] | None = None

    def remove_request(self, req_id: str, finished: bool) -> None:
        self.clips.pop(req_id, None)

    def add_request(self, request: RequestState, data: NewRequestData) -> None:
        (clip,) = data.mm_features
        self.clips[request.req_id] = self._encode(clip.data["input_features"].data)
        request.sampling.processors += self._rules.processors(request.token_ids, data.prompt_len)

    def prepare_inputs(self, step: Step, batch: InputBatch, context: ForwardContext) -> InputBatch:
        clips = [self.clips[request.req_id] for request in step.requests]
        boundaries = batch.query_start_loc[1:-1].tolist()
        context.set_input(EncoderOutputs, EncoderOutputs(clips, boundaries))
        return batch

    def _encode(self, mel: torch.Tensor) -> CrossAttentionKV:
        if self._latest is None or not torch.equal(mel, self._latest[0]):
            self._latest = (mel, self._module.encode(shim_torch.to_mlx(mel)))
            mx.eval(self._latest[1])  # Only one clip's activations should exist at a time.
        return self._latest[1]
