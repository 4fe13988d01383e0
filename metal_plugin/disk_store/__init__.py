"""The disk cache's folder: checksummed entries within a size, which several servers can share.

This package imports neither vLLM, torch nor MLX.
"""

from metal_plugin.disk_store.folder import default_folder
from metal_plugin.disk_store.store import Counters, DiskStore

__all__ = ["Counters", "DiskStore", "default_folder"]
