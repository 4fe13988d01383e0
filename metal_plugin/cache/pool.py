"""The KV pool, which holds each layer's pages and knows which block table addresses them."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, cast

from vllm.v1.kv_cache_interface import KVCacheConfig

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.cache.specs import layer_name
from metal_plugin.input_batch import InputBatch
from metal_plugin.kernels.host import HostPage
from metal_plugin.kernels.interface import Pages, States
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.storage import make_storage
from metal_plugin.kernels.tuning import UNTUNED, Tuning


class Placement(NamedTuple):
    """Where in the pool one layer's pages are."""

    group: int  # The index of the layer's KV cache group, whose block tables it uses.
    # Any number that identifies the layer's slab. Layers of different groups can share a slab,
    # because vLLM gives a block id to one group at a time.
    slab: int
    page_bytes: int  # The size of a page in the slab, including any padding.


class KVPool:
    """The cached keys, values and recurrent states of all the layers that one worker runs.

    `block_sizes` has an entry for each KV cache group. `groups` and `stores` have one for each
    layer, whose store is `Pages` if it is an attention layer and `States` if it is recurrent.
    """

    def __init__(
        self,
        backend: Backend,
        num_blocks: int,
        block_sizes: Sequence[int],
        layers: Sequence[Layer],
        places: Sequence[Placement],
        tuning: Tuning = UNTUNED,
    ) -> None:
        self.storage = make_storage(backend, num_blocks, tuning)
        self.block_sizes = block_sizes
        self.groups = [place.group for place in places]
        layouts = zip(layers, self.groups, strict=True)
        self._state_groups = {g for layer, g in layouts if not isinstance(layer, AttentionLayer)}
        self.stores: list[Pages | States] = [
            self.storage.pages(slab, page_bytes, layer.layout, block_sizes[group])
            if isinstance(layer, AttentionLayer)
            else self.storage.states(slab, page_bytes, layer.layout)
            for layer, (group, slab, page_bytes) in zip(layers, places, strict=True)
        ]

    @classmethod
    def from_kv_cache_config(
        cls,
        backend: Backend,
        layers: Sequence[Layer],
        config: KVCacheConfig,
        start_layer: int = 0,
        tuning: Tuning = UNTUNED,
    ) -> "KVPool":
        """Allocate the pool that vLLM's `KVCacheConfig` describes.

        Each distinct offset at which vLLM places a layer becomes a slab, so layers share memory
        as vLLM's accounting assumes. `start_layer` is the index of `layers[0]` in the whole model,
        which is not 0 in the later stages of a pipeline.
        """
        groups = config.kv_cache_groups
        group_of = {name: index for index, group in enumerate(groups) for name in group.layer_names}
        place_of = {
            name: Placement(
                group=group_of[name],
                slab=tensor.offset + index * tensor.layer_stride,
                page_bytes=tensor.block_stride,
            )
            for tensor in config.kv_cache_tensors
            for index, name in enumerate(tensor.layers)
        }
        block_sizes = [group.block_size for group in groups]
        places = [place_of[layer_name(start_layer + index)] for index in range(len(layers))]
        return cls(backend, config.num_blocks, block_sizes, layers, places, tuning)

    def last_layers(self, count: int) -> "KVPool":
        """Return a view of the pool with only its last `count` layers, which are a drafter's."""
        view = copy.copy(self)
        view.groups, view.stores = self.groups[-count:], self.stores[-count:]
        return view

    def host_blocks(
        self, places: Sequence[tuple[int, int]], for_writing: bool = False
    ) -> list[list[HostPage]]:
        """Return views of the pages of each (group, block id), as `Pages.host_pages` does."""
        blocks: list[list[HostPage]] = [[] for _ in places]
        for group in {group for group, _ in places}:
            indices = [index for index, place in enumerate(places) if place[0] == group]
            block_ids = [places[index][1] for index in indices]
            for store in self._stores_of(group):
                pages = store.host_pages(block_ids, for_writing)
                for index, page in zip(indices, pages, strict=True):
                    blocks[index].append(page)
        return blocks

    def has_finite_keys(self, group: int, block: Sequence[HostPage]) -> bool:
        """Return whether any keys and values in a full block from `host_blocks` are finite."""
        pages = zip(cast(list[Pages], self._stores_of(group)), block, strict=True)
        return group in self._state_groups or all(store.is_finite(page) for store, page in pages)

    def _stores_of(self, group: int) -> list[Pages | States]:
        return [store for store, g in zip(self.stores, self.groups, strict=True) if g == group]

    def build_attn_metadata(self, batch: InputBatch) -> list[AttentionMetadata]:
        """Return each layer's attention metadata for a step. A group's layers share one object."""
        group_metadata = [
            AttentionMetadata(batch, group, block_size)
            for group, block_size in enumerate(self.block_sizes)
        ]
        return [group_metadata[group] for group in self.groups]
