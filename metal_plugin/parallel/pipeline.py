"""Pipeline parallelism: a rank runs a range of the layers, inside the unmodified model.

The other layers pass their input on. Every rank keeps the embeddings and the head, so until
it is connected it is a shallower model of its own, which the probe can check alone.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from vllm import envs
from vllm.distributed.utils import get_pp_indices

from metal_plugin.arrays import weight_bytes
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.forward_context import get_forward_context
from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.log import logger
from metal_plugin.models.seam import DecoderModel
from metal_plugin.models.tracing import ABSENT, Trace, UnsupportedModel, trace_model
from metal_plugin.parallel.cuts import balanced_cuts, possible_cuts, with_positional_input
from metal_plugin.parallel.ranks import Ranks
from metal_plugin.parallel.shard import Shard


class PipelineStage(Shard):
    def __init__(self, ranks: Ranks, memory: int) -> None:
        """The layers are divided in proportion to each rank's `memory`."""
        super().__init__(ranks)
        self._memories = ranks.gather(memory)

    def drop_other_weights(self, module: nn.Module) -> None:
        layers, cuts = list(module.layers), possible_cuts(module)
        edges = [0, *self._choose_cuts(layers, list(cuts)), len(layers)]
        self._layers = stage = range(*edges[self.ranks.rank : self.ranks.rank + 2])
        logger.info("Stage %d has layers %d to %d", self.ranks.rank, stage[0], stage[-1])
        self._input_dtypes, self._is_connected = cuts, False
        # The lazy weights of the other stages' layers. The probe needs their shapes.
        self._unread_weights: dict[int, dict[str, object]] = {}
        self._num_outputs: dict[int, int] = {}  # For each skipped layer that returns a tuple.
        for index, layer in enumerate(layers):
            if index not in stage:
                self._unread_weights[index] = layer.parameters()
                _empty(layer)
                skip = partial(self._skip_layer, index, weakref.ref(layer))
                intercept(layer, with_positional_input(skip), Order.SHARD)
            elif index == stage.start > 0:
                intercept(layer, with_positional_input(self._receive_input), Order.SHARD)

    def make_model(self, module: nn.Module) -> DecoderModel:
        layer_ids = {id(module.layers[index]) for index in self._layers}
        return DecoderModel(module, _trace_of_stage(trace_model(module), layer_ids))

    def finish_probe(self) -> None:
        self._unread_weights = {}

    def connect(self) -> None:
        self._is_connected = True

    def all_layers(self, layers: Sequence[Layer]) -> tuple[list[Layer], range]:
        stages = self.ranks.gather(layers)
        start = sum(map(len, stages[: self.ranks.rank]))
        return list(chain(*stages)), range(start, start + len(layers))

    def _choose_cuts(self, layers: list[nn.Module], cuts: list[int]) -> list[int]:
        """Return the first layer of each stage after the first, from among the possible `cuts`."""
        size = self.ranks.size
        if envs.VLLM_PP_LAYER_PARTITION is not None:
            chosen = [get_pp_indices(len(layers), rank, size)[0] for rank in range(1, size)]
            if len(set(chosen) & set(cuts)) == len(chosen):
                return chosen
            fix = "Change VLLM_PP_LAYER_PARTITION, or unset it"
        elif len(cuts) >= size - 1:
            return balanced_cuts(list(map(weight_bytes, layers)), self._memories, cuts)
        else:
            fix = "Lower --pipeline-parallel-size"
        raise ValueError(
            f"Of this model's {len(layers)} layers, a stage can start only at {[0, *cuts]}: the "
            f"others read more than the output of the one before. {fix}."
        )

    def _skip_layer(
        self,
        index: int,
        reference: weakref.ref[nn.Module],
        original: ModuleCall,
        x: mx.array,
        *args: object,
        **kwargs: object,
    ) -> object:
        """Return the input of another stage's layer. The next stage's first layer also sends it."""
        if (
            self._unread_weights
            and get_forward_context() is None
            and (layer := reference()) is not None
        ):
            # The trace and the probe's reference run on mlx-lm's own caches, which must advance
            # as they would in the whole model. So call the layer, and never evaluate its output.
            layer.update(self._unread_weights[index])
            output = original(x, *args, **kwargs)
            _empty(layer)
            if not isinstance(output, tuple):
                return x
            self._num_outputs[index] = len(output)
            return (x, *output[1:])
        if self._is_connected and index == self._layers.stop:
            sent = x.astype(self._input_dtypes[index])
            mx.eval(mx.distributed.send(sent, self.ranks.rank + 1, group=self.ranks.group))
        return (x, *[None] * (count - 1)) if (count := self._num_outputs.get(index)) else x

    def _receive_input(
        self, original: ModuleCall, x: mx.array, *args: object, **kwargs: object
    ) -> object:
        """Call this stage's first layer on the previous stage's output."""
        dtype, ranks = self._input_dtypes[self._layers.start], self.ranks
        if self._is_connected:
            x = mx.distributed.recv(x.shape, dtype, ranks.rank - 1, group=ranks.group)
            mx.eval(x)  # Wait on the host, since macOS ends a GPU's wait after a few seconds.
        return original(x.astype(dtype), *args, **kwargs)


def _empty(layer: nn.Module) -> None:
    layer.update(tree_map(lambda weight: mx.zeros(0, weight.dtype), layer.parameters()))


def _trace_of_stage(trace: Trace, layer_ids: set[int]) -> Trace:
    """Return the trace with only the caches that the modules with these ids use.

    A model takes its masks and positions from one cache of each kind, which may be another stage's.
    So in the list of caches, each of those is replaced by a cache of this stage of the same kind.
    """
    kept = [index for index, users in enumerate(trace.users) if users & layer_ids]
    if not kept:
        raise UnsupportedModel("a stage caches nothing; lower --pipeline-parallel-size")
    layers = [trace.layers[index] for index in kept]

    def kind(layer: Layer) -> Hashable:
        if isinstance(layer, AttentionLayer):
            return layer.sliding_window, layer.attention_chunk_size
        return "recurrent"

    of_kind = {kind(layer): index for index, layer in enumerate(layers)}

    def renumber(node: int | None) -> int | None:
        if node is None:
            return None
        return kept.index(node) if node in kept else of_kind.get(kind(trace.layers[node]), ABSENT)

    recurrent = [m for m in trace.recurrent if any(id(m) in trace.users[index] for index in kept)]
    return replace(trace, layers=layers, tree=tree_map(renumber, trace.tree), recurrent=recurrent)
