"""Finds where vLLM expects a recurrent state to be saved in the middle of a prompt's last chunk.

That state lets the next turn of a conversation hit the prefix cache. Without saving it, the
scheduler would have to end a step there, and another at the block's end before it.
"""

from collections.abc import Callable

from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig

# Given the position after a chunk of a prompt and the chunk's length, this returns after how many
# of the chunk's tokens the checkpoint lies, or 0 if it has none.
CheckpointRule = Callable[[int, int], int]


def checkpoint_rule(config: KVCacheConfig, vllm_config: VllmConfig) -> CheckpointRule | None:
    """Return vLLM's own rule for this pool, or None if none of its layers saves checkpoints."""
    block_sizes = [
        group.block_size
        for group in config.kv_cache_groups
        if isinstance(params := group.manager_config.params, MambaManager.Params)
        and params.num_prefill_checkpoint_blocks
    ]
    if not block_sizes:
        return None

    def rule(seq_len: int, query_len: int) -> int:
        (offset,), _ = compute_mamba_prefill_checkpoints(
            [seq_len],
            [query_len],
            hash_block_size=config.hash_block_size,
            mamba_block_size=block_sizes[0],
            checkpoint_alignment=1,
            cache_hit_alignment_tokens=config.cache_hit_alignment_tokens,
            num_hash_lookahead_tokens=vllm_config.num_hash_lookahead_tokens,
        )
        return offset

    return rule
