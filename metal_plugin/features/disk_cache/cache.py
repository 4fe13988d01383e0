"""The disk cache of one pool, from its allocation until it is freed."""

from collections.abc import Iterable, Mapping
from uuid import uuid4

from vllm.v1.request import Request

from metal_plugin.cache.pool import KVPool
from metal_plugin.disk_store import DiskStore
from metal_plugin.features.disk_cache.prefixes import Prefixes
from metal_plugin.features.disk_cache.restoring import Restorer
from metal_plugin.features.disk_cache.saving import Saver
from metal_plugin.features.disk_cache.writer import Writer


class DiskCache:
    """Keeps the restorer, the saver and the writer in step with each other."""

    def __init__(self, prefixes: Prefixes, store: DiskStore, pool: KVPool) -> None:
        self._prefixes, self._store = prefixes, store
        self.writer = Writer(store, pool)
        self.saver = Saver(prefixes, store, self.writer)
        self.restorer = Restorer(prefixes, store, pool)

    def begin_step(self, new_block_ids: set[int], copies: Iterable[tuple[int, int]]) -> None:
        self.writer.advance()
        # A copy that no request gets takes a state away from a request that goes on changing it.
        moves = {source: copy for source, copy in copies if copy not in new_block_ids}
        if new_block_ids or moves:
            self.saver.release(new_block_ids.union(moves.values()), moves)

    def transfer(self, num_new_tokens: Mapping[Request, int]) -> int:
        """Restore and save for one step, and return the tokens that a restore has gained."""
        gain = self.restorer.restore_wanted(lambda block_ids: self.saver.release(block_ids, {}))
        for request, count in num_new_tokens.items():
            self.saver.observe(request, request.num_computed_tokens, count)
        return gain

    def clear(self) -> None:
        """Forget what the pool has, and delete the model's entries."""
        self.saver.forget_all()
        self.writer.cancel()
        clear_store(self._prefixes, self._store)

    def close(self, is_intact: bool) -> None:
        if is_intact:
            self.saver.flush()
        else:
            self.writer.cancel()
        self.writer.close()


def clear_store(prefixes: Prefixes, store: DiskStore) -> None:
    if not store.clear():  # The folder is read-only.
        prefixes.salt = uuid4().bytes
