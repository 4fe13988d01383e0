"""The cache settings that depend on a model's layers, which are known only once it is loaded."""

import math
from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheGroup

from metal_plugin.cache.layers import AttentionLayer, Layer, StateLayer
from metal_plugin.log import logger

CHECKPOINT_TOKENS = 4096  # about this far apart, a sliding window stays cached
_MATCH_UNIT = 64


def fit_block_size(layers: Sequence[Layer], config: VllmConfig) -> None:
    cache = config.cache_config
    states = [layer for layer in layers if isinstance(layer, StateLayer)]
    attention = [layer for layer in layers if isinstance(layer, AttentionLayer)]
    if states and attention:
        # All pages are of one size, so an attention page must be able to hold a state.
        state_bytes = max(layer.layout.offsets[-1] for layer in states)
        page_bytes = cache.block_size * max(layer.layout.token_bytes for layer in attention)
        cache.block_size *= math.ceil(state_bytes / page_bytes)
        logger.info("Blocks hold %d tokens, to be as large as a recurrent state", cache.block_size)


def fit_prefix_caching(groups: Sequence[KVCacheGroup], config: VllmConfig) -> None:
    cache = config.cache_config
    if not cache.enable_prefix_caching:
        return
    managers = {group.manager_cls for group in groups}
    states, windows = MambaManager in managers, SlidingWindowManager in managers
    if states:
        _fit_recurrent(config, fine=managers == {MambaManager, FullAttentionManager})
    # vLLM's default of 0 keeps only a prompt's last checkpoint, so a prompt that
    # shares all but its end with an earlier one would hit nothing.
    if (states or windows) and cache.prefix_cache_retention_interval == 0:
        unit = math.lcm(*(group.block_size for group in groups))
        # A state exists only where a step ended, which at a longer interval it may never do.
        count = 1 if states else max(1, CHECKPOINT_TOKENS // unit)
        cache.prefix_cache_retention_interval = unit * count
        logger.info(
            "Using --prefix-cache-retention-interval %d in place of 0",
            cache.prefix_cache_retention_interval,
        )


def _fit_recurrent(config: VllmConfig, fine: bool) -> None:
    cache = config.cache_config
    cache.mamba_block_size = cache.block_size
    # vLLM matches inside a block only where full attention and recurrent layers are all there is.
    if fine:
        unit = math.gcd(_MATCH_UNIT, cache.block_size)
        if cache.prefix_match_unit is None and unit < cache.block_size:
            cache.prefix_match_unit = unit
        cache.enable_mamba_shared_prefix_checkpoint = True
