"""Reads a waiting request's prefix from the disk into the pool's own prefix cache.

The scheduler then finds an ordinary hit, and shares or copies its blocks as it would any others.
No block is held from one step to the next, so nothing is left to undo on an abort or a sleep.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import mlx.core as mx
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from metal_plugin.cache.pool import KVPool
from metal_plugin.disk_store import DiskStore
from metal_plugin.features.disk_cache.prefixes import Part, Prefixes
from metal_plugin.kernels.host import buffers

_READERS = 4


class _Answer(NamedTuple):
    """The disk can add nothing to a request until the pool passes one of these bounds."""

    min_tokens: int  # The request has this many in the prefix cache.
    max_free_blocks: int


class Restorer:
    def __init__(self, prefixes: Prefixes, store: DiskStore, pool: KVPool) -> None:
        self._prefixes, self._store, self._pool = prefixes, store, pool
        self._block_pool = prefixes.block_pool
        self._wanted: Request | None = None
        # The scheduler asks about a request in every step until it admits it.
        self._answers: dict[str, _Answer] = {}

    def wants(self, request: Request, num_cached_tokens: int) -> bool:
        """Return whether the request should wait a step, in which one prefix is restored."""
        if self._wanted:  # Nothing holds that prefix's blocks, so later requests would take them.
            return True
        free, answer = self._block_pool.get_num_free_blocks(), self._answers.get(request.request_id)
        if answer and num_cached_tokens >= answer.min_tokens and free <= answer.max_free_blocks:
            return False
        cached, missing = self._plan(request, set())
        needed = _num_blocks_needed(cached, missing)
        if missing and needed <= free:
            self._wanted = request
            return True
        max_free = needed - 1 if missing else self._block_pool.num_gpu_blocks
        self._answers[request.request_id] = _Answer(num_cached_tokens, max_free)
        return False

    def forget(self, req_id: str) -> None:
        self._answers.pop(req_id, None)

    def restore_wanted(self, before_writing: Callable[[set[int]], None]) -> int:
        """Return how many tokens the request has gained. `before_writing` takes block ids."""
        request, self._wanted = self._wanted, None
        if request is None:
            return 0
        count, failed = self._prefixes.manager.get_num_cached_tokens, set[Part]()
        before = count(request)
        # If entries fail, a shorter prefix may do without them.
        while True:
            cached, missing = self._plan(request, failed)
            if _num_blocks_needed(cached, missing) > self._block_pool.get_num_free_blocks():
                return 0  # A request that reads no cache has taken the room. `wants` asks again.
            if not (missing and (bad := self._restore(request, cached, missing, before_writing))):
                break
            failed |= bad
        after = count(request)
        # The scheduler's count leaves out a hit's last partial block.
        whole = after - after % self._prefixes.manager.coordinator.scheduler_block_size
        self._answers[request.request_id] = _Answer(whole, self._block_pool.num_gpu_blocks)
        return max(after - before, 0)

    def _plan(
        self, request: Request, failed: set[Part]
    ) -> tuple[dict[Part, KVCacheBlock], list[Part]]:
        """Return the parts of the longest prefix that the pool has, and those on the disk."""
        prefixes = self._prefixes
        find = functools.cache(functools.partial(prefixes.cached_block, request))

        @functools.cache
        def has(part: Part) -> bool:
            if find(part):
                return True
            return part not in failed and self._store.contains([prefixes.key(request, part)])[0]

        parts = prefixes.longest(request, prefixes.manager.get_num_cached_tokens(request), has)
        cached = {part: block for part in parts if (block := find(part))}
        return cached, [part for part in parts if part not in cached]

    def _restore(
        self,
        request: Request,
        cached: dict[Part, KVCacheBlock],
        missing: list[Part],
        before_writing: Callable[[set[int]], None],
    ) -> set[Part]:
        """Read what the pool lacks, and return the parts that failed."""
        block_pool, failed = self._block_pool, set[Part]()
        block_pool.touch(list(cached.values()))
        new = dict(zip(missing, block_pool.get_new_blocks(len(missing)), strict=True))
        before_writing({block.block_id for block in new.values()})
        results = self._read(request, new)
        for (part, block), is_read in zip(new.items(), results, strict=True):
            if is_read:
                size = self._prefixes.block_sizes[part.group]
                block_pool.cache_partial_block(request, block, part.end, part.group, size)
            else:
                failed.add(part)
        held = cached | new
        block_pool.free_blocks(held[part] for part in sorted(held, key=lambda part: -part.end))
        return failed

    def _read(self, request: Request, blocks: dict[Part, KVCacheBlock]) -> list[bool]:
        # A step in flight may still use a block that the scheduler has freed. Later steps are
        # submitted after these reads have returned, and so see their bytes.
        mx.eval(self._pool.storage.submit())
        places = [(part.group, block.block_id) for part, block in blocks.items()]
        keys = [self._prefixes.key(request, part) for part in blocks]
        views = map(buffers, self._pool.host_blocks(places, for_writing=True))
        with ThreadPoolExecutor(_READERS, "disk-cache-reader") as threads:
            return list(threads.map(self._store.read_into, keys, views))


def _num_blocks_needed(cached: dict[Part, KVCacheBlock], missing: list[Part]) -> int:
    """Return how many of the pool's free blocks a prefix takes."""
    return len(missing) + sum(block.ref_cnt == 0 for block in cached.values())
