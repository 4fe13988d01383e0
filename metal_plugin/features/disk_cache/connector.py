"""The disk cache as vLLM's scheduler sees it. It passes each call on to the worker's feature."""

from collections.abc import Mapping

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from metal_plugin.features.disk_cache.feature import DiskCacheFeature
from metal_plugin.features.disk_cache.metrics import DiskCacheMetrics, DiskCacheStats


class DiskCacheConnector(KVConnectorBase_V1, SupportsHMA):
    requires_kv_delivery = False  # A block that is not saved is only a later miss.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        self._manager = kv_cache_manager

    def set_xfer_handshake_metadata(self, metadata: Mapping[int, DiskCacheFeature]) -> None:
        """Take the worker's feature itself, which an executor in one process does not copy."""
        self._feature = metadata[0]
        self._feature.connect(self._manager)

    def on_new_request(self, request: Request) -> None:
        self._feature.add_request(request)

    def may_load_async(self, request: Request) -> bool:
        return False

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """Answer None for "ask again" until the prefix is in the pool, where it is a local hit."""
        return None if self._feature.should_wait(request, num_computed_tokens) else 0, False

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._feature.admit(request)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> KVConnectorMetadata:
        return KVConnectorMetadata()

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, None]:
        self._feature.end_request(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._feature.is_busy

    def reset_cache(self) -> bool:
        self._feature.clear()
        return True

    def get_kv_connector_stats(self) -> DiskCacheStats:
        return DiskCacheStats(self._feature.take_stats())

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> DiskCacheStats:
        return DiskCacheStats(data or {})

    build_prom_metrics = DiskCacheMetrics

    def _unused(self, *arguments: object, **options: object) -> None:
        """These calls are for a connector in vLLM's own model runner."""
        raise NotImplementedError

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _unused
