"""Loads a model's vision tower, and says what images add to the memory plan."""

from pathlib import Path
from typing import Any

import mlx.nn as nn
from vllm.config import ModelConfig, VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

import shim_torch
from metal_plugin.models.loading import read_weights, weight_bytes
from metal_plugin.models.seam import ServedModel, Tier
from metal_plugin.models.vlm import accept_processor_names
from metal_plugin.options import GIVEN
from metal_plugin.tasks.vision.images import Images
from metal_plugin.tasks.vision.towers import FAMILIES, load_tower
from metal_plugin.worker.planning import MemoryProfile

_HIDDEN_COPIES, _INTERMEDIATE_COPIES = 16, 4  # of each patch, with two layers in flight
_ONE_HOT_COPIES = 10
_MARKERS = 8  # tokens around an image


def tower_config(settings: ModelConfig) -> dict[str, Any] | None:
    """None unless the model is to take images."""
    saved = settings.hf_config.checkpoint
    if not settings.supports_multimodal_inputs or saved["model_type"] not in FAMILIES:
        return None
    # transformers fills in what the checkpoint leaves to its defaults.
    complete = settings.hf_config.to_dict()
    return saved | {key: complete[key] | saved[key] for key in ("text_config", "vision_config")}


def prepare_images(folder: Path, model: ServedModel, config: VllmConfig) -> Images | None:
    if (saved := tower_config(settings := config.model_config)) is None:
        return None
    if model.tier is not Tier.PAGED:
        raise ValueError("Images need a model on the paged tier. Pass --language-model-only.")
    tower = load_tower(folder, saved, shim_torch.mlx_dtype(settings.dtype))
    read_weights(tower, config.load_config.use_tqdm_on_load)
    return Images(tower, model, settings)


def with_images(shape: MemoryProfile, tower: nn.Module, config: VllmConfig) -> MemoryProfile:
    settings, vision = config.model_config, config.model_config.hf_config.vision_config
    accept_processor_names()  # A worker may have a process of its own.
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    tokens = budget.mm_max_toks_per_item["image"]
    side = getattr(vision, "spatial_merge_size", getattr(vision, "pooling_kernel_size", 0))
    patches = tokens * side**2 if side else (vision.image_size // vision.patch_size) ** 2
    each = _HIDDEN_COPIES * vision.hidden_size + _INTERMEDIATE_COPIES * vision.intermediate_size
    # Gemma 4's tower masks every pair of patches, and makes each one's position one-hot.
    places = getattr(vision, "position_embedding_size", 0)
    masks = patches * (4 * patches + _ONE_HOT_COPIES * places) if places else 0
    deeper = len(getattr(vision, "deepstack_visual_indexes", None) or ())
    cached = budget.encoder_cache_size * (1 + deeper) * settings.get_hidden_size()
    return shape._replace(
        weights=shape.weights + weight_bytes(tower),
        scratch=shape.scratch + (patches * each + masks + cached) * settings.dtype.itemsize,
        least_step=_least_step(tokens, config),
    )


def _least_step(tokens: int, config: VllmConfig) -> int:
    """An image that must stay whole, and that no step can hold, would wait for ever."""
    scheduler, least = config.scheduler_config, tokens + _MARKERS
    if not scheduler.disable_chunked_mm_input:
        return 0
    given = [*config.additional_config.get(GIVEN, ()), "long_prefill_token_threshold"]
    for name in set(given) - {"max_num_seqs"}:
        if 0 < getattr(scheduler, name) < least:
            raise ValueError(
                f"This model reads an image in one step, of up to {least} tokens. Raise "
                f"--{name.replace('_', '-')} to that, or pass --language-model-only."
            )
    return least
