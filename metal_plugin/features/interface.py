"""A feature's life cycle. Each class lists its hooks in the order in which they are called."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from transformers import PreTrainedConfig
from vllm.config import VllmConfig
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.outputs import AsyncModelRunnerOutput

from metal_plugin.cache.layers import Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch
from metal_plugin.loader import ModelLoader
from metal_plugin.memory.device import Device
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.configs import Config
from metal_plugin.models.interface import Model
from metal_plugin.step import DraftTokens, EncoderInputs, RequestState, Step, StepTimes
from metal_plugin.upstream import RequestOrigin


class ParsedConfig(NamedTuple):
    """A checkpoint's config, just after our parser has read it and before vLLM looks at it."""

    model: str  # A folder or a Hugging Face id.
    revision: str | None
    saved: Config  # `config.json`, as it was saved.
    hf_config: PreTrainedConfig
    hf_overrides: Config


class Feature(ABC):
    """A feature of one engine. Every hook but `is_enabled` and `load` does nothing by default.

    The front end makes an instance whenever it needs a hook, so nothing that is stored there
    reaches the worker. The worker's instance lives as long as the worker, through any sleep.
    """

    # These run in the front end.

    @staticmethod
    def register_models(parsed: ParsedConfig, text_model: type) -> None:
        """Tell vLLM's registry what the checkpoint can do, if that is more than generate text.

        This runs for every feature, since no `VllmConfig` exists yet. `text_model` is the class
        that is registered so far.
        """

    @staticmethod
    @abstractmethod
    def is_enabled(vllm_config: VllmConfig) -> bool:
        """Return whether the flags or the model ask for this feature."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self.vllm_config, self.model_config = vllm_config, vllm_config.model_config

    def check_and_update_config(self) -> None:
        """Refuse what cannot be served, and set defaults.

        An engine in its own process runs this again after start-up, on the planned config.
        """

    def validate_request(
        self, inputs: EngineInput, params: SamplingParams | PoolingParams, origin: RequestOrigin
    ) -> None:
        """Raise `VLLMValidationError` for a request that would fail a step, and so the engine."""

    # These run in the worker. The front end also calls `model_loader`. The doctor calls that,
    # `sketch_modules` and `add_memory_needs`, without `load`, on the features that need no flag.

    def model_loader(self) -> ModelLoader | None:
        """Return a loader, if the served model is not a text generator."""
        return None

    def fetch(self) -> None:
        """Download the feature's files, once, before any weights are loaded."""

    @abstractmethod
    def load(self, model: Model, checkpoint: Checkpoint, device: Device) -> "LoadedFeature | None":
        """Load the feature's weights and install its interceptors, at start-up and on waking.

        `device` has the sizes of the memory. Returns None if the feature has no part in a step.
        """

    def sketch_modules(self) -> Sequence[nn.Module]:
        """Return what `load` would load, with lazy random weights, for a plan without weights."""
        return ()

    def add_memory_needs(self, profile: MemoryProfile) -> MemoryProfile:
        """Add what the feature needs besides its modules' weights and its cache layers."""
        return profile

    def supported_tasks(self) -> tuple[str, ...]:
        """Return vLLM's tasks that take the place of `generate`, if any."""
        return ()

    def release(self) -> None:
        """Free any arrays that are kept outside the `LoadedFeature`, on sleep and at shutdown."""

    def shutdown(self) -> None:
        """Delete whatever would outlive the process."""


