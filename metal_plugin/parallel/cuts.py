"""Where a model's stack of layers can be cut into stages, and where it best is."""

import io
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from metal_plugin.models.seam import intercept


def intercept_layer(layer: nn.Module, wrapper: Callable[..., Any]) -> None:
    """As `intercept`, with the input as a positional argument even if the model names it."""

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *(args or [kwargs.pop(next(iter(kwargs)))]), **kwargs)

    intercept(layer, call)


def possible_cuts(module: nn.Module) -> dict[int, mx.Dtype]:
    """The layers that can start a stage, with the type of their input. Nothing is evaluated.

    Only that input may cross the cut. Each layer is given a mark in place of it, and the graph
    shows which marks the next one's depends on: shared keys, say, carry a mark further.
    """
    layers = list(module.layers)
    marks = {f"mark{index}": mx.array(0) for index in range(len(layers))}
    inputs: list[tuple[int, mx.array]] = []

    def marked(
        index: int, layer: Callable[..., Any], x: mx.array, *args: Any, **kwargs: Any
    ) -> Any:
        inputs.append((index, x))
        blank = mx.broadcast_to(marks[f"mark{index}"].astype(x.dtype), x.shape)
        return layer(blank, *args, **kwargs)

    originals = [(type(layer), dict(vars(layer))) for layer in layers]
    for index, layer in enumerate(layers):
        intercept_layer(layer, partial(marked, index))
    try:
        logits = module(mx.array([[1, 2, 3]]), cache=make_prompt_cache(module))
    finally:
        # The wrappers go too, or they would keep the graph, and through it every weight.
        for layer, (kind, attributes) in zip(layers, originals, strict=True):
            object.__setattr__(layer, "__class__", kind)
            object.__setattr__(layer, "__dict__", attributes)
    if [index for index, _ in inputs] != list(range(len(layers))):
        return {}
    cuts = {index: x.dtype for index, x in inputs[1:] if x.shape == inputs[0][1].shape}
    for index, x in [*inputs[1:], (len(layers), logits)]:
        mx.export_to_dot(graph := io.StringIO(), x, **marks)
        earliest = min(map(int, re.findall(r'"mark(\d+)" ->', graph.getvalue())), default=index)
        for crossed in range(earliest + 1, index):
            cuts.pop(crossed, None)
    return cuts


def balanced(sizes: Sequence[int], memories: Sequence[int], cuts: Sequence[int]) -> list[int]:
    """The cuts that best give each stage layers in proportion to its memory."""
    before, chosen, left = [0, *accumulate(sizes)], [], sorted(cuts)
    for stage, memory in enumerate(accumulate(memories[:-1]), 2):
        room = left[: len(left) - (len(memories) - stage)]
        misses = [abs(before[cut] / before[-1] - memory / sum(memories)) for cut in room]
        chosen.append(room[misses.index(min(misses))])
        left = left[left.index(chosen[-1]) + 1 :]
    return chosen
