"""Describes a model's layers to vLLM's KV cache manager."""

from collections.abc import Sequence
from dataclasses import replace

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups, unify_kv_cache_spec_page_size
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheLayerConfig, MambaSpec

from metal_plugin import upstream
from metal_plugin.cache.draft_window import DraftWindowManager
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.cache.states import StateManager
from metal_plugin.kernels.interface import STATE_ALIGNMENT
from shim_torch import torch_dtype

# This is vLLM's name for the order of the pool's axes, from outermost to innermost: layer, block,
# KV head, token within the block, and the elements of a key and value.
LAYOUT = "LBHNC"


def layer_name(index: int) -> str:
    """Return the name under which vLLM knows the cache of the model's layer `index`."""
    return f"layers.{index}.cache"


def layer_configs(
    layers: Sequence[Layer], config: VllmConfig, start_layer: int = 0
) -> dict[str, KVCacheLayerConfig]:
    """Return vLLM's cache config for each layer, by layer name.

    `start_layer` is the index of `layers[0]` in the whole model, which is not 0 in the later
    stages of a pipeline.
    """
    configs = {
        layer_name(index): _layer_config(layer, config)
        for index, layer in enumerate(layers, start_layer)
    }
    return configs | _matched_to_target(configs)


def cache_groups(layers: Sequence[Layer], config: VllmConfig) -> list[KVCacheGroup]:
    """Return the KV cache groups that vLLM will form from these layers, ahead of its doing so."""
    return get_kv_cache_groups(config, layer_configs(layers, config))


def page_sizes(layers: Sequence[Layer], config: VllmConfig) -> list[tuple[int, int]]:
    """Return each layer's (block size, page bytes), after vLLM has unified the page sizes."""
    sizes = {
        name: (group.block_size, spec.page_size_bytes)
        for group in cache_groups(layers, config)
        for name, spec in group.kv_cache_specs.items()
    }
    return [sizes[layer_name(index)] for index in range(len(layers))]


def groups_for_stage(groups: list[KVCacheGroup], stage_layers: range) -> list[KVCacheGroup]:
    """Return the groups as vLLM gives them to a pipeline stage that holds only these layers."""
    return upstream.kv_cache_groups_of_stage(groups, list(map(layer_name, stage_layers)))


def block_bytes(groups: Sequence[KVCacheGroup], overlaid: bool) -> int:
    """Return the bytes of pool that one block id takes, over all layers.

    With `overlaid`, as on the shader backends, all groups share the same memory, so the largest
    one counts. Without it, as on the portable backend, only the recurrent groups share memory.
    """
    shared = [
        group.page_size_bytes
        for group in groups
        if overlaid or issubclass(group.manager_cls, MambaManager)
    ]
    return max(shared, default=0) + sum(group.page_size_bytes for group in groups) - sum(shared)


def _layer_config(layer: Layer, config: VllmConfig) -> KVCacheLayerConfig:
    cache_config = config.cache_config
    if not isinstance(layer, AttentionLayer):
        # Without prefix caching, a request keeps its state in one block for its whole life.
        caching = cache_config.enable_prefix_caching
        spec = MambaSpec(
            block_size=cache_config.block_size if caching else config.model_config.max_model_len,
            shapes=layer.layout.shapes,
            dtypes=tuple(map(torch_dtype, layer.layout.dtypes)),
            state_alignment=STATE_ALIGNMENT,
        )
        saves_checkpoints = caching and layer.saves_checkpoints
        return StateManager.layer_config(
            spec,
            enable_prefix_caching=caching,
            num_prefill_checkpoint_blocks=int(saves_checkpoints),
            prefill_checkpoint_alignment=1 if saves_checkpoints else None,
        )
    spec = AttentionSpec(
        block_size=cache_config.block_size,
        num_kv_heads=layer.layout.num_kv_heads,
        head_size=layer.layout.head_size,
        head_size_v=layer.layout.head_size_v,
        dtype=torch_dtype(layer.layout.dtype),
        state_content_bytes=layer.layout.row_bytes,
    )
    if layer.attention_chunk_size:
        return ChunkedLocalAttentionManager.layer_config(
            spec, attention_chunk_size=layer.attention_chunk_size
        )
    if layer.is_draft_context:
        return replace(_draft_config(layer, spec, config), is_draft=True)
    if layer.sliding_window:
        return SlidingWindowManager.layer_config(spec, sliding_window=layer.sliding_window)
    return FullAttentionManager.layer_config(spec)


def _draft_config(
    layer: AttentionLayer, spec: AttentionSpec, config: VllmConfig
) -> KVCacheLayerConfig:
    if not layer.sliding_window:
        return FullAttentionManager.layer_config(spec)
    return DraftWindowManager.layer_config(
        spec,
        sliding_window=layer.sliding_window,
        num_speculative_tokens=config.num_speculative_tokens,
        max_in_flight_steps=config.max_concurrent_batches,
        num_lookahead_tokens=config.num_lookahead_tokens,
    )


def _matched_to_target(configs: dict[str, KVCacheLayerConfig]) -> dict[str, KVCacheLayerConfig]:
    """Return the configs of a drafter's full-attention layers, padded to join the target's group.

    In a group of their own, those few layers would make vLLM cut all groups down to that size.
    """
    full = {name for name, c in configs.items() if c.manager_cls is FullAttentionManager}
    drafts = {name for name in full if configs[name].is_draft}
    if not drafts or drafts == full or len(full) == len(configs):
        return {}
    target = unify_kv_cache_spec_page_size(configs)[min(full - drafts)].spec
    specs = {name: replace(configs[name].spec, block_size=target.block_size) for name in drafts}
    return {
        name: replace(configs[name], spec=replace(spec, page_size_padded=target.page_size_bytes))
        for name, spec in specs.items()
        if spec.page_size_bytes <= target.page_size_bytes
    }
