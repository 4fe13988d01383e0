"""Learns what a model caches by running it, since config keys differ from model to model."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache as mlx_caches
from mlx_lm.models import gated_delta

from metal_plugin.cache.layers import AttentionLayer, Layer, StateLayer
from metal_plugin.interception import ModuleCall, function_replaced, watching
from metal_plugin.kernels.interface import DeltaRule, PageFormat, StateFormat
from metal_plugin.layers.recurrent import DELTA_RULES
from metal_plugin.models.findings import module_paths

# A cache of mlx-lm's or of mlx-vlm's. Their classes share names and members, but no base class.
MlxCache = Any
# One entry of a model's list of caches: an index in `Trace.layers`, None for a cache that stays
# empty, ABSENT for one that another pipeline stage holds, or a list for a CacheList.
CacheNode = int | None | list["CacheNode"]
ABSENT = -1
# The size of all the arrays that a block makes, over that of its modules' outputs. These are fitted
# to replays of real models' graphs under Metal's rule for command buffers.
_ARRAYS_PER_OUTPUT = {"attention": 1.1, "recurrent": 2.0, "experts": 2.6}


class UnsupportedModel(ValueError):
    pass


@dataclass(frozen=True)
class Trace:
    """What a short run showed of a model's structure."""

    layers: list[Layer]
    tree: list[CacheNode]  # The list of caches that the model takes.
    backbone: nn.Module  # The innermost module that takes all the caches.
    recurrent: list[nn.Module]  # The innermost modules that take a recurrent cache.
    num_logits: int
    block_token_bytes: int  # About how much the largest block's arrays take for one token.
    # For each layer, the ids of the modules that were running as it was used.
    users: list[set[int]]

    def caches(self, stand_ins: Sequence[object]) -> list[object]:
        """Return the list of caches to pass to the model, given a stand-in for each layer."""
        return [_filled(node, stand_ins) for node in self.tree]


class SavedTrace:
    """A whole model's trace, with paths in place of its modules, so that it holds no weights."""

    def __init__(self, trace: Trace, model: nn.Module) -> None:
        paths = module_paths(model)
        self._rest = replace(trace, backbone=nn.Module(), recurrent=[], users=[])
        self._backbone = paths[id(trace.backbone)]
        self._recurrent = [paths[id(module)] for module in trace.recurrent]
        self._uncompiled = [
            (path, name, paths[id(value.method.__self__)], value.method.__name__)
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, _Uncompiled)
        ]

    def restore(self, model: nn.Module) -> Trace:
        """Return the trace of the same model built anew, and leave it as tracing would have."""
        modules = dict(model.named_modules())
        for path, name, owner, method in self._uncompiled:
            setattr(modules[path], name, _Uncompiled(getattr(modules[owner], method)))
        recurrent = [modules[path] for path in self._recurrent]
        return replace(self._rest, backbone=modules[self._backbone], recurrent=recurrent)


def _filled(node: CacheNode, stand_ins: Sequence[object]) -> object:
    if isinstance(node, list):
        return mlx_caches.CacheList(*(_filled(inner, stand_ins) for inner in node))
    if node == ABSENT:
        return None
    return mlx_caches.KVCache() if node is None else stand_ins[node]


class _RunningModule(NamedTuple):
    module: nn.Module
    takes_all_caches: bool


CallStack = list[_RunningModule]  # The outermost module comes first.


@dataclass
class _CacheUses:
    """What the model did with one cache."""

    call_stacks: list[CallStack] = field(default_factory=list)
    fetched: tuple[mx.array, mx.array] | None = None  # The latest keys and values.
    latent: bool = False
    # The entry that the gated delta rule took as its state, and that rule's other inputs.
    delta: tuple[int, Sequence[mx.array]] | None = None


