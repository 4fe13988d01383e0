"""Says which blocks vLLM needs in order to resume a request at a position, and names them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from vllm.utils.math_utils import cdiv, round_down, round_up
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import (
    DFlashSlidingWindowManager,
    FullAttentionManager,
    MambaManager,
)
from vllm.v1.request import Request


class Part(NamedTuple):
    """One KV cache group's block of a prefix, which is one entry on the disk."""

    group: int
    end: int  # The position that the block has reached, which may lie inside it.


class Prefixes:
    """Full attention needs every block before a position. The others need a *checkpoint* there.

    A checkpoint has each recurrent state, each window's blocks, and the blocks of full attention
    in which the position falls.
    """

    def __init__(self, kv_cache_manager: KVCacheManager) -> None:
        self.manager, self.block_pool = kv_cache_manager, kv_cache_manager.block_pool
        self._managers = kv_cache_manager.coordinator.single_type_managers
        self.block_sizes = [manager.block_size for manager in self._managers]
        self.alignment: int = self._managers[0].cache_hit_alignment_tokens
        self.full_groups = self._groups_of(FullAttentionManager)
        self.state_groups = self._groups_of(MambaManager)
        self.draft_groups = self._groups_of(DFlashSlidingWindowManager)
        self.has_checkpoints = len(self.full_groups) < len(self._managers)
        self.salt = b""  # Changing this hides all earlier entries.

    def hashed_length(self, request: Request) -> int:
        return int(len(request.block_hashes) * self.block_pool.hash_block_size)

    def block_hash(self, request: Request, end: int) -> BlockHash:
        return request.block_hashes[end // self.block_pool.hash_block_size - 1]

    def key(self, request: Request, part: Part) -> bytes:
        return b"%b%d%b" % (self.block_hash(request, part.end), part.group, self.salt)

    def cached_block(self, request: Request, part: Part) -> KVCacheBlock | None:
        """Return the part's block in the pool's prefix cache, if it is there."""
        blocks = self.block_pool.get_cached_block(self.block_hash(request, part.end), [part.group])
        return blocks[0] if blocks else None

    def full_blocks(self, start: int, stop: int) -> list[Part]:
        """Return the blocks of full attention that end after `start`, and no later than `stop`."""
        sizes = {group: self.block_sizes[group] for group in self.full_groups}
        parts = [
            Part(group, end)
            for group, size in sizes.items()
            for end in range(round_down(start, size) + size, stop + 1, size)
        ]
        return sorted(parts, key=lambda part: part.end)

    def checkpoint(self, position: int, num_tokens: int | None = None) -> list[Part]:
        """Return the checkpoint for a request of `num_tokens`, or by default for any request."""
        parts = []
        for group, (manager, size) in enumerate(zip(self._managers, self.block_sizes, strict=True)):
            # A block drafter reads only the window before the request's end.
            reader = num_tokens if num_tokens and group in self.draft_groups else position
            is_full = group in self.full_groups
            first = position if is_full else manager.get_num_skipped_tokens(reader)
            indices = range(first // size, cdiv(position, size))
            parts += [Part(group, min((index + 1) * size, position)) for index in indices]
        return parts

    def all_parts(self, length: int) -> Iterable[Part]:
        """Yield every part that a prefix of up to `length` tokens can have."""
        for group, size in enumerate(self.block_sizes):
            step = min(size, self.alignment)
            yield from (Part(group, end) for end in range(step, length + 1, step))

    def longest(self, request: Request, floor: int, has: Callable[[Part], bool]) -> list[Part]:
        """Return the parts of the longest prefix that `has` all of them, if it passes `floor`."""
        hashed = self.hashed_length(request)
        limit = min(request.get_max_cache_hit_length(), hashed)
        if gap := next((part for part in self.full_blocks(0, limit) if not has(part)), None):
            limit = gap.end - 1

        def source(part: Part) -> Part | None:
            # A whole block of keys and values also serves any position inside it.
            whole = part._replace(end=round_up(part.end, self.block_sizes[part.group]))
            if part.group not in self.state_groups and whole.end <= hashed and has(whole):
                return whole
            return part if has(part) else None

        for position in range(round_down(limit, self.alignment), floor, -self.alignment):
            parts = self.checkpoint(position, request.num_tokens)
            if all(map(source, parts)):
                return [*self.full_blocks(0, position), *filter(None, map(source, parts))]
        return []

    def _groups_of(self, kind: type) -> list[int]:
        return [group for group, manager in enumerate(self._managers) if isinstance(manager, kind)]
