"""The page pool: where each layer's pages are, and which block table addresses them."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm.v1.kv_cache_interface import KVCacheConfig

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.cache.specs import layer_name
from metal_plugin.input_batch import InputBatch
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.storage import make_storage


class Placement(NamedTuple):
    group: int
    slab: int  # Layers of different groups share one: a block id is in one group at a time.
    page_bytes: int


class KVPool:
    def __init__(
        self,
        backend: Backend,
        num_blocks: int,
        block_sizes: Sequence[int],
        layers: Sequence[Layer],
        places: Sequence[Placement],
    ) -> None:
        self.storage = make_storage(backend, num_blocks)
        self.block_sizes = block_sizes  # of each group
        self.groups = [place.group for place in places]  # of each layer
        self.stores: list[Any] = [  # each layer's Pages or States
            self.storage.pages(slab, page_bytes, layer.layout, block_sizes[group])
            if isinstance(layer, AttentionLayer)
            else self.storage.states(slab, page_bytes, layer.layout)
            for layer, (group, slab, page_bytes) in zip(layers, places, strict=True)
        ]

    @classmethod
    def for_vllm(
        cls, backend: Backend, layers: Sequence[Layer], config: KVCacheConfig, first: int = 0
    ) -> "KVPool":
        """Follows vLLM's layout, with a slab for each offset in it, so its accounting holds."""
        groups = config.kv_cache_groups
        group_of = {name: index for index, g in enumerate(groups) for name in g.layer_names}
        places = {
            name: Placement(
                group_of[name], tensor.offset + i * tensor.layer_stride, tensor.block_stride
            )
            for tensor in config.kv_cache_tensors
            for i, name in enumerate(tensor.layers)
        }
        block_sizes = [group.block_size for group in groups]
        ordered = [places[layer_name(first + index)] for index in range(len(layers))]
        return cls(backend, config.num_blocks, block_sizes, layers, ordered)

    def last(self, count: int) -> "KVPool":
        """The same pool, as a drafter sees it whose layers are the last `count`."""
        part = copy.copy(self)
        part.groups, part.stores = self.groups[-count:], self.stores[-count:]
        return part

    def build_attn_metadata(self, batch: InputBatch) -> list[AttentionMetadata]:
        """For each layer. Those of a group get the same object."""
        groups = [
            AttentionMetadata(batch, group, size) for group, size in enumerate(self.block_sizes)
        ]
        return [groups[group] for group in self.groups]
