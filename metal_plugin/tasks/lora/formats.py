"""Reads an adapter's folder, as PEFT or `mlx_lm.lora` saves it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import torch
from safetensors import safe_open
from vllm.config.lora import LoRAConfig
from vllm.lora.peft_helper import PEFTHelper

import shim_torch
from metal_plugin.tasks.lora.rows import Factors

CONFIG = "adapter_config.json"
_PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MLX_FILES = ("adapters.safetensors",)
FILES = [CONFIG, *_PEFT_FILES, *_MLX_FILES]
MERGE = "Merge the adapter into the model, and serve that."
# What changes an adapter's meaning, beyond what vLLM's own reader refuses
_REFUSED = (
    *("modules_to_save", "target_parameters", "trainable_token_indices"),
    *("arrow_config", "kasa_config"),
)


def read_factors(folder: Path, limits: LoRAConfig) -> dict[str, Factors]:
    """In float32, by the names that the file has for its layers."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except ValueError as error:
        raise ValueError(f"{CONFIG} is not valid JSON ({error}). Correct it.") from None
    if "lora_parameters" in config or "fine_tune_type" in config:
        return dict(_mlx(folder, config))
    return dict(_peft(folder, config, limits))


def _peft(
    folder: Path, config: dict[str, Any], limits: LoRAConfig
) -> Iterator[tuple[str, Factors]]:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"its peft_type is {kind!r}, and only LORA is served. {MERGE}")
    if refused := [key for key in _REFUSED if config.get(key)]:
        raise ValueError(f"metal-plugin does not support {', '.join(refused)}. {MERGE}")
    helper = PEFTHelper.from_dict(config)
    helper.validate_legal(limits)
    pattern = r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight"
    for name, a, b in _pairs(_tensors(folder, _PEFT_FILES), pattern):
        rank, scale = helper.get_rank_and_scaling(name)
        if a.ndim != 2 or len(a) != rank:
            raise ValueError(
                f"{name} has a lora_A of shape {a.shape}, and {CONFIG} gives it rank {rank}. "
                "Save the adapter again."
            )
        yield name, Factors(a.T, scale * b.T)


def _mlx(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, Factors]]:
    if (kind := config.get("fine_tune_type", "lora")) != "lora":
        raise ValueError(f"its fine_tune_type is {kind!r}, and only lora is served. {MERGE}")
    if not isinstance(scale := config.get("lora_parameters", {}).get("scale"), int | float):
        raise ValueError(
            f"{CONFIG} has no number for scale in lora_parameters. Give the one it trained with."
        )
    for name, a, b in _pairs(_tensors(folder, _MLX_FILES), r"(.+)\.lora_([ab])"):
        if a.ndim == b.ndim == 3:  # Experts are stored the other way round.
            a, b = a.swapaxes(1, 2), b.swapaxes(1, 2)
        yield name, Factors(a, scale * b)


def _tensors(folder: Path, names: tuple[str, ...]) -> dict[str, mx.array]:
    file = next((folder / name for name in names if (folder / name).is_file()), None)
    if file is None:
        raise ValueError(f"it has no {names[0]}. Download or save the adapter again.")
    try:
        if file.suffix == ".bin":
            stored = torch.load(file, map_location="cpu", weights_only=True)
            return {name: shim_torch.to_mlx(x.detach()) for name, x in stored.items()}
        with safe_open(file, "numpy"):  # MLX does not notice a short file.
            return mx.load(str(file))
    except Exception as error:  # Each reader has its own types.
        raise ValueError(
            f"{file.name} is truncated or damaged ({error}). Download or save it again."
        ) from None


def _pairs(tensors: dict[str, mx.array], pattern: str) -> Iterator[tuple[str, mx.array, mx.array]]:
    layers: dict[str, dict[str, mx.array]] = defaultdict(dict)
    for key, tensor in sorted(tensors.items()):
        if not (match := re.fullmatch(pattern, key)):
            raise ValueError(f"it holds {key}, which is no LoRA factor of a projection. {MERGE}")
        layers[match[1]][match[2].lower()] = tensor.astype(mx.float32)
    for name, pair in layers.items():
        if len(pair) < 2:
            raise ValueError(f"{name} has only one of its two factors. Save the adapter again.")
        yield name, pair["a"], pair["b"]
