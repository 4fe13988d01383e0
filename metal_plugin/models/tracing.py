"""Learns what a model caches by running it, since config keys differ from model to model."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache as mlx_caches
from mlx_lm.models import gated_delta

from metal_plugin.cache.layers import AttentionLayer, Layer, StateLayer
from metal_plugin.kernels.interface import DeltaRule, PageFormat, StateFormat
from metal_plugin.layers.recurrent import DELTA_RULES

ABSENT = -1  # in a trace's tree: a cache that another stage of a pipeline holds


class UnsupportedModel(ValueError):
    pass


@dataclass(frozen=True)
class Trace:
    layers: list[Layer]
    # mlx-lm's list of caches, with each one's index in `layers`, or None if it stays empty.
    # A nested list stands for a CacheList.
    tree: list[Any]
    backbone: nn.Module  # the innermost module that takes all the caches
    recurrent: list[nn.Module]  # the innermost modules that take a recurrent cache
    num_logits: int
    users: list[set[int]] = field(default_factory=list)  # ids of the modules around each layer

    def caches(self, stand_ins: list[Any]) -> list[Any]:
        """What to pass to the model, given a stand-in for each layer."""
        return [_filled(node, stand_ins) for node in self.tree]


def _filled(node: Any, stand_ins: list[Any]) -> Any:
    if isinstance(node, list):
        return mlx_caches.CacheList(*(_filled(inner, stand_ins) for inner in node))
    if node == ABSENT:
        return None
    return mlx_caches.KVCache() if node is None else stand_ins[node]


@dataclass
class _Uses:
    """What happened to one cache."""

    callers: list[list[tuple[nn.Module, bool]]] = field(default_factory=list)
    fetched: tuple[Any, Any] = (None, None)
    latent: bool = False
    delta: tuple[int, tuple[mx.array, ...]] | None = None  # an entry, and that rule's inputs


def trace_model(model: nn.Module) -> Trace:
    """Runs a prefill and a decode on mlx-lm's own caches. Nothing is evaluated."""
    caches = mlx_caches.make_prompt_cache(model)
    leaves = list(_leaves(caches))
    uses = [_watch(leaf) for leaf in leaves]
    attend = mx.fast.scaled_dot_product_attention

    def spy(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        for use in uses:
            if k is v is use.fetched[0] and isinstance(options.get("mask"), mx.array):
                use.latent = True
        return attend(q, k, v, **options)

    def delta_spy(*arguments: Any) -> Any:
        inputs, state = arguments[:5], arguments[5]
        for leaf, use in zip(leaves, uses, strict=True):
            for entry, held in enumerate(getattr(leaf, "cache", ())):
                if state is not None and held is state:
                    use.delta = (entry, inputs)
        return DELTA_RULES["gated_delta_ops"](*arguments)

    with (
        mock.patch.object(mx.fast, "scaled_dot_product_attention", spy),
        mock.patch.dict(vars(gated_delta), dict.fromkeys(DELTA_RULES, delta_spy)),
    ):
        model(mx.array([[1, 2, 3]]), cache=caches)
        num_logits = model(mx.array([[4]]), cache=caches).shape[-1]

    layers: list[Layer] = []
    indices, recurrent, users = {}, {}, []
    for leaf, use in zip(leaves, uses, strict=True):
        if (layer := _describe(leaf, use)) is not None:
            indices[id(leaf)] = len(layers)
            layers.append(layer)
            users.append({id(module) for callers in use.callers for module, _ in callers})
        if isinstance(layer, StateLayer):
            module, _ = _shared(use.callers)[-1]
            recurrent[id(module)] = module

    def shape(cache: Any) -> Any:
        if _kind(cache) == "CacheList":
            return [shape(inner) for inner in cache.caches]
        return indices.get(id(cache))

    outer = _shared([callers for use in uses for callers in use.callers])
    backbone = [model, *(module for module, takes_all in outer if takes_all)][-1]
    for use in uses:  # A class holds these until it is collected, and their graphs the weights.
        use.fetched, use.delta = (None, None), None
    tree = [shape(cache) for cache in caches]
    return Trace(layers, tree, backbone, list(recurrent.values()), num_logits, users)


def check_caches(caches: list[Any]) -> None:
    for leaf in _leaves(caches):
        _watch(leaf)


def _kind(cache: Any) -> str | None:
    """mlx-vlm has its own classes, under mlx-lm's names."""
    homes = (mlx_caches.__name__, "mlx_vlm.models.cache", __name__)
    return type(cache).__name__ if type(cache).__module__ in homes else None


def _leaves(caches: Any) -> Iterator[Any]:
    for cache in caches:
        if _kind(cache) == "CacheList":
            yield from _leaves(cache.caches)
        elif cache is not None:
            yield cache


def _watch(cache: Any) -> _Uses:
    uses, kind = _Uses(), type(cache)
    if _kind(cache) == "ArraysCache":
        methods = ["__getitem__", "__setitem__"]
    elif _kind(cache) in ("KVCache", "RotatingKVCache", "ChunkedKVCache"):
        methods = ["update_and_fetch"]
    else:
        raise UnsupportedModel(f"it keeps a cache of its own kind, {kind.__name__}")

    def watched(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            uses.callers.append(_calling_modules())
            result = getattr(kind, name)(self, *args)
            if name == "update_and_fetch":
                uses.fetched = result
            return result

        return method

    cache.__class__ = type(kind.__name__, (kind,), {name: watched(name) for name in methods})
    return uses


def _calling_modules() -> list[tuple[nn.Module, bool]]:
    """The modules being called, outermost first, and whether each has the list of caches."""
    modules = []
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
        if isinstance(module, nn.Module):
            # Llama's loop over its layers rebinds `cache` to each one's own.
            takes_all = isinstance(frame.f_locals.get("cache"), list) or "layers" in module
            modules.append((module, takes_all))
        frame = frame.f_back
    return modules[::-1]


def _shared(stacks: list[list[tuple[nn.Module, bool]]]) -> list[tuple[nn.Module, bool]]:
    if not stacks:
        raise UnsupportedModel("it caches nothing")
    levels = zip(*stacks, strict=False)
    shared = takewhile(lambda level: all(module is level[0][0] for module, _ in level), levels)
    return [level[0] for level in shared]


def _describe(cache: Any, uses: _Uses) -> Layer | None:
    if _kind(cache) == "ArraysCache":
        held = {entry: x for entry, x in enumerate(cache.cache) if x is not None}
        if not held:
            return None
        shapes = tuple(x.shape[1:] for x in held.values())
        rule = None
        if uses.delta:
            entry, inputs = uses.delta
            gates, dtypes = inputs[3].size // inputs[4].size, tuple(x.dtype for x in inputs)
            rule = DeltaRule(list(held).index(entry), inputs[1].shape[2], gates, dtypes)
        layout = StateFormat(shapes, tuple(x.dtype for x in held.values()), rule)
        return StateLayer(layout, tuple(held), len(cache.cache), type(cache).__base__)
    keys, values = uses.fetched
    if keys is None:
        return None
    if getattr(cache, "keep", 0):
        raise UnsupportedModel("its sliding window also keeps the first tokens")
    return AttentionLayer(
        PageFormat(keys.shape[1], keys.shape[3], values.shape[3], keys.dtype),
        sliding_window=getattr(cache, "max_size", 0),
        attention_chunk_size=getattr(cache, "chunk_size", 0),
        latent=uses.latent,
    )
