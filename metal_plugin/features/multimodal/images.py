"""Follows the scheduler's encoder cache, and gives each step the images that it covers."""

from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.core.sched.output import NewRequestData

import shim_torch
from metal_plugin.features.interface import LoadedFeature
from metal_plugin.features.multimodal import mrope
from metal_plugin.features.multimodal.embeddings import ImageEmbeddings, accept_image_embeddings
from metal_plugin.features.multimodal.per_sequence import ImageBatch, accept_images_per_sequence
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch, MmPrefixRange
from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.models.families.vision import VISION_FAMILIES, num_deepstack_layers
from metal_plugin.models.hf_config import saved_config
from metal_plugin.models.seam import DecoderModel, Tier
from metal_plugin.step import EncoderInputs, RequestState, Step


@dataclass
class _Image:
    mm_hash: str  # Its key in the encoder cache.
    placeholder: PlaceholderRange
    data: MultiModalKwargsItem | None  # Its pixels, for as long as the scheduler holds them.

    def embedded_positions(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the image's embeddings in [start, stop), and their positions."""
        place = self.placeholder
        if start >= place.offset + place.length:
            return np.arange(0), np.arange(0)
        # Text tokens, such as line breaks, can lie between an image's embeddings.
        offsets = (
            np.arange(place.length) if place.is_embed is None else np.flatnonzero(place.is_embed)
        )
        positions = place.offset + offsets
        indices = np.arange(*np.searchsorted(positions, [start, stop]))
        return indices, positions[indices]


@dataclass
class _Prompt:
    images: list[_Image]
    mrope_positions: np.ndarray | None


def _run_block_by_block(tower: nn.Module) -> None:
    """Wait for each block's output, or command buffers would hold many blocks' activations."""

    def finish(block: ModuleCall, *args: object, **kwargs: object) -> object:
        mx.eval(output := block(*args, **kwargs))
        return output

    lists = [v for module in tower.modules() for v in module.values() if isinstance(v, list)]
    stacks = [items for items in lists if all(isinstance(item, nn.Module) for item in items)]
    for block in max(stacks, key=len, default=[]):
        intercept(block, finish, Order.FEATURE)


class Images(LoadedFeature):
    def __init__(self, tower: nn.Module, model: DecoderModel, model_config: ModelConfig) -> None:
        self._tower, self.modules = tower, [tower]
        self._dtype = shim_torch.mlx_dtype(model_config.dtype)
        self._family = VISION_FAMILIES[saved_config(model_config)["model_type"]]
        self._is_mm_prefix_lm = model_config.is_mm_prefix_lm
        scale = model_config.get_hidden_size() ** 0.5 if self._family.scales_embeddings else 1
        accept_image_embeddings(model, num_deepstack_layers(model_config), scale)
        self._spatial_merge_size = 0  # This stays zero in a model without M-RoPE.
        if model_config.uses_mrope:
            self._spatial_merge_size = model_config.hf_config.vision_config.spatial_merge_size
            rope_parameters = model_config.hf_text_config.rope_parameters
            mrope.accept_spatial_positions(model.module, rope_parameters["mrope_section"])
        if model.tier is Tier.PER_SEQUENCE:
            accept_images_per_sequence(model, model_config.uses_mrope)
        _run_block_by_block(tower)
        self._prompts: dict[str, _Prompt] = {}  # Only the requests that have images are here.
        self._encoder_cache: dict[str, mx.array] = {}

    def remove_request(self, req_id: str, finished: bool) -> None:
        self._prompts.pop(req_id, None)

    def add_request(self, request: RequestState, data: NewRequestData) -> None:
        if items := list(data.mm_features or ()):
            images = [_Image(item.identifier, item.mm_position, item.data) for item in items]
            self._prompts[request.req_id] = _Prompt(images, self._mrope_positions(items))

    def execute_encoder(self, inputs: EncoderInputs) -> None:
        for mm_hash in inputs.free_mm_hashes:
            self._encoder_cache.pop(mm_hash, None)
        for req_id in inputs.updates.keys() & self._prompts.keys():
            for index, data in inputs.updates[req_id].items():
                self._prompts[req_id].images[index].data = data
        for req_id, indices in inputs.scheduled.items():
            for image in (self._prompts[req_id].images[index] for index in indices):
                self._encoder_cache[image.mm_hash] = self._encode(image.data)

    def prepare_inputs(self, step: Step, batch: InputBatch, context: ForwardContext) -> InputBatch:
        if not self._prompts:
            return batch
        rows, embeddings, prefix_ranges = [], [], []
        mrope_positions = batch.positions_np[None].repeat(3, axis=0)
        for index, (span, request) in enumerate(zip(batch.spans, step.requests, strict=True)):
            if (prompt := self._prompts.get(request.req_id)) is None:
                continue
            start, length = span.num_computed_tokens, span.query_len
            row = batch.query_start_loc.item(index)
            if (known := prompt.mrope_positions) is not None:
                mrope_positions[:, row : row + length] = mrope.span_positions(known, start, length)
            for image in prompt.images:
                indices, positions = image.embedded_positions(start, start + length)
                if len(indices):
                    rows.append(row - start + positions)
                    embeddings.append(self._encoder_cache[image.mm_hash][mx.array(indices)])
                    prefix_ranges += self._prefix_ranges(index, positions)
        if self._spatial_merge_size:
            times, *spatial = map(mx.array, mrope_positions)
            batch = replace(batch, positions=times)
            if rows:
                context.set_input(mrope.SpatialPositions, mrope.SpatialPositions(*spatial))
        if rows:
            image_rows, values = mx.array(np.concatenate(rows)), mx.concatenate(embeddings)
            context.set_input(ImageEmbeddings, ImageEmbeddings(image_rows, values))
            # A model that also has embeddings for each layer expects token 0 in an image's rows.
            input_ids = mx.array(batch.input_ids)
            input_ids[image_rows] = 0
            batch = replace(batch, input_ids=input_ids, mm_prefix_ranges=prefix_ranges)
        context.set_input(ImageBatch, ImageBatch(batch))
        return batch

    def reset_encoder_cache(self) -> None:
        self._encoder_cache.clear()

    def _encode(self, item: MultiModalKwargsItem) -> mx.array:
        inputs = {name: shim_torch.to_mlx(tensor) for name, tensor in item.get_data().items()}
        inputs["pixel_values"] = inputs["pixel_values"].astype(self._dtype)
        embeddings = self._family.encode(self._tower, inputs).astype(self._dtype)
        mx.eval(embeddings)  # Only one image's activations should exist at a time.
        return embeddings

    def _prefix_ranges(self, span: int, positions: np.ndarray) -> list[MmPrefixRange]:
        """Return each unbroken run of an image's positions, if those attend in both directions."""
        if not self._is_mm_prefix_lm:
            return []
        runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
        sliding_only = self._family.sliding_only
        return [MmPrefixRange(span, int(run[0]), int(run[-1]) + 1, sliding_only) for run in runs]

    def _mrope_positions(self, items: list[MultiModalFeatureSpec]) -> np.ndarray | None:
        if not self._spatial_merge_size:
            return None
        grids = []
        for item in items:
            _, height, width = (
                item.data["image_grid_thw"].data // self._spatial_merge_size
            ).tolist()
            grids.append(mrope.ImageGrid(item.mm_position.offset, height, width))
        return mrope.prompt_positions(grids)
