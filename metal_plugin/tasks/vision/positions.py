"""M-RoPE: Qwen rotates an image's tokens by row and column, and goes on from the largest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.models.seam import intercept


class Axes(NamedTuple):
    """Stands for `cache.offset` in a step that has an image's rows."""

    time: mx.array
    row: mx.array
    column: mx.array


def prompt_positions(grids: Sequence[tuple[int, int, int]]) -> np.ndarray:
    """[3, tokens], to one past the last image. `grids` has each one's offset, rows and columns."""
    pieces, done, following = [], 0, 0
    for offset, rows, columns in grids:
        pieces.append(following + np.arange(offset - done)[None].repeat(3, axis=0))
        following += offset - done
        pieces.append(following + np.indices((1, rows, columns)).reshape(3, -1))
        done, following = offset + rows * columns, following + max(rows, columns)
    return np.concatenate([*pieces, np.full((3, 1), following)], axis=1)


def positions_at(known: np.ndarray, start: int, length: int) -> np.ndarray:
    wanted = np.arange(start, start + length)
    within = np.minimum(wanted, known.shape[1] - 1)
    return known[:, within] + (wanted - within)


def accept_axes(module: nn.Module, sections: Sequence[int]) -> None:
    """The model's own RoPE runs for each axis, and each frequency takes its own axis's result."""
    frequencies = np.arange(sum(sections))
    axes = np.where(frequencies < 3 * np.array(sections)[frequencies % 3], frequencies % 3, 0)

    def rotate(rope: Callable[..., mx.array], x: mx.array, offset: Any = 0) -> mx.array:
        if not isinstance(offset, Axes):
            return rope(x, offset=offset)
        own = mx.array(np.pad(np.tile(axes, 2), (0, x.shape[-1] - 2 * len(axes))))
        time, row, column = (rope(x, offset=positions) for positions in offset)
        return mx.where(own == 1, row, mx.where(own == 2, column, time))

    for path, inner in module.named_modules():
        if path.endswith(".rope"):
            intercept(inner, rotate)
