"""Joins the parts of a GGUF model, and refuses one that is damaged or cannot be served."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from metal_plugin.models.families.gguf_ollama import standardize
from metal_plugin.models.families.kinds import why_not_served
from metal_plugin.models.gguf.blocks import FLOAT_TYPES, FORMATS
from metal_plugin.models.gguf.header import Metadata, Tensor, damaged, read_header

ROPE_FACTORS = "rope_freqs.weight"
# Ollama keeps a model's towers for images and sound in the same file.
_TOWER = re.compile(r"(v|a|mm|model\.vision_tower)\.")

Opener = Callable[[Path], BinaryIO]


@dataclass
class Contents:
    """What a model's files hold, but for the weights' values."""

    file: Path  # This is the first part, which errors name.
    metadata: Metadata
    tensors: dict[str, Tensor]
    has_towers: bool
    rope_factors: np.ndarray | None  # Each divides one frequency of the rotary embedding.

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]

    @property
    def settings(self) -> Metadata:
        """The architecture's own metadata, without its name in front of each key."""
        prefix = f"{self.architecture}."
        return {k.removeprefix(prefix): v for k, v in self.metadata.items() if k.startswith(prefix)}


def open_local(file: Path) -> BinaryIO:
    return file.open("rb")


def read_contents(files: Sequence[Path], open_file: Opener = open_local) -> Contents:
    """Read the headers of all the parts of a model."""
    metadata: Metadata = {}
    tensors: dict[str, Tensor] = {}
    count = 0
    for index, file in enumerate(files):
        with open_file(file) as stream:
            header = read_header(stream, file)
        _check_part(file, header.metadata, index, len(files))
        metadata, count = header.metadata | metadata, count + len(header.tensors)
        if reason := why_not_served(metadata):
            raise ValueError(f"{file} {reason}")
        for name, tensor in header.tensors.items():
            if not _TOWER.match(name):
                _check_tensor(name, tensor, header.file_size)
                tensors[name] = tensor
    if count != (stated := metadata.get("split.tensors.count", count)):
        raise damaged(files[0], f"its parts hold {count} tensors in place of {stated}")
    factors = None
    if stored := tensors.get(ROPE_FACTORS):
        with open_file(stored.file) as stream:
            stream.seek(stored.offset)
            data = np.frombuffer(stream.read(num_bytes(stored)), np.uint8)
        factors = gguf.dequantize(data, Type(stored.type_id))
    return Contents(files[0], *standardize(metadata, tensors), len(tensors) < count, factors)


def num_bytes(tensor: Tensor) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Type(tensor.type_id)]
    return prod(tensor.shape) // block_size * block_bytes


def _check_part(file: Path, metadata: Metadata, index: int, count: int) -> None:
    stated = metadata.get("split.no", 0), metadata.get("split.count") or 1
    if stated != (index, count):
        raise ValueError(
            f"{file} is part {stated[0] + 1} of {stated[1]}, and its name does not say so. "
            "Download all the parts, and keep their names, which end as in -00001-of-00003.gguf."
        )


def _check_tensor(name: str, tensor: Tensor, file_size: int) -> None:
    if tensor.type_id not in (*FLOAT_TYPES, *FORMATS):
        known = {kind.value: kind.name for kind in Type}
        raise ValueError(
            f"{tensor.file} holds {name} in the type {known.get(tensor.type_id, tensor.type_id)}, "
            "which metal-plugin cannot read. Download a current build in another type, such as "
            "Q4_K_M."
        )
    block_size, _ = gguf.GGML_QUANT_SIZES[Type(tensor.type_id)]
    if not tensor.shape or not prod(tensor.shape) or tensor.shape[-1] % block_size:
        raise damaged(tensor.file, f"{name} has the shape {tensor.shape}")
    if (end := tensor.offset + num_bytes(tensor)) > file_size:
        raise damaged(tensor.file, f"it has {file_size:,} bytes, and {name} ends at {end:,}")
