"""Follows the scheduler's encoder cache, and gives each step the images that it covers."""

from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.core.sched.output import SchedulerOutput

import shim_torch
from metal_plugin.input_batch import Bidirectional, InputBatch
from metal_plugin.models.seam import ServedModel
from metal_plugin.tasks.vision.positions import Axes, accept_axes, positions_at, prompt_positions
from metal_plugin.tasks.vision.splicing import Splice
from metal_plugin.tasks.vision.towers import FAMILIES


@dataclass
class _Prompt:
    images: list[MultiModalFeatureSpec]
    inputs: list[Any]  # each image's pixels, while the scheduler holds them
    positions: np.ndarray | None  # for M-RoPE


class Images:
    def __init__(self, tower: nn.Module, model: ServedModel, config: ModelConfig) -> None:
        self.module, self._dtype = tower, shim_torch.mlx_dtype(config.dtype)
        self._family = FAMILIES[config.hf_config.checkpoint["model_type"]]
        self._bidirectional, vision = config.is_mm_prefix_lm, config.hf_config.vision_config
        num_deeper = len(getattr(vision, "deepstack_visual_indexes", None) or ())
        scale = config.get_hidden_size() ** 0.5 if self._family.is_scaled else 1
        self._splice = Splice(model, num_deeper, scale)
        self._merged = vision.spatial_merge_size if config.uses_mrope else 0
        if self._merged:
            accept_axes(model.module, config.hf_text_config.rope_parameters["mrope_section"])
        self._prompts: dict[str, _Prompt] = {}
        self.encoded: dict[str, mx.array] = {}

    def update(self, step: SchedulerOutput) -> None:
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._prompts.pop(request_id, None)
        for identifier in step.free_encoder_mm_hashes:
            self.encoded.pop(identifier, None)
        for new in step.scheduled_new_reqs:
            if images := list(new.mm_features or ()):
                inputs = [image.data for image in images]
                self._prompts[new.req_id] = _Prompt(images, inputs, self._positions(images))
        for request_id, updates in step.encoder_input_updates.items():
            for index, data in updates.items() if request_id in self._prompts else ():
                prompt = self._prompts[request_id]
                prompt.inputs[index], prompt.images[index] = (
                    data,
                    replace(prompt.images[index], data=None),
                )
        for request_id, indices in step.scheduled_encoder_inputs.items():
            prompt = self._prompts[request_id]
            for index in indices:
                self.encoded[prompt.images[index].identifier] = self._encode(prompt.inputs[index])

    def prepare(self, batch: InputBatch, request_ids: list[str]) -> InputBatch:
        """`request_ids` are those of the batch's spans."""
        if not self._prompts:
            return batch
        rows, features, groups = [], [], []
        positions = batch.positions_np[None].repeat(3, axis=0)
        for span, request_id in enumerate(request_ids):
            if (prompt := self._prompts.get(request_id)) is None:
                continue
            (start, length, _, _), row = batch.spans[span], batch.query_start_loc.item(span)
            if prompt.positions is not None:
                positions[:, row : row + length] = positions_at(prompt.positions, start, length)
            for image in prompt.images:
                if len(covered := _covered(image, start, length)):
                    own = _embedded(image)[covered]
                    rows.append(row - start + own)
                    features.append(self.encoded[image.identifier][mx.array(covered)])
                    for run in np.split(own.astype(int), np.flatnonzero(np.diff(own) > 1) + 1):
                        ends = (run.item(0), run.item(-1) + 1)
                        groups.append(Bidirectional(span, *ends, self._family.windows_only))
        if self._merged:
            axes = Axes(*map(mx.array, positions))
            batch = replace(batch, positions=axes if rows else axes.time)
        if not rows:
            return batch
        index = mx.array(np.concatenate(rows))
        self._splice.set(index, mx.concatenate(features))
        tokens = mx.array(batch.input_ids)
        tokens[index] = 0  # as Gemma 4's per-layer embeddings expect
        return replace(batch, input_ids=tokens, bidirectional=groups if self._bidirectional else ())

    def _encode(self, item: Any) -> mx.array:
        image = {name: shim_torch.to_mlx(tensor) for name, tensor in item.get_data().items()}
        image["pixel_values"] = image["pixel_values"].astype(self._dtype)
        features = self._family.encode(self.module, image).astype(self._dtype)
        mx.eval(features)  # so that one image's activations exist at a time
        return features

    def _positions(self, images: list[MultiModalFeatureSpec]) -> np.ndarray | None:
        if not self._merged:
            return None
        sizes = (image.data["image_grid_thw"].data[1:] // self._merged for image in images)
        grids = [
            (x.mm_position.offset, *size.tolist()) for x, size in zip(images, sizes, strict=True)
        ]
        return prompt_positions(grids)


def _embedded(image: MultiModalFeatureSpec) -> np.ndarray:
    """The position of each of its features. Text tokens can lie between them."""
    place = image.mm_position
    own = np.arange(place.length) if place.is_embed is None else np.flatnonzero(place.is_embed)
    return place.offset + own


def _covered(image: MultiModalFeatureSpec, start: int, length: int) -> np.ndarray:
    """Which of its features a span has."""
    if start >= image.mm_position.offset + image.mm_position.length:
        return np.arange(0)
    return np.arange(*np.searchsorted(_embedded(image), [start, start + length]))
