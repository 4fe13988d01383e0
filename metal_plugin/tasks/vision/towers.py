"""mlx-vlm's vision towers, fed with what vLLM's processors make of one image."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.models.checkpoint import WEIGHTS
from metal_plugin.models.configs import as_mlx_reads
from metal_plugin.models.vlm import import_vlm, load_part

TOWER_WEIGHT = re.compile(r"visual\.|vision_|connector\.|multi_modal_projector\.|embed_vision\.")
_INNER = re.compile(r"^vision_tower\.(?!vision_model\.)")
Image = dict[str, mx.array]


def _qwen(module: nn.Module, image: Image) -> mx.array:
    features, deeper = module.vision_tower(image["pixel_values"], image["image_grid_thw"][None])
    return mx.stack([features, *deeper], axis=1)


def _gemma3(module: nn.Module, image: Image) -> mx.array:
    return _by_tile(image, lambda x: module.multi_modal_projector(module.vision_tower(x)[0]))


def _gemma4(module: nn.Module, image: Image) -> mx.array:
    return module.encode_image(image["pixel_values"], image["pixel_position_ids"]).swapaxes(0, 1)


def _smolvlm(module: nn.Module, image: Image) -> mx.array:
    return _by_tile(image, lambda x: module.connector(module.vision_model(x)[0]))


def _by_tile(image: Image, encode: Callable[[mx.array], mx.array]) -> mx.array:
    features = []
    for tile in image["pixel_values"]:
        features.append(encode(tile.transpose(1, 2, 0)[None]))
        mx.eval(features[-1])  # so that one tile's activations exist at a time
    return mx.concatenate(features, axis=1).swapaxes(0, 1)


class Family(NamedTuple):
    # Gives [tokens, 1 + deeper, hidden]: the embeddings, and what to add after each first layer.
    encode: Callable[[nn.Module, Image], mx.array]
    vllm_module: str  # whose model class has the processor
    is_scaled: bool = False  # The model multiplies its embeddings by the root of their size.
    windows_only: bool = False  # An image that sees all of itself does so in sliding layers alone.


FAMILIES = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Family(_qwen, "models.qwen3_5")),
    "qwen3_vl": Family(_qwen, "model_executor.models.qwen3_vl"),
    "qwen3_vl_moe": Family(_qwen, "model_executor.models.qwen3_vl_moe"),
    "gemma3": Family(_gemma3, "model_executor.models.gemma3_mm", is_scaled=True),
    "gemma4": Family(_gemma4, "model_executor.models.gemma4_mm", is_scaled=True, windows_only=True),
    "idefics3": Family(_smolvlm, "model_executor.models.idefics3"),
    "smolvlm": Family(_smolvlm, "model_executor.models.smolvlm"),
}


def sketch_tower(config: dict[str, Any], dtype: mx.Dtype) -> nn.Module:
    """With lazy weights, to learn its size."""
    module = _whole_model(config)
    del module["language_model"]
    module.set_dtype(dtype)
    return module


def _whole_model(config: dict[str, Any]) -> nn.Module:
    package = import_vlm(f"models.{config['model_type']}")
    config = as_mlx_reads(config) | {"audio_config": None}
    config["text_config"]["mm_tokens_per_image"] = config.get("mm_tokens_per_image", 256)  # Gemma 3
    if config["model_type"].startswith("qwen"):  # transformers 5 gives the tower another name.
        config["vision_config"]["model_type"] = config["model_type"]
    settings = import_vlm("utils").update_module_configs(
        package.ModelConfig.from_dict(dict(config)), package, config, ["text", "vision"]
    )
    module = package.Model(settings)
    if config["model_type"] == "qwen3_vl_moe":  # mlx-vlm has the two kinds of GELU swapped.
        tower = module.vision_tower
        for block in tower.blocks:
            block.mlp.act_fn = nn.GELU(approx="tanh")
        for merger in (tower.merger, *tower.deepstack_merger_list):
            merger.act_fn = nn.GELU()
    return module


def load_tower(folder: Path, config: dict[str, Any], dtype: mx.Dtype) -> nn.Module:
    """mlx-vlm's model without its text and audio parts. Its weights have not been read yet."""
    module = _whole_model(config)
    stored = (item for file in sorted(folder.glob(WEIGHTS)) for item in mx.load(file).items())
    weights = {name: weight for name, weight in stored if TOWER_WEIGHT.search(name)}
    for part in (module, module.get("vision_tower") or module.vision_model):
        weights = part.sanitize(weights) if hasattr(part, "sanitize") else weights
    if "vision_model" in module.get("vision_tower", ()):  # which transformers 5 leaves out
        weights = {_INNER.sub(r"\g<0>vision_model.", name): x for name, x in weights.items()}
    del module["language_model"]
    try:
        load_part(module, weights, config, dtype)
    except ValueError as error:
        raise ValueError(
            f"mlx-vlm cannot load the vision tower in {folder}: {error} To serve text alone, pass "
            "--language-model-only."
        ) from error
    return module
