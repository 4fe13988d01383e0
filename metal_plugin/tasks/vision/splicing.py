"""Puts an image's features into the next call of a model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from metal_plugin.models.seam import ServedModel, intercept


class Splice:
    """They take the place of the embedding's output, from which Gemma 4 makes further inputs."""

    def __init__(self, model: ServedModel, num_deeper: int, scale: float) -> None:
        self._scale = scale
        self._pending: dict[int, tuple[mx.array, mx.array]] = {}
        backbone = model.trace.backbone
        for depth, module in enumerate([backbone.embed_tokens, *backbone.layers[:num_deeper]]):
            intercept(module, partial(self._after, depth))

    def set(self, rows: mx.array, features: mx.array) -> None:
        self._pending = {i: (rows, features[:, i : i + 1]) for i in range(features.shape[1])}

    def _after(self, depth: int, original: Callable[..., mx.array], *args: Any) -> mx.array:
        x = original(*args)
        if depth not in self._pending:
            return x
        rows, features = self._pending.pop(depth)
        if depth:
            return x.at[rows].add(features)
        x[rows] = (features.astype(mx.float32) / self._scale).astype(x.dtype)
        return x