def trace_model(model: nn.Module) -> Trace:
    """Run a prefill and a decode on mlx-lm's own caches, and watch them. Nothing is evaluated."""
    caches, call_stack = mlx_caches.make_prompt_cache(model), CallStack()
    leaves = list(_leaves(caches))
    uses = [_watch(leaf, call_stack) for leaf in leaves]
    attend = mx.fast.scaled_dot_product_attention

    def watch_attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        for use in uses:
            # MLA attends with its latent as both keys and values, and rotary scores as the mask.
            if use.fetched and k is v is use.fetched[0]:
                use.latent |= isinstance(options.get("mask"), mx.array)
        return attend(q, k, v, **options)

    def watch_delta_rule(*arguments: mx.array) -> object:
        inputs, state = arguments[:5], arguments[5]
        for leaf, use in zip(leaves, uses, strict=True):
            for entry, held in enumerate(getattr(leaf, "cache", ())):
                if state is not None and held is state:
                    use.delta = (entry, inputs)
        return DELTA_RULES["gated_delta_ops"](*arguments)

    output_bytes: Counter[int] = Counter()
    modules = {id(module): module for module in model.modules() if callable(module)}
    with ExitStack() as stack:
        stack.enter_context(
            watching((m, partial(_run, call_stack, output_bytes, m)) for m in modules.values())
        )
        stack.enter_context(
            function_replaced(mx.fast, "scaled_dot_product_attention", watch_attention)
        )
        stack.enter_context(function_replaced(mx, "compile", partial(_compile, mx.compile)))
        for name in DELTA_RULES:
            stack.enter_context(function_replaced(gated_delta, name, watch_delta_rule))
        model(mx.array([[1, 2, 3]]), cache=caches)
        output_bytes.clear()
        num_logits = model(mx.array([[4]]), cache=caches).shape[-1]

    layers: list[Layer] = []
    indices, recurrent, users = {}, {}, []
    for leaf, use in zip(leaves, uses, strict=True):
        if (layer := _describe(leaf, use)) is not None:
            indices[id(leaf)] = len(layers)
            layers.append(layer)
            users.append({id(module) for running in use.call_stacks for module, _ in running})
        if isinstance(layer, StateLayer):
            module = _common_callers(use.call_stacks)[-1].module
            recurrent[id(module)] = module

    def node(cache: MlxCache) -> CacheNode:
        if _kind(cache) == "CacheList":
            return [node(inner) for inner in cache.caches]
        return indices.get(id(cache))

    outer = _common_callers([running for use in uses for running in use.call_stacks])
    backbone = [model, *(module for module, takes_all_caches in outer if takes_all_caches)][-1]
    # Each watched cache's class holds its record until the garbage collector runs. The graphs of
    # these arrays would keep the weights alive as long.
    for use in uses:
        use.fetched, use.delta = None, None
    block_bytes = max((output_bytes[id(block)] for block in model.layers), default=0)
    has_experts = any(type(m).__name__.endswith("SwitchLinear") for m in modules.values())
    kind = "experts" if has_experts else "recurrent" if recurrent else "attention"
    block_bytes = round(_ARRAYS_PER_OUTPUT[kind] * block_bytes)
    tree = [node(cache) for cache in caches]
    return Trace(layers, tree, backbone, list(recurrent.values()), num_logits, block_bytes, users)


def check_caches(caches: list[MlxCache]) -> None:
    """Raise if one of a model's caches is of a class that has no stand-in."""
    for leaf in _leaves(caches):
        _watched_methods(leaf)


def _compile(
    mlx_compile: Callable[..., ModuleCall], function: ModuleCall, *args: object, **kwargs: object
) -> ModuleCall:
    """Stand in for `mx.compile` during the trace, and leave a method of a module uncompiled.

    On Metal, Kimi K3's recurrent layers compile their own decode at its first call, and keep the
    result. A compiled function cannot take the handle of a state that stays in its pages. It also
    freezes the interceptors inside it, such as LoRA's, and keeps the module's weights for ever.
    """
    if not isinstance(getattr(function, "__self__", None), nn.Module):
        return mlx_compile(function, *args, **kwargs)
    return _Uncompiled(function)


class _Uncompiled:
    """Calls a module's method. The module holds this object, so the reference is weak."""

    def __init__(self, method: ModuleCall) -> None:
        self._reference = weakref.WeakMethod(method)

    @property
    def method(self) -> Any:
        return self._reference()

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.method(*args, **kwargs)


