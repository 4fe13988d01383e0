"""Runs projections of one input as one matrix product: Q, K and V, or gate and up.

Only for a single row, whose parts of the product are contiguous. With more rows, MLX would
copy each part, which costs the launches that fusing saves.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from metal_plugin.models.seam import intercept

_KINDS = (nn.Linear, nn.QuantizedLinear)
_ALIGNMENT = 16  # of each part, so that kernels can load vectors from it


def fuse_projections(module: nn.Module) -> None:
    for members in _siblings(module):
        fused = _Fused(members)
        mx.clear_cache()  # It has no limit yet, and would keep the replaced weights.
        for index, member in enumerate(members):
            intercept(member, partial(fused.part, index))


class _Fused:
    """Holds the joined weights. The members' own become views of them, so nothing is held twice."""

    def __init__(self, members: list[nn.Module]) -> None:
        edges = list(accumulate((member.weight.shape[0] for member in members), initial=0))
        self._whole, self._edges = copy.copy(members[0]), edges[1:-1]
        for name in members[0].parameters():
            self._whole[name] = mx.concatenate([member[name] for member in members])
            for member, (start, stop) in zip(members, pairwise(edges), strict=True):
                member[name] = self._whole[name][start:stop]
        mx.eval([member.parameters() for member in members])
        self._input: mx.array | None = None
        self._parts: list[mx.array] = []

    def part(self, index: int, original: Callable[..., mx.array], x: mx.array) -> mx.array:
        if not index and x.size == x.shape[-1]:
            self._input, self._parts = x, mx.split(self._whole(x), self._edges, axis=-1)
        if x is not self._input:
            return original(x)
        part = self._parts[index]
        if index == len(self._edges):
            self._input, self._parts = None, []
        return part


def _siblings(module: nn.Module) -> list[list[nn.Module]]:
    """Projections of one format that a traced token calls once each, in turn, on one array."""
    calls: list[tuple[Hashable, nn.Module]] = []
    latest, turn = None, 0

    def watched(original: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def call(layer: nn.Module, x: mx.array) -> mx.array:
            nonlocal latest, turn
            # Another array in between ends a group, as it could have been added to this one.
            latest, turn = x, turn + (x is not latest)
            if type(layer) in _KINDS and not layer.weight.shape[0] % _ALIGNMENT:
                calls.append(((turn, *_format(layer)), layer))
            return original(layer, x)

        return call

    with (
        mock.patch.object(nn.Linear, "__call__", watched(nn.Linear.__call__)),
        mock.patch.object(nn.QuantizedLinear, "__call__", watched(nn.QuantizedLinear.__call__)),
    ):
        module(mx.array([[1]]), cache=make_prompt_cache(module))
    counts = Counter(id(layer) for _, layer in calls)
    groups = defaultdict(list)
    for key, layer in calls:
        if counts[id(layer)] == 1:
            groups[key].append(layer)
    return [members for members in groups.values() if len(members) > 1]


def _format(layer: nn.Module) -> list[Any]:
    arrays = [(name, x.dtype, x.shape[1:]) for name, x in sorted(layer.parameters().items())]
    return [*arrays, *(getattr(layer, name, None) for name in ("bits", "group_size", "mode"))]
