"""Runs projections of one input as one matrix product: Q, K and V, or gate and up.

This applies only to a single row, whose parts of the product are contiguous. With more rows, MLX
would copy each part, which costs the launches that fusing saves.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import partial
from itertools import accumulate, pairwise
from typing import cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from metal_plugin.interception import ModuleCall, Order, intercept, watching
from metal_plugin.models.findings import Findings, module_paths

_LINEAR = (nn.Linear, nn.QuantizedLinear)
_ALIGNMENT = 16  # Each part starts at a multiple of this, so that kernels can load vectors from it.


def fuse_projections(module: nn.Module, findings: Findings) -> list["FusedLinear"]:
    groups, modules = [], dict(module.named_modules())
    for paths in findings.once("fusable groups", partial(_fusable_groups, module)):
        members = [modules[path] for path in paths]
        groups.append(fused := FusedLinear(members))
        mx.clear_cache()  # MLX's buffer cache has no limit yet, and would keep the old weights.
        for index, member in enumerate(members):
            intercept(member, partial(fused.part, index), Order.SPEEDUP)
    return groups


class FusedLinear:
    """Holds the joined weights. The members keep views of them, so that none is held twice."""

    def __init__(self, members: list[nn.Module]) -> None:
        edges = list(accumulate((member.weight.shape[0] for member in members), initial=0))
        self.joined, self._edges = copy.copy(members[0]), edges[1:-1]
        for name in members[0].parameters():
            self.joined[name] = mx.concatenate([member[name] for member in members])
            for member, (start, stop) in zip(members, pairwise(edges), strict=True):
                member[name] = self.joined[name][start:stop]
        mx.eval([member.parameters() for member in members])
        self._member_ids = list(map(id, members))
        self._input: mx.array | None = None
        self._parts: list[mx.array] = []

    def is_of(self, members: list[nn.Module]) -> bool:
        """Return whether `joined` puts out what these modules do, in this order."""
        return self._member_ids == list(map(id, members))

    def ending_with(self, members: list[nn.Module]) -> nn.Module | None:
        """Return the joined projection of only these modules, if they are the last members."""
        if self._member_ids[-len(members) :] != list(map(id, members)):
            return None
        joined, size = copy.copy(self.joined), sum(len(member.weight) for member in members)
        for name in self.joined.parameters():
            joined[name] = self.joined[name][-size:]
        return joined

    def part(self, index: int, original: ModuleCall, x: mx.array) -> mx.array:
        """Return the output of member `index`. The first member's call computes them all."""
        if not index and x.size == x.shape[-1]:
            self._input = x
            self._parts = cast("list[mx.array]", mx.split(self.joined(x), self._edges, axis=-1))
        if x is not self._input:
            return original(x)
        part = self._parts[index]
        if index == len(self._edges):
            self._input, self._parts = None, []
        return part


def _fusable_groups(module: nn.Module) -> list[list[str]]:
    """Return the paths of like projections that a decode calls once, in a row, on one array."""
    calls: list[tuple[Hashable, nn.Module]] = []
    latest_input, num_inputs = None, 0

    def record(
        layer: nn.Module, is_plain: bool, original: ModuleCall, x: mx.array, *args: object
    ) -> mx.array:
        nonlocal latest_input, num_inputs
        # Another array in between ends a group, since it could have been added to this one.
        latest_input, num_inputs = x, num_inputs + (x is not latest_input)
        if is_plain and not layer.weight.shape[0] % _ALIGNMENT:
            calls.append(((num_inputs, *_weight_format(layer)), layer))
        return original(x, *args)

    layers = {id(layer): layer for layer in module.modules() if isinstance(layer, _LINEAR)}
    with watching(
        (layer, partial(record, layer, type(layer) in _LINEAR)) for layer in layers.values()
    ):
        module(mx.array([[1]]), cache=make_prompt_cache(module))
    counts = Counter(id(layer) for _, layer in calls)
    groups, paths = defaultdict(list), module_paths(module)
    for key, layer in calls:
        if counts[id(layer)] == 1:
            groups[key].append(paths[id(layer)])
    return [members for members in groups.values() if len(members) > 1]


def _weight_format(layer: nn.Module) -> list[Hashable]:
    arrays = [(name, x.dtype, x.shape[1:]) for name, x in sorted(layer.parameters().items())]
    return [*arrays, *(getattr(layer, name, None) for name in ("bits", "group_size", "mode"))]