class LoadedFeature:
    """A feature's weights, its state for running requests, and its part of a step.

    The runner drops it to sleep. vLLM aborts or preempts every request first, so none needs to
    survive that.
    """

    modules: Sequence[nn.Module] = ()  # The memory plan counts their weights.
    layers: Sequence[Layer] = ()  # Their pages follow the model's in the pool.
    # Whether the feature reads the hidden states of steps that sample nothing.
    reads_hidden_states = False

    def remove_request(self, req_id: str, finished: bool) -> None:
        """Forget a request, which may be unknown. If it has not finished, it will come back."""

    def add_request(self, request: RequestState, data: NewRequestData) -> None:
        """Take on a new or resumed request. `RequestFailed` fails one that generates, alone."""

    def execute_encoder(self, inputs: EncoderInputs) -> None:
        """Follow the scheduler's encoder cache. This runs in every step, even an empty one."""

    def prepare_inputs(self, step: Step, batch: InputBatch, context: ForwardContext) -> InputBatch:
        """Put the feature's record for its interceptors in `context`, and return the batch to run.

        `batch` is the step's, as the features before this one have left it.
        """
        return batch

    def reset_encoder_cache(self) -> None:
        """Drop all encoder outputs, which the scheduler has forgotten."""

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        """Drop the cached embeddings of these late-interaction queries."""


# Takes the number of drafts that were accepted for each request that sampled in a step.
OnSettled = Callable[[dict[RequestState, int]], None]
NumRows = dict[RequestState, int]


class Speculator(LoadedFeature, ABC):
    """A feature that adds draft tokens to a step. The runner verifies them as ordinary rows."""

    @abstractmethod
    def set_step_times(self, step_times: StepTimes) -> None:
        """Take what the model's steps cost. This comes before the first step, and on waking."""

    @abstractmethod
    def should_wait(self, reserved: NumRows, num_tokens: NumRows) -> bool:
        """Return whether drafts are worth a wait for the previous step, which is still running.

        `reserved` has the rows that each request may fill with drafts, and `num_tokens` has every
        scheduled request's rows without them.
        """

    @abstractmethod
    def propose(self, reserved: NumRows, num_tokens: NumRows, pool: KVPool) -> DraftTokens:
        """Return the drafts that are worth verifying. Every earlier step has been settled."""

    @abstractmethod
    def observe(
        self, step: Step, context: ForwardContext, sampled_token_ids: mx.array, pool: KVPool
    ) -> OnSettled:
        """Follow a step that was just submitted. Returns what to call once its tokens are read."""


class Pooler(LoadedFeature, ABC):
    """A feature that makes a step's output from the hidden states, in place of sampling."""

    reads_hidden_states = True

    @abstractmethod
    def make_output(
        self, step: Step, hidden_states: mx.array, pool: KVPool
    ) -> AsyncModelRunnerOutput:
        """Submit the step to the device, and return its output without waiting."""


class LoRAManager(ABC):
    """A feature that answers the worker's calls about LoRA adapters, awake or asleep."""

    @abstractmethod
    def add_lora(self, lora_request: LoRARequest) -> bool: ...

    @abstractmethod
    def remove_lora(self, lora_id: int) -> bool: ...

    @abstractmethod
    def pin_lora(self, lora_id: int) -> bool: ...

    @abstractmethod
    def list_loras(self) -> set[int]: ...

    @abstractmethod
    def adapter_file(self, lora_request: LoRARequest) -> Path:
        """Return the safetensors file from which a new request would get this adapter."""


class KVTransfer(ABC):
    """A feature that moves blocks in and out of the pool. vLLM hands it to the KV connector."""

    needs_pool = False  # If set, the next step wakes a sleeping worker, even with no tokens.

    @abstractmethod
    def attach_pool(
        self, pool: KVPool, layers: list[Layer], lora_manager: LoRAManager | None
    ) -> None:
        """Take a new pool, at start-up and on waking."""

    @abstractmethod
    def begin_step(self, new_block_ids: set[int], copies: Iterable[tuple[int, int]]) -> None:
        """Stop reading the blocks that a step has been given, or that it will copy into.

        This runs in every step, even an empty one. All earlier steps have been submitted.
        """

    @abstractmethod
    def transfer(self, num_scheduled_tokens: Mapping[str, int]) -> None:
        """Move blocks, after the step's copies and before its forward pass."""

    @abstractmethod
    def detach_pool(self, is_intact: bool) -> None:
        """Let go of the pool, which is about to be freed.

        If it `is_intact`, every step that the scheduler has sent has run and been settled.
        """
