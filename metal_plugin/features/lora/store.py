"""The adapters that the engine has been given: their checked copies, and those in memory."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import snapshot_download
from vllm.config import VllmConfig
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest

from metal_plugin.errors import BAD_ADAPTER, RequestFailed
from metal_plugin.features.lora.copies import copies_folder, copy_path, read_copy, write_copy
from metal_plugin.features.lora.formats import CONFIG, FILES
from metal_plugin.features.lora.validation import AdapterValidator
from metal_plugin.features.lora.weights import Adapter
from metal_plugin.log import logger


class AdapterStore:
    """Has the job of vLLM's LRUCacheWorkerLoRAManager."""

    def __init__(self, validator: AdapterValidator, vllm_config: VllmConfig) -> None:
        self.validator, self._vllm_config = validator, vllm_config
        self._folder = copies_folder(vllm_config)
        self.copies: dict[int, Path] = {}  # The checked copy of each loaded adapter, by its id.
        self._pinned: set[int] = set()
        self.in_memory: dict[Path, Adapter] = {}  # The least recently used comes first.

    def add(self, request: LoRARequest) -> None:
        """Read and check the user's adapter, and write a copy. Raises `ValueError` if it is bad."""
        file = copy_path(self._folder, request)
        is_loaded = self.copies.get(request.lora_int_id) == file and file.exists()
        if is_loaded and not request.load_inplace:
            return
        folder = self._fetch(request)
        try:
            write_copy(file, self.validator.read(folder))
        except Exception as error:  # A config's fields can be wrong in any way.
            cause = error if isinstance(error, ValueError) else repr(error)
            raise ValueError(f"{BAD_ADAPTER} {request.lora_name} from {folder}: {cause}") from error
        self.copies[request.lora_int_id] = file
        self.in_memory.pop(file, None)
        logger.info("Loaded the adapter %s from %s", request.lora_name, folder)

    def remove(self, lora_id: int) -> bool:
        """Unload an adapter. Its copy stays on disk, since requests may still wait for it."""
        self._pinned.discard(lora_id)
        if file := self.copies.pop(lora_id, None):
            self.in_memory.pop(file, None)
        return file is not None

    def pin(self, lora_id: int) -> None:
        """Keep an adapter from being evicted."""
        lora_config, pinned = self._vllm_config.lora_config, self._pinned | {lora_id}
        if lora_id not in self.copies:
            raise ValueError(f"No adapter has the id {lora_id}. Load it before pinning it.")
        if (needed := len(pinned) + lora_config.max_loras) > lora_config.max_cpu_loras:
            raise ValueError(
                f"Pinning it would leave no room for a step's own. Pass --max-cpu-loras {needed}."
            )
        self._pinned = pinned

    def get(self, request: LoRARequest) -> Adapter:
        """Return a request's adapter, from memory or else from its copy, and mark it as used."""
        file = copy_path(self._folder, request)
        try:
            adapter = self.in_memory.pop(file, None) or read_copy(file)
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            raise RequestFailed(
                f"The engine's copy of the adapter {request.lora_name} was deleted or damaged. "
                "Load the adapter again, with load_inplace."
            ) from error
        self.in_memory[file] = adapter
        return adapter

    def evict(self, in_use: Iterable[Adapter]) -> None:
        """Drop idle adapters from memory, the oldest first, until --max-cpu-loras are left."""
        if (excess := len(self.in_memory) - self._vllm_config.lora_config.max_cpu_loras) <= 0:
            return
        pinned, used = set(map(self.copies.get, self._pinned)), set(in_use)
        idle = [
            f for f, adapter in self.in_memory.items() if f not in pinned and adapter not in used
        ]
        for file in idle[:excess]:
            del self.in_memory[file]

    def release_memory(self) -> None:
        """Drop every adapter from memory. Each is read from its copy when a request needs it."""
        self.in_memory.clear()

    def delete_copies(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _fetch(self, request: LoRARequest) -> Path:
        """Return the folder of the user's adapter, and download it if the path is a Hub id."""
        # vLLM's server answers 404 when an error starts with this wording.
        missing = str(LoRAAdapterNotFoundError(request.lora_name, request.lora_path))
        folder = Path(request.lora_path).expanduser()
        if not folder.is_absolute() and not folder.exists():
            options = {
                "cache_dir": self._vllm_config.load_config.download_dir,
                "token": self._vllm_config.model_config.hf_token,
            }
            try:
                folder = Path(snapshot_download(request.lora_path, allow_patterns=FILES, **options))
            except Exception as error:  # The hub's client has many types.
                raise ValueError(f"{missing}, here or on the hub: {error}") from error
        if not (folder / CONFIG).is_file():
            raise ValueError(f"{missing}. Name the folder that holds its {CONFIG}.")
        return folder
