"""The life cycle of LoRA.

1. An adapter arrives through `add_lora`, which vLLM also calls for each of --lora-modules.
   `formats.py` reads it, `validation.py` holds it to the model, and `store.py` writes a checked
   copy to disk. Unlike in vLLM, nothing stays in memory yet.
2. In `add_request`, a request that names it gets it from the store.
3. In each step, `prepare_inputs` evicts idle adapters beyond --max-cpu-loras, and puts a
   `LoRAMapping` of rows to adapters in the forward context. The interceptors in `layers.py` use it
   to add each row's adapter to each projection's output.
4. Sleep drops the adapters from memory, and keeps the store and its copies. Shutdown deletes them.
"""

from pathlib import Path

import numpy as np
from vllm.config import VllmConfig
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData

from metal_plugin import upstream
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.features.interface import Feature, LoadedFeature, LoRAManager
from metal_plugin.features.lora import config
from metal_plugin.features.lora.copies import copies_folder, copy_path
from metal_plugin.features.lora.layers import intercept_projections
from metal_plugin.features.lora.mapping import NO_ADAPTER, JoinedAdapters, LoRAInput, LoRAMapping
from metal_plugin.features.lora.store import AdapterStore
from metal_plugin.features.lora.validation import AdapterValidator
from metal_plugin.features.lora.weights import Adapter
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch
from metal_plugin.memory.device import Device
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.interface import Model
from metal_plugin.models.seam import DecoderModel
from metal_plugin.step import RequestState, Step

# With two steps in flight, this many copies of a layer's `x @ lora_a` and of its output can exist.
_ACTIVATION_COPIES = 4


class LoRAFeature(Feature, LoRAManager):
    @staticmethod
    def is_enabled(vllm_config: VllmConfig) -> bool:
        return vllm_config.lora_config is not None

    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__(vllm_config)
        self._store: AdapterStore | None = None  # The first `load` makes it, and sleep keeps it.

    @property
    def store(self) -> AdapterStore:
        assert self._store is not None, "vLLM loads the model before it names any adapter"
        return self._store

    def check_and_update_config(self) -> None:
        config.check_and_update_config(self.vllm_config)

    def validate_request(
        self,
        inputs: EngineInput,
        params: SamplingParams | PoolingParams,
        origin: upstream.RequestOrigin,
    ) -> None:
        config.ensure_adapter_copy(origin)

    def load(self, model: Model, checkpoint: Checkpoint, device: Device) -> LoadedFeature:
        assert isinstance(model, DecoderModel)
        if not (targets := intercept_projections(model)):
            raise ValueError(
                "metal-plugin can adapt no layer of this model. Start without --enable-lora."
            )
        if self._store is None:
            validator = AdapterValidator(targets, self.vllm_config.lora_config)
            self._store = AdapterStore(validator, self.vllm_config)
        return ActiveAdapters(self._store)

    def add_memory_needs(self, profile: MemoryProfile) -> MemoryProfile:
        lora_config, validator = self.vllm_config.lora_config, self.store.validator
        # A step with several adapters also holds a joined copy of them.
        num_joined = lora_config.max_loras if lora_config.max_loras > 1 else 0
        weights = (lora_config.max_cpu_loras + num_joined) * validator.max_adapter_bytes
        widest = max(target.output_dims for target in validator.targets.values())
        row = widest + lora_config.max_loras * lora_config.max_lora_rank
        activations = _ACTIVATION_COPIES * row * self.model_config.dtype.itemsize
        return profile._replace(
            weights=profile.weights + weights, step_token=profile.step_token + activations
        )

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self.store.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self.store.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        self.store.pin(lora_id)
        return True

    def list_loras(self) -> set[int]:
        return set(self.store.copies)

    def adapter_file(self, lora_request: LoRARequest) -> Path:
        return copy_path(copies_folder(self.vllm_config), lora_request)

    def release(self) -> None:
        self.store.release_memory()

    def shutdown(self) -> None:
        if self._store is not None:
            self._store.delete_copies()


class ActiveAdapters(LoadedFeature):
    """Knows which running request has which adapter, and maps each step's rows to them."""

    def __init__(self, store: AdapterStore) -> None:
        self._store = store
        self._sort_by_expert = upstream.expert_sorter()
        self._adapters: dict[str, Adapter] = {}  # By the id of each request that has one.
        self._joined = JoinedAdapters([])  # The latest step's, which the next usually needs too.

    def remove_request(self, req_id: str, finished: bool) -> None:
        self._adapters.pop(req_id, None)

    def add_request(self, request: RequestState, data: NewRequestData) -> None:
        if data.lora_request is not None:
            self._adapters[request.req_id] = self._store.get(data.lora_request)

    def prepare_inputs(self, step: Step, batch: InputBatch, context: ForwardContext) -> InputBatch:
        self._store.evict(in_use=self._adapters.values())
        if not self._adapters:
            return batch
        by_span = [self._adapters.get(request.req_id) for request in step.requests]
        if not (active := dict.fromkeys(filter(None, by_span))):
            return batch
        if set(active) != set(self._joined.adapters):
            self._joined = JoinedAdapters(list(active))
        index_of = self._joined.adapters.index
        indices = np.array([index_of(a) if a else NO_ADAPTER for a in by_span], np.int32)
        by_row = indices.repeat(np.diff(batch.query_start_loc))
        context.set_input(LoRAInput, LoRAMapping(self._joined, by_row, self._sort_by_expert))
        context.skip_compiled = True
        return batch