def _run(
    call_stack: CallStack,
    output_bytes: Counter[int],
    module: nn.Module,
    original: ModuleCall,
    *args: object,
    **kwargs: object,
) -> object:
    """Call a module, and keep it on `call_stack` meanwhile.

    If it has no modules inside, add the size of its output to that of each module around it.
    """
    takes_list = any(
        isinstance(value, list) and any(map(_kind, value)) for value in (*args, *kwargs.values())
    )
    call_stack.append(_RunningModule(module, takes_list or "layers" in module))
    try:
        output = original(*args, **kwargs)
    finally:
        call_stack.pop()
    if isinstance(output, mx.array) and len(module.modules()) == 1:
        output_bytes.update({id(outer): output.nbytes for outer, _ in call_stack})
    return output


def _kind(cache: MlxCache) -> str | None:
    """Return the name of a cache's class, if mlx-lm or mlx-vlm defines it for all their models."""
    homes = (mlx_caches.__name__, "mlx_vlm.models.cache", __name__)
    return type(cache).__name__ if type(cache).__module__ in homes else None


def _leaves(caches: Iterable[MlxCache]) -> Iterator[MlxCache]:
    for cache in caches:
        if _kind(cache) == "CacheList":
            yield from _leaves(cache.caches)
        elif cache is not None:
            yield cache


def _watched_methods(cache: MlxCache) -> list[str]:
    if _kind(cache) == "ArraysCache":
        return ["__getitem__", "__setitem__"]
    if _kind(cache) in ("KVCache", "RotatingKVCache", "ChunkedKVCache"):
        return ["update_and_fetch"]
    raise UnsupportedModel(f"it keeps a cache of its own kind, {type(cache).__name__}")


def _watch(cache: MlxCache, call_stack: CallStack) -> _CacheUses:
    """Give `cache` a subclass that notes each of its uses in the record that this returns."""
    uses, original = _CacheUses(), type(cache)

    def watched(name: str) -> Callable[..., object]:
        def method(self: MlxCache, *args: object) -> object:
            uses.call_stacks.append(call_stack[:])
            result = getattr(original, name)(self, *args)
            if name == "update_and_fetch":
                uses.fetched = result
            return result

        return method

    methods = {name: watched(name) for name in _watched_methods(cache)}
    cache.__class__ = type(original.__name__, (original,), methods)
    return uses


def _common_callers(call_stacks: list[CallStack]) -> CallStack:
    """Return the outer modules that all the call stacks have in common."""
    if not call_stacks:
        raise UnsupportedModel("it caches nothing")
    levels = zip(*call_stacks, strict=False)
    common = takewhile(lambda level: all(module is level[0].module for module, _ in level), levels)
    return [level[0] for level in common]


def _describe(cache: MlxCache, uses: _CacheUses) -> Layer | None:
    """Return what a cache holds after the run, or None if the model left it empty."""
    if _kind(cache) == "ArraysCache":
        held = {entry: state for entry, state in enumerate(cache.cache) if state is not None}
        if not held:
            return None
        rule = None
        if uses.delta:
            entry, inputs = uses.delta
            _, keys, _, gates, betas = inputs
            dtypes = tuple(array.dtype for array in inputs)
            rule = DeltaRule(
                list(held).index(entry), keys.shape[2], gates.size // betas.size, dtypes
            )
        shapes = tuple(state.shape[1:] for state in held.values())
        layout = StateFormat(shapes, tuple(state.dtype for state in held.values()), rule)
        return StateLayer(layout, tuple(held), len(cache.cache), type(cache).__base__)
    if uses.fetched is None:
        return None
    if getattr(cache, "keep", 0):
        raise UnsupportedModel("its sliding window also keeps the first tokens")
    keys, values = uses.fetched
    return AttentionLayer(
        PageFormat(keys.shape[1], keys.shape[3], values.shape[3], keys.dtype),
        sliding_window=getattr(cache, "max_size", 0),
        attention_chunk_size=getattr(cache, "chunk_size", 0),
        latent=uses.latent,
    )
