"""Reads an adapter's folder, as PEFT or `mlx_lm.lora` saves it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import torch
from safetensors import safe_open
from vllm.config.lora import LoRAConfig
from vllm.lora.peft_helper import PEFTHelper

import shim_torch
from metal_plugin.arrays import load_safetensors
from metal_plugin.features.lora.weights import LoRAWeights
from metal_plugin.models.configs import Config
from metal_plugin.models.user_files import (
    ValueKinds,
    check_downloaded,
    check_values,
    is_present,
    read_json,
)

CONFIG = "adapter_config.json"
_PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MLX_FILES = ("adapters.safetensors",)
FILES = [CONFIG, *_PEFT_FILES, *_MLX_FILES]
MERGE = "Merge the adapter into the model, and serve that."
# These keys of PEFT's config change what an adapter means, and vLLM's own reader lets them pass.
_REFUSED = (
    *("modules_to_save", "target_parameters", "trainable_token_indices"),
    *("arrow_config", "kasa_config"),
)
_KINDS = ValueKinds(
    integers=r"r|rank_pattern\..*",
    numbers=r"lora_alpha|alpha_pattern\..*",
    booleans=r"use_\w+|lora_bias",
)


def read_lora_weights(folder: Path, lora_config: LoRAConfig) -> dict[str, LoRAWeights]:
    """Return each layer's factors in float32, by the name that the adapter's file gives it."""
    config = read_json(folder / CONFIG, any_encoding=True)
    check_values(CONFIG, config, _KINDS)
    if "lora_parameters" in config or "fine_tune_type" in config:
        return dict(_read_mlx_lm(folder, config))
    return dict(_read_peft(folder, config, lora_config))


def _read_peft(
    folder: Path, config: Config, lora_config: LoRAConfig
) -> Iterator[tuple[str, LoRAWeights]]:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"its peft_type is {kind!r}, and only LORA is served. {MERGE}")
    if refused := [key for key in _REFUSED if config.get(key)]:
        raise ValueError(f"metal-plugin does not support {', '.join(refused)}. {MERGE}")
    if missing := [key for key in ("r", "lora_alpha") if config.get(key) is None]:
        raise ValueError(f"{CONFIG} has no number for {missing[0]}. Give the one it trained with.")
    helper = PEFTHelper.from_dict(config)
    helper.validate_legal(lora_config)
    pattern = r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight"
    for name, a, b in _factor_pairs(_tensors(folder, _PEFT_FILES), pattern):
        rank, scale = helper.get_rank_and_scaling(name)
        if a.ndim != 2 or len(a) != rank:
            raise ValueError(
                f"{name} has a lora_A of shape {a.shape}, and {CONFIG} gives it rank {rank}. "
                "Save the adapter again."
            )
        yield name, LoRAWeights(a.T, scale * b.T)


def _read_mlx_lm(folder: Path, config: Config) -> Iterator[tuple[str, LoRAWeights]]:
    if (kind := config.get("fine_tune_type", "lora")) != "lora":
        raise ValueError(f"its fine_tune_type is {kind!r}, and only lora is served. {MERGE}")
    scale = (config.get("lora_parameters") or {}).get("scale")
    if not isinstance(scale, int | float) or not math.isfinite(scale):
        raise ValueError(
            f"{CONFIG} has no number for scale in lora_parameters. Give the one it trained with."
        )
    for name, a, b in _factor_pairs(_tensors(folder, _MLX_FILES), r"(.+)\.lora_([ab])"):
        if a.ndim == b.ndim == 3:  # Experts are stored the other way round.
            a, b = a.swapaxes(1, 2), b.swapaxes(1, 2)
        yield name, LoRAWeights(a, scale * b)


def _tensors(folder: Path, names: tuple[str, ...]) -> dict[str, mx.array]:
    file = next((folder / name for name in names if is_present(folder / name)), None)
    if file is None:
        raise ValueError(f"it has no {names[0]}. Download or save the adapter again.")
    check_downloaded(file)
    try:
        if file.suffix == ".bin":
            stored = torch.load(file, map_location="cpu", weights_only=True)
            return {name: shim_torch.to_mlx(x.detach()) for name, x in stored.items()}
        with safe_open(file, "numpy"):  # MLX does not notice a short file.
            return load_safetensors(file)
    except Exception as error:  # Each reader has its own types.
        raise ValueError(
            f"{file.name} is truncated or damaged ({error}). Download or save it again."
        ) from None


def _factor_pairs(
    tensors: dict[str, mx.array], pattern: str
) -> Iterator[tuple[str, mx.array, mx.array]]:
    layers: dict[str, dict[str, mx.array]] = defaultdict(dict)
    for key, tensor in sorted(tensors.items()):
        if not (match := re.fullmatch(pattern, key)):
            raise ValueError(f"it holds {key}, which is no LoRA factor of a projection. {MERGE}")
        layers[match[1]][match[2].lower()] = tensor.astype(mx.float32)
    for name, pair in layers.items():
        if len(pair) < 2:
            raise ValueError(f"{name} has only one of its two factors. Save the adapter again.")
        yield name, pair["a"], pair["b"]
