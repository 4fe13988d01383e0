"""The families whose images are served: mlx-vlm's vision towers, fed by vLLM's processors."""

import functools
import re
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from vllm.config import ModelConfig

from metal_plugin.interception import replace_function
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.configs import Config, to_mlx_lm_config
from metal_plugin.models.loading import assign_weights
from metal_plugin.models.vlm import import_vlm

# This matches the names of the tensors that belong to a tower or to its projector.
TOWER_WEIGHT = re.compile(r"visual\.|vision_|connector\.|multi_modal_projector\.|embed_vision\.")
TOWER_SIDECARS = ("*vision*.safetensors",)  # Some checkpoints keep it in a file of its own.
_WITHOUT_VISION_MODEL = re.compile(r"^vision_tower\.(?!vision_model\.)")
_ONE_HOT_COPIES = 10
# The class of each part of Gemma 4's processor that only video or audio would use.
_GEMMA4_UNUSED_PARTS = {
    "video_processor": "Gemma4VideoProcessor",
    "feature_extractor": "Gemma4AudioFeatureExtractor",
}
ImageInputs = dict[str, mx.array]  # What vLLM's processor makes of one image.


def _qwen(module: nn.Module, image: ImageInputs) -> mx.array:
    embeds, deepstack = module.vision_tower(image["pixel_values"], image["image_grid_thw"][None])
    return mx.stack([embeds, *deepstack], axis=1)


def _gemma3(module: nn.Module, image: ImageInputs) -> mx.array:
    return _by_tile(image, lambda x: module.multi_modal_projector(module.vision_tower(x)[0]))


def _gemma4(module: nn.Module, image: ImageInputs) -> mx.array:
    return module.encode_image(image["pixel_values"], image["pixel_position_ids"]).swapaxes(0, 1)


def _smolvlm(module: nn.Module, image: ImageInputs) -> mx.array:
    return _by_tile(image, lambda x: module.connector(module.vision_model(x)[0]))


def _by_tile(image: ImageInputs, encode: Callable[[mx.array], mx.array]) -> mx.array:
    embeds = []
    for tile in image["pixel_values"]:
        embeds.append(encode(tile.transpose(1, 2, 0)[None]))
        mx.eval(embeds[-1])  # Only one tile's activations should exist at a time.
    return mx.concatenate(embeds, axis=1).swapaxes(0, 1)


class VisionFamily(NamedTuple):
    # Returns [num_tokens, 1 + num_deepstack_layers, hidden_size]: an image's embeddings, and then
    # what to add to the output of each of the language model's first layers.
    encode: Callable[[nn.Module, ImageInputs], mx.array]
    vllm_module: str  # The model class in this module of vLLM has the image processor.
    scales_embeddings: bool = False  # The model multiplies them by the root of the hidden size.
    sliding_only: bool = False  # An image attends in both directions only in sliding layers.


VISION_FAMILIES = {
    "qwen3_5": VisionFamily(_qwen, "models.qwen3_5"),
    "qwen3_5_moe": VisionFamily(_qwen, "models.qwen3_5"),
    "qwen3_vl": VisionFamily(_qwen, "model_executor.models.qwen3_vl"),
    "qwen3_vl_moe": VisionFamily(_qwen, "model_executor.models.qwen3_vl_moe"),
    "gemma3": VisionFamily(_gemma3, "model_executor.models.gemma3_mm", scales_embeddings=True),
    "gemma4": VisionFamily(
        _gemma4, "model_executor.models.gemma4_mm", scales_embeddings=True, sliding_only=True
    ),
    "idefics3": VisionFamily(_smolvlm, "model_executor.models.idefics3"),
    "smolvlm": VisionFamily(_smolvlm, "model_executor.models.smolvlm"),
}


