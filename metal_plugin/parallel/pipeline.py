"""Pipeline parallelism: a rank runs a range of the layers, inside the unmodified model.

The other layers pass their input on. Every rank keeps the embeddings and the head, so until
it is connected it is a shallower model of its own, which the probe can check alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from vllm import envs
from vllm.distributed.utils import get_pp_indices

from metal_plugin.cache.layers import Layer
from metal_plugin.log import logger
from metal_plugin.models.loading import weight_bytes
from metal_plugin.models.seam import ServedModel
from metal_plugin.models.tracing import ABSENT, Trace, UnsupportedModel, trace_model
from metal_plugin.parallel.cuts import balanced, intercept_layer, possible_cuts
from metal_plugin.parallel.ranks import Ranks
from metal_plugin.parallel.share import Share


class Stage(Share):
    def __init__(self, ranks: Ranks, memory: int) -> None:
        super().__init__(ranks)
        self._memories = ranks.gather(memory)

    def take(self, module: nn.Module) -> None:
        layers, cuts = list(module.layers), possible_cuts(module)
        edges = [0, *self._choose(layers, list(cuts)), len(layers)]
        self._own = own = range(*edges[self.ranks.rank : self.ranks.rank + 2])
        logger.info("Stage %d has layers %d to %d", self.ranks.rank, own[0], own[-1])
        self._dtypes, self._is_connected = cuts, False
        self._probed: ServedModel | None = None
        self._lent: dict[int, Any] = {}  # the other layers' weights, which are never read
        self._num_outputs: dict[int, int] = {}  # of a layer that returns a tuple
        for index, layer in enumerate(layers):
            if index not in own:
                self._lent[index] = layer.parameters()
                _empty(layer)
                intercept_layer(layer, partial(self._pass_on, index))
            elif index == own.start > 0:
                intercept_layer(layer, self._receive)

    def serve(self, module: nn.Module) -> ServedModel:
        own = {id(module.layers[index]) for index in self._own}
        self._probed = ServedModel(module, _narrowed(trace_model(module), own))
        return self._probed

    def fitted(self) -> None:
        self._probed, self._lent = None, {}

    def connect(self) -> None:
        self._is_connected = True

    def stack(self, layers: Sequence[Layer]) -> tuple[list[Layer], range]:
        stages = self.ranks.gather(layers)
        start = sum(map(len, stages[: self.ranks.rank]))
        return list(chain(*stages)), range(start, start + len(layers))

    def _choose(self, layers: list[nn.Module], cuts: list[int]) -> list[int]:
        size = self.ranks.size
        if envs.VLLM_PP_LAYER_PARTITION is not None:
            chosen = [get_pp_indices(len(layers), rank, size)[0] for rank in range(1, size)]
            if len(set(chosen) & set(cuts)) == len(chosen):
                return chosen
            fix = "Change VLLM_PP_LAYER_PARTITION, or unset it"
        elif len(cuts) >= size - 1:
            return balanced(list(map(weight_bytes, layers)), self._memories, cuts)
        else:
            fix = "Lower --pipeline-parallel-size"
        raise ValueError(
            f"Of this model's {len(layers)} layers, a stage can start only at {[0, *cuts]}: the "
            f"others read more than the output of the one before. {fix}."
        )

    def _pass_on(self, index: int, layer: Any, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        if self._lent and not (self._probed and self._probed.is_stepping):
            # On mlx-lm's own caches it runs unevaluated, so that they advance as they would.
            layer.__self__.update(self._lent[index])
            output = layer(x, *args, **kwargs)
            _empty(layer.__self__)
            if not isinstance(output, tuple):
                return x
            self._num_outputs[index] = len(output)
            return (x, *output[1:])
        if self._is_connected and index == self._own.stop:
            sent = x.astype(self._dtypes[index])
            mx.eval(mx.distributed.send(sent, self.ranks.rank + 1, group=self.ranks.group))
        return (x, *[None] * (n - 1)) if (n := self._num_outputs.get(index)) else x

    def _receive(self, layer: Callable[..., Any], x: mx.array, *args: Any, **kwargs: Any) -> Any:
        dtype, ranks = self._dtypes[self._own.start], self.ranks
        if self._is_connected:
            x = mx.distributed.recv(x.shape, dtype, ranks.rank - 1, group=ranks.group)
            mx.eval(x)  # The host waits, since macOS ends a GPU's wait after a few seconds.
        return layer(x.astype(dtype), *args, **kwargs)


def _empty(layer: nn.Module) -> None:
    layer.update(tree_map(lambda weight: mx.zeros(0, weight.dtype), layer.parameters()))


def _narrowed(trace: Trace, own: set[int]) -> Trace:
    """A model takes its masks and positions from any one cache of each kind, so the other
    stages' places go to a cache of this one that is of the same kind.
    """
    kept = [index for index, users in enumerate(trace.users) if users & own]
    if not kept:
        raise UnsupportedModel("a stage caches nothing; lower --pipeline-parallel-size")
    layers = [trace.layers[index] for index in kept]

    def kind(layer: Layer) -> tuple[Any, ...]:
        return type(layer), getattr(layer, "window", 0), getattr(layer, "chunk", 0)

    alike = {kind(layer): place for place, layer in enumerate(layers)}

    def narrow(node: int | None) -> int | None:
        if node is None:
            return None
        return kept.index(node) if node in kept else alike.get(kind(trace.layers[node]), ABSENT)

    return replace(trace, layers=layers, tree=tree_map(narrow, trace.tree))
