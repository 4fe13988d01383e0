"""The disk cache in the front end, which checks its flags and names our connector to vLLM."""

import math
import os
from dataclasses import fields
from pathlib import Path

from vllm.config import KVTransferConfig, VllmConfig

from metal_plugin.disk_store import default_folder
from metal_plugin.disk_store.store import MIN_LIMIT
from metal_plugin.log import logger
from metal_plugin.options import DISK_BY_DEFAULT

_MODULE = "metal_plugin.features.disk_cache.connector"
# These are keys of kv_connector_extra_config. The user may give the first.
FOLDER, LIMIT = "root_dir", "bytes_to_use"
_EXAMPLE = f'{{"kv_connector_extra_config": {{"{FOLDER}": "FOLDER"}}}}'
# By default vLLM kills its engine at once, and the last checkpoints would not be written.
_SHUTDOWN_SECONDS = 15


def check_and_update_config(vllm_config: VllmConfig) -> None:
    cache_config, given = vllm_config.cache_config, vllm_config.kv_transfer_config
    if given is not None and given.kv_connector_module_path == _MODULE:
        return  # The engine checks its config a second time.
    folder, size = _folder(given), cache_config.kv_offloading_size
    if size is None:
        raise ValueError(
            "--kv-transfer-config only names the disk cache's folder. Add --kv-offloading-size GIB."
        )
    if not (math.isfinite(size) and size * 2**30 >= MIN_LIMIT):
        raise ValueError(f"--kv-offloading-size is in GiB, and must be 0.001 or more, not {size}.")
    if (cause := _conflict(vllm_config)) and vllm_config.additional_config.get(DISK_BY_DEFAULT):
        logger.info("Serving without the disk cache, which does not work with %s.", cause)
        cache_config.kv_offloading_size = vllm_config.kv_transfer_config = None
        return
    if cause:
        raise ValueError(
            f"metal-plugin does not support --kv-offloading-size with {cause}. Start without one "
            "of the two."
        )
    # A restore is complete before a request is admitted. So to the scheduler we only produce, and
    # it has no reason to hold freed blocks back, as it would for a consumer.
    vllm_config.kv_transfer_config = KVTransferConfig(
        kv_connector="DiskCacheConnector",
        kv_connector_module_path=_MODULE,
        kv_role="kv_producer",
        kv_connector_extra_config={FOLDER: str(folder), LIMIT: int(size * 2**30)},
    )
    cache_config.kv_offloading_size = None  # vLLM would go on to name a connector of its own.
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(_SHUTDOWN_SECONDS))


def _folder(given: KVTransferConfig | None) -> Path:
    """Return the cache's folder, and refuse whatever else --kv-transfer-config has."""
    if given is None:
        return default_folder()
    default, extra = KVTransferConfig(engine_id=given.engine_id), given.kv_connector_extra_config
    names = [field.name for field in fields(given) if field.name != "kv_connector_extra_config"]
    others = [name for name in names if getattr(given, name) != getattr(default, name)]
    if others := others + sorted(extra.keys() - {FOLDER}):
        raise ValueError(
            f"metal-plugin does not support --kv-transfer-config with {', '.join(others)}. It only "
            f"names the folder of --kv-offloading-size: '{_EXAMPLE}'."
        )
    name = extra.get(FOLDER, str(default_folder()))
    if not (isinstance(name, str) and name) or Path(name).expanduser().is_file():
        raise ValueError(f"{FOLDER} in --kv-transfer-config must name a folder, not {name!r}.")
    return Path(name).expanduser().absolute()


def _conflict(vllm_config: VllmConfig) -> str | None:
    """Return the first thing in the config that the disk cache cannot work with."""
    model, cache = vllm_config.model_config, vllm_config.cache_config
    parallel, algorithm = vllm_config.parallel_config, cache.prefix_caching_hash_algo
    backend = cache.kv_offloading_backend
    refused = {
        "a pooling model": model.runner_type == "pooling",
        "a speech model": model.is_encoder_decoder,
        "--tensor-parallel-size": parallel.tensor_parallel_size > 1,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--distributed-executor-backend": parallel.distributed_executor_backend != "uni",
        f"--kv-offloading-backend {backend}": backend != "native",
        "--no-enable-prefix-caching": not cache.enable_prefix_caching,
        f"--prefix-caching-hash-algo {algorithm}, whose hashes can collide and change with each "
        "start": not algorithm.startswith("sha256"),
    }
    return next(filter(refused.get, refused), None)