@functools.cache
def accept_processor_names() -> None:
    """Let transformers load the processor files that mlx-vlm's converter writes.

    For Qwen, the converter names an image processor that transformers lacks. For Gemma 4, it may
    leave out the settings for video and audio, which transformers requires even for an image.
    The plugin serves neither, so their defaults will do.
    """
    processor = import_module("transformers").Qwen2VLImageProcessor
    # Import it again, since the line above may have replaced the lazy module.
    vars(import_module("transformers")).setdefault("Qwen3VLImageProcessor", processor)

    gemma4 = import_module("transformers").Gemma4Processor
    read_settings = gemma4.get_processor_dict

    def with_defaults(*args: object, **kwargs: object) -> tuple[Config, Config]:
        settings, unused_kwargs = read_settings(*args, **kwargs)
        for part, class_name in _GEMMA4_UNUSED_PARTS.items():
            settings[part] = settings.get(part) or {f"{part}_type": class_name}
        return settings, unused_kwargs

    replace_function(gemma4, "get_processor_dict", staticmethod(with_defaults))


def num_deepstack_layers(model_config: ModelConfig) -> int:
    """Return how many of the language model's first layers get more input from the tower."""
    vision = model_config.hf_config.vision_config
    return len(getattr(vision, "deepstack_visual_indexes", None) or ())


def num_patches(model_config: ModelConfig, num_tokens: int) -> int:
    """Return the patches that the tower takes at once, for an image of `num_tokens` tokens."""
    vision = model_config.hf_config.vision_config
    side = getattr(vision, "spatial_merge_size", getattr(vision, "pooling_kernel_size", 0))
    return num_tokens * side**2 if side else (vision.image_size // vision.patch_size) ** 2


def num_mask_values(model_config: ModelConfig, patches: int) -> int:
    """Return the numbers that Gemma 4's tower holds in masks and in one-hot patch positions."""
    positions = getattr(model_config.hf_config.vision_config, "position_embedding_size", 0)
    return patches * (4 * patches + _ONE_HOT_COPIES * positions) if positions else 0


def sketch_tower(config: Config, dtype: mx.Dtype) -> nn.Module:
    """Return the tower with lazy random weights, to learn its size from the config alone."""
    module = _whole_model(config)
    del module["language_model"]
    module.set_dtype(dtype)
    return module


def build_tower(checkpoint: Checkpoint, config: Config, dtype: mx.Dtype) -> nn.Module:
    """Return mlx-vlm's model without its text and audio parts. Its weights are not read yet."""
    module = _whole_model(config)
    weights = checkpoint.weights(TOWER_WEIGHT)
    weights = {name: w for name, w in weights.items() if TOWER_WEIGHT.search(name)}
    for part in (module, module.get("vision_tower") or module.vision_model):
        weights = part.sanitize(weights) if hasattr(part, "sanitize") else weights
    if "vision_model" in module.get("vision_tower", ()):  # transformers 5 leaves this level out.
        weights = {
            _WITHOUT_VISION_MODEL.sub(r"\g<0>vision_model.", name): w for name, w in weights.items()
        }
    del module["language_model"]
    try:
        assign_weights(module, weights, config, dtype)
    except ValueError as error:
        raise ValueError(
            f"mlx-vlm cannot load the vision tower in {checkpoint.folder}: {error} To serve text "
            "alone, pass --language-model-only."
        ) from error
    return module


def _whole_model(config: Config) -> nn.Module:
    package = import_vlm(f"models.{config['model_type']}")
    config = to_mlx_lm_config(config) | {"audio_config": None}
    # mlx-vlm's Gemma 3 looks for this in the text config.
    config["text_config"]["mm_tokens_per_image"] = config.get("mm_tokens_per_image", 256)
    if config["model_type"].startswith("qwen"):  # transformers 5 gives the tower another name.
        config["vision_config"]["model_type"] = config["model_type"]
    args = import_vlm("utils").update_module_configs(
        package.ModelConfig.from_dict(dict(config)), package, config, ["text", "vision"]
    )
    module = package.Model(args)
    if config["model_type"] == "qwen3_vl_moe":  # mlx-vlm has the two kinds of GELU swapped.
        tower = module.vision_tower
        for block in tower.blocks:
            block.mlp.act_fn = nn.GELU(approx="tanh")
        for merger in (tower.merger, *tower.deepstack_merger_list):
            merger.act_fn = nn.GELU()
    return module
