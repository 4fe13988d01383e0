"""The disk cache's figures, on their way from the engine to its log and to /metrics."""

from collections.abc import Mapping

from prometheus_client import Counter, Gauge
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

SIZE = "size_bytes"
COUNTERS = {
    "hits": "Requests whose prefix came from the disk cache",
    "hit_tokens": "Prompt tokens that came from the disk cache",
    "read_bytes": "Bytes read from the disk cache",
    "written_bytes": "Bytes written to the disk cache",
    "failed_reads": "Entries of the disk cache that were damaged or gone",
    "dropped_writes": "Entries for which the disk cache had no room",
    "evictions": "Entries that the disk cache removed to make room",
}


class DiskCacheStats(KVConnectorStats):
    """Its `data` has how much each counter has grown, and the folder's size."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "DiskCacheStats":
        sums = {name: self.data.get(name, 0) + other.data.get(name, 0) for name in COUNTERS}
        return DiskCacheStats(self.data | other.data | sums)

    def reduce(self) -> dict[str, int]:
        return {f"disk_cache_{name}": value for name, value in self.data.items() if value}


class DiskCacheMetrics(KVConnectorPromMetrics):
    def __init__(
        self,
        vllm_config: VllmConfig,
        metric_types: Mapping[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        (labels,) = per_engine_labelvalues.values()  # Several replicas are refused.
        self._counters = {
            name: metric_types[Counter](f"vllm:disk_cache_{name}", text, labelnames).labels(*labels)
            for name, text in COUNTERS.items()
        }
        text = "Bytes in the disk cache's folder, over all models"
        self._size = metric_types[Gauge](f"vllm:disk_cache_{SIZE}", text, labelnames).labels(
            *labels
        )

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, counter in self._counters.items():
            counter.inc(transfer_stats_data[name])
        self._size.set(transfer_stats_data[SIZE])
