"""Precise types for the MLX calls whose stubs return a union of everything that they can give."""

from pathlib import Path
from typing import cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten


def int_list(array: mx.array) -> list[int]:
    """Return the elements of a one-dimensional integer array. This waits for the device."""
    return cast(list[int], array.tolist())


def named_parameters(module: nn.Module) -> dict[str, mx.array]:
    """Return a module's weights by their dotted paths."""
    return dict(cast(list[tuple[str, mx.array]], tree_flatten(module.parameters())))


def weight_bytes(module: nn.Module) -> int:
    """Return the size of a module's weights, whether or not they have been read yet."""
    return sum(weight.nbytes for weight in named_parameters(module).values())


def load_safetensors(file: Path) -> dict[str, mx.array]:
    """Return a file's tensors as lazy arrays, which are read when they are first evaluated."""
    return cast(dict[str, mx.array], mx.load(str(file)))
