"""What the disk cache writes on a real model's shapes, under the real scheduler with no weights."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.disk_store import Counters
from metal_plugin.features.disk_cache import feature
from metal_plugin.features.disk_cache.writer import Writer
from metal_plugin.models.checkpoint import SafetensorsCheckpoint
from tests.support.dry import dry_device, dry_drafting_engine, dry_engine
from tests.support.real_shapes import DFLASH2, MODELS
from tests.support.scheduling import Server

ENGINE = {"kv_offloading_size": 1000, "max_model_len": 131072, "max_num_batched_tokens": 2048}


class KeysOnly:
    """A store that remembers which entries it has, and not their bytes."""

    counters = Counters()

    def __init__(self, *arguments):
        self.keys, self.writes = set(), []
        self.touch = self.close = lambda *_: None

    def contains(self, keys):
        return [key in self.keys for key in keys]

    def read_into(self, key, buffers):
        return key in self.keys

    def add(self, writes):
        self.writes += writes
        self.keys.update(write.key for write in writes)


class CachingServer(Server):
    def __init__(self, running, **options):
        super().__init__(running.core, 1_000_000, **options)
        self._runner, self._feature = running.runner, running.runner.kv_transfer
        self.scheduler.connector.set_xfer_handshake_metadata({0: self._feature})
        self.store, schedule = self._feature._store, self.scheduler.schedule
        pool, layers = running.runner.loaded.pool, running.runner.loaded.layers
        pool.host_blocks = lambda places, **_: [[] for _ in places]
        pool.storage.copy = lambda pairs: None

        def scheduling():
            step = schedule()
            self._runner._update_blocks(step, pool)
            return step

        self.scheduler.schedule = scheduling
        self.block_bytes = [0] * len(pool.block_sizes)
        for layer, group in zip(layers, pool.groups, strict=True):
            is_attention = isinstance(layer, AttentionLayer)
            self.block_bytes[group] += (
                layer.layout.token_bytes * pool.block_sizes[group]
                if is_attention
                else layer.layout.offsets[-1]
            )
        target = [x for x in running.model.layers if isinstance(x, AttentionLayer)]
        self.token_bytes = sum(layer.layout.token_bytes for layer in target)

    @property
    def written_bytes(self):
        return sum(self.block_bytes[write.group] for write in self.store.writes)

    def lose_pool(self, is_killed):
        while self.scheduler.has_requests():
            self.step()
        self.settle()
        assert self.scheduler.reset_prefix_cache()
        self._feature.detach_pool(is_intact=not is_killed)
        self._runner._attach_pool(self._runner.loaded.pool)


@contextmanager
def caching_server(name, drafts=False, **options):
    config = MODELS[name][0]
    with ExitStack() as stack:
        stack.enter_context(dry_device())
        stack.enter_context(mock.patch.object(SafetensorsCheckpoint, "check"))
        stack.enter_context(mock.patch.object(feature, "DiskStore", KeysOnly))
        for method in ("_start", "_write_now"):
            stack.enter_context(mock.patch.object(Writer, method, lambda w, x: w._store.add(x)))
        engine = dry_engine(config, **ENGINE)
        if drafts:
            engine = dry_drafting_engine(config, DFLASH2[name], "dflash", 7, **ENGINE)
        yield CachingServer(stack.enter_context(engine), **options)


def agent_session(server, first, message, reply, turns=50, keeps_replies=True):
    """Return the bytes written up to a clean stop, over those of the session's keys and values."""
    before, tokens = server.written_bytes, server.text(first)
    server.converse([tokens], turns, message, reply, keeps_replies=keeps_replies)
    server.lose_pool(is_killed=False)
    return (server.written_bytes - before) / (len(tokens) * server.token_bytes)
