"""The manager of recurrent states, for vLLM's KV cache manager.

It allocates as vLLM's does, and tells `Conversations` which checkpoints a request leaves and how
many blocks the next allocation will take.
"""

from collections.abc import Sequence
from typing import Any

from vllm.utils.math_utils import cdiv, round_down
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheGroup
from vllm.v1.request import Request

from metal_plugin.cache.conversations import Conversations


class StateManager(MambaManager):
    def __init__(self, kv_cache_group: KVCacheGroup, block_pool: BlockPool, **options: Any) -> None:
        super().__init__(kv_cache_group, block_pool, **options)
        self._conversations = Conversations.of(block_pool)
        # All recurrent groups have the same checkpoints, so the first one reports for them all.
        self._reports = self.enable_caching and not self._conversations.state_groups
        self._conversations.state_groups.append(self.kv_cache_group_id)
        self._hits: dict[str, int] = {}  # Where each request that is starting resumes.

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Sequence[KVCacheBlock],
        total_computed_tokens: int,
        num_local_computed_tokens: int,
        num_tokens_main_model: int,
        apply_admission_cap: bool = False,
        prefill_end: int = 0,
    ) -> int:
        """Also make room for all groups, since vLLM asks this just before any of them allocates."""
        num_blocks = super().get_num_blocks_to_allocate(
            request_id,
            num_tokens,
            new_computed_blocks,
            total_computed_tokens,
            num_local_computed_tokens,
            num_tokens_main_model,
            apply_admission_cap,
            prefill_end,
        )
        can_allocate = num_blocks <= self.block_pool.get_num_free_blocks()
        if self._reports and can_allocate and not apply_admission_cap:
            conversations, size = self._conversations, self.block_size
            hit = new_computed_blocks[-1] if new_computed_blocks else None
            # A free block that is hit is in vLLM's count. A hit inside a block copies that block.
            num_states = num_blocks - (hit is not None and not hit.ref_cnt)
            start = num_local_computed_tokens - (size - 1 if hit else 0)

            def num_pages(block_size: int) -> int:
                return cdiv(num_tokens, block_size) - cdiv(start, block_size)

            total = num_states * len(conversations.state_groups) + num_pages(size)
            for _, block_size, reach in conversations.windows:
                total += min(num_pages(block_size), cdiv(reach, block_size) + 1)
            if total > 0:
                conversations.make_room(total, size, hit)
        return num_blocks

    def add_local_computed_blocks(
        self,
        request_id: str,
        new_computed_blocks: Sequence[KVCacheBlock],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        super().add_local_computed_blocks(
            request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens
        )
        self._hits[request_id] = num_local_computed_tokens + num_external_computed_tokens

    def cache_blocks(
        self,
        request: Request,
        num_tokens: int,
        retention_interval: int | None = None,
        *,
        replay_boundaries: Sequence[int],
    ) -> None:
        request_id = request.request_id
        # vLLM's shortest interval is a multiple of every group's block size. Where that is several
        # of ours, all of a prefill's steps may end between its multiples.
        can_hit_every_block = not self.block_size % self.cache_hit_alignment_tokens
        if retention_interval == self.scheduler_block_size and can_hit_every_block:
            retention_interval = self.block_size
        first_new = max(self.num_cached_block.get(request_id, 0) - 1, 0)
        super().cache_blocks(
            request, num_tokens, retention_interval, replay_boundaries=replay_boundaries
        )
        if self._reports:
            conversation = self._conversations.running(request_id) or self._conversations.start(
                request,
                prompt_end=round_down(min(replay_boundaries), self.cache_hit_alignment_tokens),
                hit=self._hits.get(request_id, 0),
            )
            new_blocks = self.req_to_blocks[request_id][first_new:]
            self._conversations.add_checkpoints(conversation, new_blocks)

    def cache_blocks_on_free(self, request: Request) -> None:
        super().cache_blocks_on_free(request)
        if self._reports and (conversation := self._conversations.running(request.request_id)):
            blocks = self.req_to_blocks[request.request_id]
            self._conversations.add_checkpoints(conversation, blocks)
            self._conversations.end(request.request_id)

    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        self._hits.pop(request_id, None)
        return super().pop_blocks_for_free(request_id)

    def reset_prefix_cache(self) -> None:
        super().reset_prefix_cache()
        self._conversations.clear()
