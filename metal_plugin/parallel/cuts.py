"""Finds where a model's layers can be cut into pipeline stages, and chooses the best places."""

import io
import re
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from metal_plugin.interception import Interceptor, ModuleCall, watching


def with_positional_input(interceptor: Interceptor) -> Interceptor:
    """Give a layer's interceptor the input as its first argument, even if the model names it."""

    def call(original: ModuleCall, *args: object, **kwargs: object) -> object:
        return interceptor(original, *(args or [kwargs.pop(next(iter(kwargs)))]), **kwargs)

    return call


def possible_cuts(module: nn.Module) -> dict[int, mx.Dtype]:
    """Return the layers that can start a stage, with the type of their input.

    Only that input may cross a cut. To find what else does, each layer is given a marked array in
    place of its input, and the graph shows on which marks each later input depends. Keys that are
    shared between layers, for example, carry a mark past the next layer. Nothing is evaluated.
    """
    layers = list(module.layers)
    marks = {f"mark{index}": mx.array(0) for index in range(len(layers))}
    inputs: list[tuple[int, mx.array]] = []

    def marked(
        index: int, original: ModuleCall, x: mx.array, *args: object, **kwargs: object
    ) -> object:
        inputs.append((index, x))
        mark = mx.broadcast_to(marks[f"mark{index}"].astype(x.dtype), x.shape)
        return original(mark, *args, **kwargs)

    with watching(
        (layer, with_positional_input(partial(marked, index))) for index, layer in enumerate(layers)
    ):
        logits = module(mx.array([[1, 2, 3]]), cache=make_prompt_cache(module))
    if [index for index, _ in inputs] != list(range(len(layers))):
        return {}
    cuts = {index: x.dtype for index, x in inputs[1:] if x.shape == inputs[0][1].shape}
    for index, x in [*inputs[1:], (len(layers), logits)]:
        mx.export_to_dot(graph := io.StringIO(), x, **marks)
        earliest = min(map(int, re.findall(r'"mark(\d+)" ->', graph.getvalue())), default=index)
        for crossed in range(earliest + 1, index):
            cuts.pop(crossed, None)
    return cuts


def balanced_cuts(sizes: Sequence[int], memories: Sequence[int], cuts: Sequence[int]) -> list[int]:
    """Choose the `cuts` that best give each stage layers of `sizes` in proportion to its memory."""
    size_before, chosen, remaining = [0, *accumulate(sizes)], [], sorted(cuts)
    for num_stages, memory in enumerate(accumulate(memories[:-1]), 2):
        # Enough cuts must be left for the stages that follow.
        candidates = remaining[: len(remaining) - (len(memories) - num_stages)]
        wanted = memory / sum(memories)
        misses = [abs(size_before[cut] / size_before[-1] - wanted) for cut in candidates]
        chosen.append(candidates[misses.index(min(misses))])
        remaining = remaining[remaining.index(chosen[-1]) + 1 :]
    return chosen
