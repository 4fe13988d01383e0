"""Sets those of vLLM's cache settings that depend on the layers of the loaded model."""

import math
from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheGroup

from metal_plugin.cache.draft_window import DraftWindowManager
from metal_plugin.cache.layers import AttentionLayer, Layer, StateLayer
from metal_plugin.log import logger

# The prefix cache keeps a copy of each sliding window about once in this many tokens.
CHECKPOINT_TOKENS = 4096
# In a hybrid model, whose blocks are large, a prefix can hit at multiples of this many tokens.
_PREFIX_MATCH_UNIT = 64


def fit_block_size(layers: Sequence[Layer], config: VllmConfig) -> None:
    """Raise a hybrid model's block size until an attention page is as large as a recurrent state.

    vLLM gives all pages the same size, so smaller attention pages would be mostly padding.
    """
    cache_config = config.cache_config
    state_layers = [layer for layer in layers if isinstance(layer, StateLayer)]
    attention_layers = [layer for layer in layers if isinstance(layer, AttentionLayer)]
    if state_layers and attention_layers:
        state_bytes = max(layer.layout.offsets[-1] for layer in state_layers)
        token_bytes = max(layer.layout.token_bytes for layer in attention_layers)
        page_bytes = cache_config.block_size * token_bytes
        cache_config.block_size *= math.ceil(state_bytes / page_bytes)
        logger.info(
            "Blocks hold %d tokens, to be as large as a recurrent state", cache_config.block_size
        )


def fit_prefix_caching(groups: Sequence[KVCacheGroup], config: VllmConfig) -> None:
    """Adjust vLLM's defaults so that prefix caching hits in recurrent and sliding-window layers."""
    cache_config = config.cache_config
    if not cache_config.enable_prefix_caching:
        return
    managers = {group.manager_cls for group in groups} - {DraftWindowManager}
    attention = {manager for manager in managers if not issubclass(manager, MambaManager)}
    has_states, has_windows = attention != managers, SlidingWindowManager in managers
    if has_states:
        _fit_recurrent(config, can_match_inside_block=attention == {FullAttentionManager})
    # vLLM's default of 0 keeps only a prompt's last checkpoint, so a prompt that
    # shares all but its end with an earlier one would hit nothing.
    if (has_states or has_windows) and cache_config.prefix_cache_retention_interval == 0:
        scheduler_block_size = math.lcm(*(group.block_size for group in groups))
        # A recurrent state exists only at positions where a step ended. Steps might never end at
        # a multiple of a longer interval, so every state that falls on a block's end is retained.
        num_blocks = 1 if has_states else max(1, CHECKPOINT_TOKENS // scheduler_block_size)
        cache_config.prefix_cache_retention_interval = scheduler_block_size * num_blocks
        logger.info(
            "Using --prefix-cache-retention-interval %d in place of 0",
            cache_config.prefix_cache_retention_interval,
        )


def _fit_recurrent(config: VllmConfig, can_match_inside_block: bool) -> None:
    """Configure prefix caching for recurrent layers.

    vLLM can match a prefix inside a block only if the model has full-attention layers, recurrent
    layers and no other kind.
    """
    cache_config = config.cache_config
    cache_config.mamba_block_size = cache_config.block_size
    if can_match_inside_block:
        match_unit = math.gcd(_PREFIX_MATCH_UNIT, cache_config.block_size)
        if cache_config.prefix_match_unit is None and match_unit < cache_config.block_size:
            cache_config.prefix_match_unit = match_unit
        cache_config.enable_mamba_shared_prefix_checkpoint = True
