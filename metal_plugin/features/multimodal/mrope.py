"""M-RoPE, which gives each token three positions: a time, a row and a column.

All three are equal for text. An image's tokens share a time, and the text after the image goes on
from the largest position so far.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.forward_context import get_feature_input
from metal_plugin.interception import ModuleCall, Order, intercept


class SpatialPositions(NamedTuple):
    """The forward context's record in a step with images. The batch's positions are the times."""

    rows: mx.array  # [num_tokens]
    columns: mx.array  # [num_tokens]


class ImageGrid(NamedTuple):
    offset: int  # The index of the image's first token in the prompt.
    height: int
    width: int


def prompt_positions(grids: Sequence[ImageGrid]) -> np.ndarray:
    """Return the positions of a prompt up to the token after its last image, as [3, num_tokens]."""
    parts, num_tokens, position = [], 0, 0
    for offset, height, width in grids:
        parts.append(position + np.arange(offset - num_tokens)[None].repeat(3, axis=0))
        position += offset - num_tokens
        parts.append(position + np.indices((1, height, width)).reshape(3, -1))
        num_tokens, position = offset + height * width, position + max(height, width)
    return np.concatenate([*parts, np.full((3, 1), position)], axis=1)


def span_positions(known: np.ndarray, start: int, length: int) -> np.ndarray:
    """Return the positions of `length` tokens from `start`, counting on past the `known` ones."""
    wanted = np.arange(start, start + length)
    within = np.minimum(wanted, known.shape[1] - 1)
    return known[:, within] + (wanted - within)


def accept_spatial_positions(module: nn.Module, mrope_section: Sequence[int]) -> None:
    """Make the model's RoPE read `SpatialPositions`.

    The model's own RoPE then runs once for each of the three axes, and each frequency takes the
    result for the axis that `mrope_section` gives it.
    """
    frequencies = np.arange(sum(mrope_section))
    is_in_section = frequencies < 3 * np.array(mrope_section)[frequencies % 3]
    axes = np.where(is_in_section, frequencies % 3, 0)

    def rotate(rope: ModuleCall, x: mx.array, offset: mx.array | int = 0) -> mx.array:
        by_time = rope(x, offset=offset)
        if (spatial := get_feature_input(SpatialPositions)) is None:
            return by_time
        axis = mx.array(np.pad(np.tile(axes, 2), (0, x.shape[-1] - 2 * len(axes))))
        by_row, by_column = (rope(x, offset=positions) for positions in spatial)
        return mx.where(axis == 1, by_row, mx.where(axis == 2, by_column, by_time))

    for path, inner in module.named_modules():
        if path.endswith(".rope"):
            intercept(inner, rotate, Order.FEATURE)
