"""The one place that changes what a model's modules, or a library's functions, do when called.

An interceptor is a function `interceptor(original, *args, **kwargs)` that runs in place of a
module's call. The module's weights and their names stay as they are.

An interceptor must not hold a strong reference to its module. That cycle would keep the weights
alive until the garbage collector runs, and for ever if it passes through a compiled function.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import mlx.nn as nn

# Each model gives its modules signatures of their own, so these calls cannot be typed further.
ModuleCall = Callable[..., Any]
Interceptor = Callable[..., Any]

_CHAIN = "_metal_interceptors"


class Order(IntEnum):
    """Where an interceptor runs, from the innermost to the outermost.

    Among interceptors of one order, the one that was installed later runs further out.
    """

    MODEL = 0  # It gives a module the signature that mlx-lm's modules have.
    SHARD = 1  # It skips another pipeline stage's layer, or receives that stage's output.
    OVERRIDE = 2  # It is a replacement from the `metal_adapt_module` hook.
    FUSED_STATE = 3  # It runs a recurrent module as one kernel, on the sequences of the seam.
    SEAM = 4  # It fits the model to a packed step.
    SPEEDUP = 5  # It joins projections or compiles, and leaves the result as it is.
    FUSION = 6  # It computes a module's result in another way, where the pool's tuning says so.
    FEATURE = 7  # It adds a feature's part, so it must see the results of fused modules.
    WATCH = 8  # It looks at one run at load, and is then removed.


class _Chain(NamedTuple):
    entries: tuple[tuple[Order, Interceptor], ...]  # The innermost comes first.
    inner: tuple[Interceptor, ...]
    outermost: Interceptor


def intercept(module: nn.Module, interceptor: Interceptor, order: Order) -> None:
    """Make `module(...)` run `interceptor(original, ...)`."""
    entries = [*_entries(module), (order, interceptor)]
    _install(module, sorted(entries, key=lambda entry: entry[0]))


def undo(modules: Iterable[nn.Module], order: Order) -> None:
    """Remove the interceptors of one order. A module with none left gets its own class back."""
    for module in modules:
        _install(module, [entry for entry in _entries(module) if entry[0] is not order])


@contextmanager
def watching(interceptors: Iterable[tuple[nn.Module, Interceptor]]) -> Iterator[None]:
    """Install each interceptor outside all others of its module, for the length of the block."""
    pairs = list(interceptors)
    try:
        for module, interceptor in pairs:
            intercept(module, interceptor, Order.WATCH)
        yield
    finally:
        undo((module for module, _ in pairs), Order.WATCH)


def call_beneath(module: nn.Module, order: Order) -> ModuleCall:
    """Return the call of `module` through only the interceptors that run inside `order`."""
    call: ModuleCall = _original_class(module).__call__.__get__(module)
    for entry_order, interceptor in _entries(module):
        if entry_order < order:
            call = functools.partial(interceptor, call)
    return call


def replace_function(owner: object, name: str, function: object) -> None:
    """Replace a library's function for the whole process.

    The replacement must hold no state, and must pass on every call that is not from a step.
    """
    setattr(owner, name, function)


@contextmanager
def function_replaced(owner: object, name: str, function: object) -> Iterator[None]:
    """Replace a library's function for the length of the block, and then put the original back."""
    original = vars(owner)[name]
    replace_function(owner, name, function)
    try:
        yield
    finally:
        replace_function(owner, name, original)


def _entries(module: nn.Module) -> tuple[tuple[Order, Interceptor], ...]:
    chain: _Chain | None = vars(module).get(_CHAIN)
    return chain.entries if chain else ()


def _original_class(module: nn.Module) -> type:
    return type(module).__bases__[0] if _CHAIN in vars(module) else type(module)


def _install(module: nn.Module, entries: list[tuple[Order, Interceptor]]) -> None:
    original = _original_class(module)
    if entries:
        *inner, outermost = (interceptor for _, interceptor in entries)
        vars(module)[_CHAIN] = _Chain(tuple(entries), tuple(inner), outermost)
    else:
        vars(module).pop(_CHAIN, None)
    # Python looks `__call__` up on the class, so an intercepted module needs a subclass.
    object.__setattr__(module, "__class__", _intercepted_class(original) if entries else original)


@functools.cache
def _intercepted_class(base: type) -> type:
    def __call__(self: nn.Module, *args: object, **kwargs: object) -> object:
        _, inner, outermost = self.__dict__[_CHAIN]
        call = base.__call__.__get__(self)
        for interceptor in inner:
            call = functools.partial(interceptor, call)
        return outermost(call, *args, **kwargs)

    return type(base.__name__, (base,), {"__call__": __call__})
