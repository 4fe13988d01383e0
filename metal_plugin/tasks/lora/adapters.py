"""Which adapters are loaded, which of those are in memory, and which request has which."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from vllm.config import VllmConfig
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import SchedulerOutput

from metal_plugin.input_batch import InputBatch
from metal_plugin.log import logger
from metal_plugin.tasks.lora.copies import copies_folder, copy_path, read_copy, write_copy
from metal_plugin.tasks.lora.fitting import Fitter
from metal_plugin.tasks.lora.formats import CONFIG, FILES
from metal_plugin.tasks.lora.rows import BASE, Adapter, Joined, Rows


class Adapters:
    def __init__(self, fitter: Fitter, config: VllmConfig) -> None:
        self.fitter, self._config, self._folder = fitter, config, copies_folder(config)
        self.loaded: dict[int, Path] = {}  # the copy of each id
        self._pinned: set[int] = set()
        self._held: dict[Path, Adapter] = {}  # the least recently used first
        self._of_request: dict[str, Adapter] = {}
        self._joined = Joined([])

    def add(self, request: LoRARequest) -> None:
        file = copy_path(self._folder, request)
        is_loaded = self.loaded.get(request.lora_int_id) == file and file.exists()
        if is_loaded and not request.load_inplace:
            return
        folder = self._fetch(request)
        try:
            write_copy(file, self.fitter.read(folder))
        except Exception as error:  # A config's fields can be wrong in any way.
            cause = error if isinstance(error, ValueError) else repr(error)
            raise ValueError(
                f"Cannot load the adapter {request.lora_name} from {folder}: {cause}"
            ) from error
        self.loaded[request.lora_int_id] = file
        self._held.pop(file, None)
        logger.info("Loaded the adapter %s from %s", request.lora_name, folder)

    def remove(self, lora_id: int) -> bool:
        """Its copy stays, for requests that still wait."""
        self._pinned.discard(lora_id)
        if file := self.loaded.pop(lora_id, None):
            self._held.pop(file, None)
        return file is not None

    def pin(self, lora_id: int) -> None:
        limits, pinned = self._config.lora_config, self._pinned | {lora_id}
        if lora_id not in self.loaded:
            raise ValueError(f"No adapter has the id {lora_id}. Load it before pinning it.")
        if (needed := len(pinned) + limits.max_loras) > limits.max_cpu_loras:
            raise ValueError(
                f"Pinning it would leave no room for a step's own. Pass --max-cpu-loras {needed}."
            )
        self._pinned = pinned

    def release(self) -> None:
        """Frees their memory. Each comes back when a request needs it."""
        self._held, self._joined = {}, Joined([])

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def update(self, step: SchedulerOutput) -> None:
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._of_request.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            if new.lora_request is not None:
                file = copy_path(self._folder, new.lora_request)
                adapter = self._held.pop(file) if file in self._held else read_copy(file)
                self._of_request[new.req_id] = self._held[file] = adapter
        if (excess := len(self._held) - self._config.lora_config.max_cpu_loras) > 0:
            pinned, used = set(map(self.loaded.get, self._pinned)), set(self._of_request.values())
            idle = [file for file, x in self._held.items() if file not in pinned and x not in used]
            for file in idle[:excess]:
                del self._held[file]

    def prepare(self, batch: InputBatch, request_ids: list[str]) -> InputBatch:
        if not self._of_request:
            return batch
        own = [self._of_request.get(request_id) for request_id in request_ids]
        if not (active := dict.fromkeys(filter(None, own))):
            return batch
        if set(active) != set(self._joined.adapters):
            self._joined = Joined(list(active))
        slots = np.array([self._joined.adapters.index(x) if x else BASE for x in own], np.int32)
        return replace(
            batch, adapters=Rows(self._joined, slots.repeat(np.diff(batch.query_start_loc)))
        )

    def _fetch(self, request: LoRARequest) -> Path:
        # The server answers 404 to this wording.
        missing = str(LoRAAdapterNotFoundError(request.lora_name, request.lora_path))
        folder = Path(request.lora_path).expanduser()
        if not folder.is_absolute() and not folder.exists():
            options = {
                "cache_dir": self._config.load_config.download_dir,
                "token": self._config.model_config.hf_token,
            }
            try:
                folder = Path(snapshot_download(request.lora_path, allow_patterns=FILES, **options))
            except Exception as error:  # The hub's client has many types.
                raise ValueError(f"{missing}, here or on the hub: {error}") from error
        if not (folder / CONFIG).is_file():
            raise ValueError(f"{missing}. Name the folder that holds its {CONFIG}.")
        return folder
