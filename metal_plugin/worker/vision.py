"""Loads a model's vision tower, and says what images add to the memory plan."""

from pathlib import Path

from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

import shim_torch
from metal_plugin.models.loading import read_weights, weight_bytes
from metal_plugin.models.seam import ServedModel, Tier
from metal_plugin.tasks.vision.images import Images
from metal_plugin.tasks.vision.towers import FAMILIES, load_tower
from metal_plugin.worker.planning import Shape

_HIDDEN_COPIES, _INTERMEDIATE_COPIES = 16, 4  # of each patch, with two layers in flight


def prepare_images(folder: Path, model: ServedModel, config: VllmConfig) -> Images | None:
    settings = config.model_config
    saved = settings.hf_config.checkpoint
    if not settings.supports_multimodal_inputs or saved["model_type"] not in FAMILIES:
        return None
    if model.tier is not Tier.PAGED:
        raise ValueError("Images need a model on the paged tier. Pass --language-model-only.")
    # transformers fills in what the checkpoint leaves to its defaults.
    complete = settings.hf_config.to_dict()
    parts = {key: complete[key] | saved[key] for key in ("text_config", "vision_config")}
    tower = load_tower(folder, saved | parts, shim_torch.mlx_dtype(settings.dtype))
    read_weights(tower, config.load_config.use_tqdm_on_load)
    return Images(tower, model, settings)


def with_images(shape: Shape, images: Images, config: VllmConfig) -> Shape:
    settings, vision = config.model_config, config.model_config.hf_config.vision_config
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    tokens = budget.mm_max_toks_per_item["image"]
    side = getattr(vision, "spatial_merge_size", getattr(vision, "pooling_kernel_size", 0))
    patches = tokens * side**2 if side else (vision.image_size // vision.patch_size) ** 2
    each = _HIDDEN_COPIES * vision.hidden_size + _INTERMEDIATE_COPIES * vision.intermediate_size
    # Gemma 4's tower masks every pair of patches, in a few copies.
    masks = 4 * patches**2 if hasattr(vision, "pooling_kernel_size") else 0
    cached = budget.encoder_cache_size * (1 + images.num_deeper) * settings.get_hidden_size()
    return shape._replace(
        weights=shape.weights + weight_bytes(images.module),
        scratch=shape.scratch + (patches * each + masks + cached) * settings.dtype.itemsize,
        least_step=tokens if config.scheduler_config.disable_chunked_mm_input else 0,
    )
