import gc
import weakref

import mlx.core as mx
import mlx.nn as nn
import pytest

from metal_plugin.forward_context import ForwardContext, get_forward_context, set_forward_context
from metal_plugin.interception import (
    Order,
    call_beneath,
    function_replaced,
    intercept,
    undo,
    watching,
)


def appending(word):
    return lambda original, words: [*original(words), word]


def test_the_order_decides_and_not_the_time_of_installation():
    module = nn.Identity()
    intercept(module, appending("feature"), Order.FEATURE)
    intercept(module, appending("seam"), Order.SEAM)
    intercept(module, appending("later feature"), Order.FEATURE)
    assert module([]) == ["seam", "feature", "later feature"]
    assert call_beneath(module, Order.FEATURE)([]) == ["seam"]


def test_undoing_one_order_keeps_the_others_and_the_last_restores_the_class():
    module = nn.Identity()
    before = dict(vars(module))
    for order in (Order.SEAM, Order.SPEEDUP, Order.FEATURE):
        intercept(module, appending(order.name), order)
    undo([module], Order.SPEEDUP)
    assert module([]) == ["SEAM", "FEATURE"]
    undo([module], Order.SEAM)
    undo([module], Order.FEATURE)
    assert (module([]), type(module), vars(module)) == ([], nn.Identity, before)


def test_what_is_temporary_is_undone_after_an_error():
    module, original = nn.Identity(), mx.fast.rope
    with (
        pytest.raises(KeyError),
        watching([(module, appending("watched"))]),
        function_replaced(mx.fast, "rope", None),
        set_forward_context(ForwardContext()),
    ):
        assert module([]) == ["watched"] and mx.fast.rope is None and get_forward_context()
        raise KeyError
    assert (module([]), mx.fast.rope, get_forward_context()) == ([], original, None)


def test_an_intercepted_module_is_freed_without_the_garbage_collector():
    module = nn.Linear(4, 4)
    for order in Order:
        intercept(module, lambda original, x: original(x), order)
    assert list(module.parameters()) == ["weight", "bias"]
    module(mx.ones(4))
    reference = weakref.ref(module)
    gc.disable()
    try:
        del module
        assert reference() is None
    finally:
        gc.enable()
