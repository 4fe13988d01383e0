"""The life cycle of the disk cache.

The scheduler and the lone worker share a process and a thread, so this one object serves both.

1. `load` digests the weights. With each new pool, `attach_pool` opens their part of the folder.
2. The scheduler asks `connector.py` about each waiting request. If the disk has more of its prefix
   than the pool, the request waits a step, in which `restoring.py` reads that prefix.
3. In every step, `saving.py` picks blocks and checkpoints, and `writer.py` writes earlier ones.
4. Before the pool is freed, `detach_pool` writes the latest checkpoints of each conversation.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from uuid import uuid4

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from metal_plugin.cache.layers import Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.disk_store import DiskStore
from metal_plugin.features.disk_cache import config, identity, metrics
from metal_plugin.features.disk_cache.cache import DiskCache, clear_store
from metal_plugin.features.disk_cache.prefixes import Prefixes
from metal_plugin.features.disk_cache.signals import leave_interrupts_to_parent, uninterrupted
from metal_plugin.features.interface import Feature, KVTransfer, LoRAManager
from metal_plugin.log import logger
from metal_plugin.memory.device import Device
from metal_plugin.models.checkpoint import Checkpoint, fetch_checkpoint
from metal_plugin.models.families.mtp import MTP_SIDECARS
from metal_plugin.models.gguf.source import read_source
from metal_plugin.models.interface import Model
from metal_plugin.upstream import RequestOrigin


class DiskCacheFeature(Feature, KVTransfer):
    @staticmethod
    def is_enabled(vllm_config: VllmConfig) -> bool:
        is_sized = vllm_config.cache_config.kv_offloading_size is not None
        return is_sized or vllm_config.kv_transfer_config is not None

    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__(vllm_config)
        self.cache: DiskCache | None = None
        self._store: DiskStore | None = None
        self._prefixes: Prefixes | None = None
        self._attached: tuple[KVPool, list[Layer]] | None = None
        self._lora_manager: LoRAManager | None = None
        self._drafter: Checkpoint | None = None
        self._facts: identity.Facts = {}
        self._identity = b""
        # The requests that may use the disk, each with the digest of its adapter.
        self._requests: dict[str, tuple[Request, str]] = {}
        self._counts, self._reported = Counter[str](), dict[str, int]()

    def check_and_update_config(self) -> None:
        config.check_and_update_config(self.vllm_config)

    def validate_request(
        self, inputs: EngineInput, params: SamplingParams | PoolingParams, origin: RequestOrigin
    ) -> None:
        # With a connector, vLLM no longer warns that it ignores these.
        extra_args = params.extra_args if isinstance(params, SamplingParams) else None
        if extra_args and extra_args.get("kv_transfer_params"):
            raise VLLMValidationError(
                "The disk cache takes no `kv_transfer_params`. Leave them out.",
                parameter="kv_transfer_params",
            )

    # The worker calls these.

    def load(self, model: Model, checkpoint: Checkpoint, device: Device) -> None:
        self._facts = self._facts or identity.settings(self.vllm_config)
        self._facts["model"] = identity.checkpoint_digests(checkpoint)
        checkpoint.check()  # It raises if those files are no longer the ones that were loaded.
        self._facts.pop("drafter", None)
        self._num_model_layers = len(model.layers)

    def attach_pool(
        self, pool: KVPool, layers: list[Layer], lora_manager: LoRAManager | None
    ) -> None:
        self._attached, self._lora_manager, self.needs_pool = (pool, layers), lora_manager, False
        if len(layers) > self._num_model_layers and "drafter" not in self._facts:
            speculative = self.vllm_config.speculative_config
            self._drafter = self._drafter or fetch_checkpoint(
                self.vllm_config, speculative.draft_model_config, MTP_SIDECARS
            )
            digests = identity.checkpoint_digests(self._drafter)
            self._facts["drafter"] = (speculative.method, digests)
        self._open()

    def begin_step(self, new_block_ids: set[int], copies: Iterable[tuple[int, int]]) -> None:
        if self.cache:
            self.cache.begin_step(new_block_ids, copies)

    def transfer(self, num_scheduled_tokens: Mapping[str, int]) -> None:
        if self.cache is None:
            return
        scheduled = {}
        for req_id, count in num_scheduled_tokens.items():
            if req_id not in self._requests:
                continue
            request, digest = self._requests[req_id]
            if digest == self._adapter_digest(request):
                scheduled[request] = count
            else:  # The adapter was loaded again in place, so the request may run with either.
                self._isolate(request, self.cache)
        if gain := self.cache.transfer(scheduled):
            self._counts.update(hits=1, hit_tokens=gain)

    def detach_pool(self, is_intact: bool) -> None:
        cache, self.cache, self._attached = self.cache, None, None
        if cache:
            with uninterrupted():
                cache.close(is_intact)

    def shutdown(self) -> None:
        if self._store:
            self._store.close()

    # The scheduler's connector calls these.

    def connect(self, kv_cache_manager: KVCacheManager) -> None:
        if not kv_cache_manager.enable_caching:
            raise ValueError(
                "This model has no prefix cache, so start without --kv-offloading-size."
            )
        self._prefixes = Prefixes(kv_cache_manager)
        leave_interrupts_to_parent()
        self._open()

    def add_request(self, request: Request) -> None:
        if (digest := self._adapter_digest(request)) is None:
            return
        self._requests[request.request_id] = (request, digest)
        if digest:  # vLLM's hashes have only an adapter's name and path.
            _add_salt(request, digest)

    def should_wait(self, request: Request, num_cached_tokens: int) -> bool:
        """Return whether a waiting request should sit out this step, to have its prefix read."""
        if request.skip_reading_external_kv or request.request_id not in self._requests:
            return False
        if self.cache is None:  # The scheduler can get ahead of a worker that is waking.
            self.needs_pool = True
            return True
        return self.cache.restorer.wants(request, num_cached_tokens)

    def admit(self, request: Request) -> None:
        if self.cache:
            self.cache.restorer.forget(request.request_id)

    def end_request(self, request: Request) -> None:
        if self._requests.pop(request.request_id, None) and self.cache:
            self.cache.restorer.forget(request.request_id)
            self.cache.saver.end(request)

    def clear(self) -> None:
        if self.cache:
            self.cache.clear()
        elif self._prefixes and self._store:
            clear_store(self._prefixes, self._store)

    @property
    def is_busy(self) -> bool:
        """Whether there are writes to move on or figures to report, which both take steps."""
        return bool(self.cache and self.cache.writer.is_busy) or self._totals() != self._reported

    def take_stats(self) -> dict[str, int]:
        """Return how much each counter has grown since the last call, or nothing if none has."""
        before, self._reported = self._reported, self._totals()
        if before == self._reported:
            return {}
        growth = {name: self._reported[name] - before.get(name, 0) for name in metrics.COUNTERS}
        return self._reported | growth

    def _totals(self) -> dict[str, int]:
        counters = vars(self._store.counters) if self._store else {}
        totals = {name: self._counts[name] + counters.get(name, 0) for name in metrics.COUNTERS}
        return totals | {metrics.SIZE: counters.get("size", 0)}

    def _open(self) -> None:
        """Start caching, once there is both a pool and a scheduler."""
        if self._attached is None or self._prefixes is None:
            return
        (pool, layers), kv_cache_config = self._attached, self._prefixes.manager.kv_cache_config
        name = identity.encode(self._facts | identity.page_layout(pool, layers, kv_cache_config))
        if self._store is None or name != self._identity:  # Waking reads the weights again.
            if self._store:
                self._store.close()
                self._counts = Counter(self._totals())
            options = self.vllm_config.kv_transfer_config.kv_connector_extra_config
            folder, limit = Path(options[config.FOLDER]), options[config.LIMIT]
            source = read_source(Path(model := self.model_config.model))
            self._store = DiskStore(folder, limit, name, source.files[0] if source else model)
            self._identity = name
            logger.info("Disk cache: up to %.3g GiB in %s", limit / 2**30, folder)
        self.cache = DiskCache(self._prefixes, self._store, pool)

    def _isolate(self, request: Request, cache: DiskCache) -> None:
        """Keep a request's blocks from the disk, and from other requests, which would save them."""
        assert self._prefixes is not None
        manager, req_id = self._prefixes.manager, request.request_id
        cache.saver.disown(req_id)
        del self._requests[req_id]
        manager.evict_blocks({i for ids in manager.get_block_ids(req_id) for i in ids})
        _add_salt(request, uuid4().hex)

    def _adapter_digest(self, request: Request) -> str | None:
        """Return "" for a request with no adapter, and None if its adapter cannot be read."""
        if request.lora_request is None or self._lora_manager is None:
            return ""
        return identity.adapter_digest(self._lora_manager.adapter_file(request.lora_request))


def _add_salt(request: Request, salt: str) -> None:
    request.cache_salt = salt + (request.cache_salt or "")
    request.block_hashes.clear()
    request.update_block_hashes()
