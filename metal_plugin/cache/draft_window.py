"""The manager of a block drafter's window, for vLLM's KV cache manager.

vLLM's own manager for it matches only whole blocks. A hybrid model's blocks are large, so that
would cost every turn of a conversation up to a block of prefill. This one also matches inside a
block, as vLLM's managers of full attention and recurrent state do.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from vllm.utils.math_utils import cdiv, round_down
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheGroup, ManagerConfig
from vllm.v1.request import Request

from metal_plugin.cache.conversations import Conversations, Window

CacheHit = tuple[tuple[list[KVCacheBlock], ...], int]  # Each group's blocks, and their tokens.


class DraftWindowManager(DFlashSlidingWindowManager):
    supports_fine_grained_hash_lookup: ClassVar[bool] = True

    def __init__(self, kv_cache_group: KVCacheGroup, **options: Any) -> None:
        super().__init__(kv_cache_group, **options)
        # In a hybrid model, a window leaves the cache with the checkpoints that it ends at.
        reach = self.sliding_window_reach(self.manager_config)
        window = Window(self.kv_cache_group_id, self.block_size, reach)
        Conversations.of(self.block_pool).windows.append(window)

    @classmethod
    def find_longest_cache_hit(
        cls,
        block_hashes: Sequence[BlockHash],
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: BlockPool,
        block_size: int,
        manager_config: ManagerConfig,
        alignment_tokens: int,
        dcp_world_size: int = 1,
        num_request_tokens: int | None = None,
    ) -> CacheHit:
        """Return the longest hit that has every block which the request's first draft reads."""
        unit, limit = block_pool.hash_block_size, round_down(max_length, alignment_tokens)
        reach = cls.sliding_window_reach(manager_config)
        first_read = round_down(max((num_request_tokens or max_length) - reach, 0), block_size)
        length = min(first_read, limit)
        rows = [[block_pool.null_block] * len(kv_cache_group_ids)] * cdiv(length, block_size)
        while length < limit and not length % block_size:
            # A block is cached under the hash of its end, or of a prompt's end inside it.
            ends = range(min(length + block_size, len(block_hashes) * unit), length, -unit)
            for end in ends:
                block_hash = block_hashes[end // unit - 1]
                if blocks := block_pool.get_cached_block(block_hash, kv_cache_group_ids):
                    rows, length = [*rows, blocks], min(end, limit)
                    break
            else:
                break
        length = round_down(length, alignment_tokens)
        rows = rows[: cdiv(length, block_size)]
        return tuple([row[i] for row in rows] for i in range(len(kv_cache_group_ids))), length

    def add_local_computed_blocks(
        self,
        request_id: str,
        new_computed_blocks: Sequence[KVCacheBlock],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        # vLLM copies the block in which a local hit ends, which it cannot do with the null block.
        ends_in_null = new_computed_blocks and new_computed_blocks[-1].is_null
        partial = num_local_computed_tokens % self.block_size if ends_in_null else 0
        super().add_local_computed_blocks(
            request_id,
            new_computed_blocks,
            num_local_computed_tokens - partial,
            num_external_computed_tokens + partial,
        )

    def remove_skipped_blocks(
        self, request_id: str, processed_computed_tokens: int, num_prompt_tokens: int | None = None
    ) -> None:
        """Also free what a prefill has written below the window of its first draft."""
        reach = self.sliding_window_reach(self.manager_config)
        ahead = min(processed_computed_tokens + reach, num_prompt_tokens or 0)
        super().remove_skipped_blocks(
            request_id, max(processed_computed_tokens, ahead), num_prompt_tokens
        )

    @classmethod
    def reachable_block_mask(
        cls,
        start_block: int,
        end_block: int,
        alignment_tokens: int | None,
        block_size: int,
        manager_config: ManagerConfig,
        retention_interval: int | None = None,
        reachable_boundaries: Sequence[int] = (),
        **options: Any,
    ) -> list[bool] | None:
        """Cache the windows that end with the prompt or a shared prefix, and all of the reply."""
        if retention_interval is None or not reachable_boundaries:
            return None
        reach, prompt_len = cls.sliding_window_reach(manager_config), max(reachable_boundaries)
        return [
            start + block_size > prompt_len
            or any(end - reach < start + block_size and start < end for end in reachable_boundaries)
            for start in range(start_block * block_size, end_block * block_size, block_size)
        ]

    def cache_blocks(
        self,
        request: Request,
        num_tokens: int,
        retention_interval: int | None = None,
        *,
        replay_boundaries: Sequence[int],
    ) -> None:
        super().cache_blocks(
            request, num_tokens, retention_interval, replay_boundaries=replay_boundaries
        )
        unit, blocks = self.cache_hit_alignment_tokens, self.req_to_blocks[request.request_id]
        ends = {
            round_down(end, unit) for end in (*replay_boundaries, request.shared_prefix_boundary)
        }
        # A longer entry replaces a block's shorter ones, so the longest goes first.
        for end in sorted({round_down(end, unit) for end in ends}, reverse=True):
            if end % self.block_size and end <= num_tokens:
                block, group_id = blocks[end // self.block_size], self.kv_cache_group_id
                self.block_pool.cache_partial_block(request, block, end, group_id, self.block_size)
