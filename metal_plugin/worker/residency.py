"""What a worker holds in memory: the model, its features and the pool, loaded and dropped."""

import gc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.features import model_loader
from metal_plugin.features.interface import Feature, LoadedFeature, Speculator
from metal_plugin.kernels.tuning import Tuning
from metal_plugin.memory.device import Device
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.interface import Model
from metal_plugin.parallel.shard import Shard
from metal_plugin.step import StepTimes

SLEEP_TAGS = ("weights", "kv_cache")


@dataclass
class LoadedState:
    """Everything that holds weights or pages. Sleep drops it."""

    model: Model
    features: list[LoadedFeature]
    pool: KVPool | None = None  # vLLM can release the KV cache and keep the weights.

    @property
    def layers(self) -> list[Layer]:
        """The pool's layers: the model's, and then each feature's."""
        return [*self.model.layers, *(layer for f in self.features for layer in f.layers)]

    @property
    def speculator(self) -> Speculator | None:
        return next((f for f in self.features if isinstance(f, Speculator)), None)


class Residency:
    """Owns the `LoadedState`. The runner finishes its steps before it has anything dropped."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        features: Sequence[Feature],
        checkpoint: Checkpoint,
        device: Device,
        shard: Shard,
    ) -> None:
        self.features, self._checkpoint = features, checkpoint
        self._device, self._shard = device, shard
        self._loader = model_loader(features, vllm_config)
        self.loaded: LoadedState | None = None
        self.sleeping_tags: set[str] = set()
        # Each of these is called with every new pool, at start-up and on waking.
        self.on_new_pool: list[Callable[[KVPool], None]] = []
        self._step_times: StepTimes | None = None

    def load_model(self) -> None:
        model = self._loader.load(self._checkpoint, self._device, self._shard)
        features = (f.load(model, self._checkpoint, self._device) for f in self.features)
        self.loaded = LoadedState(model, [f for f in features if f is not None])
        if self._step_times:
            self.set_step_times(self._step_times)

    def require_loaded(self) -> LoadedState:
        if self.loaded is None:
            raise RuntimeError("The engine is asleep, and holds no model. Wake it up first.")
        return self.loaded

    def profile_memory(self) -> MemoryProfile:
        loaded = self.require_loaded()
        profile = self._loader.measure_memory(loaded.model)._replace(layers=loaded.layers)
        profile = profile.with_modules(module for f in loaded.features for module in f.modules)
        for feature in self.features:
            profile = feature.add_memory_needs(profile)
        return profile

    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, backend: Backend, start_layer: int, tuning: Tuning
    ) -> None:
        """Allocate the pool, and remember how for waking."""
        layers = self.require_loaded().layers
        self._make_pool = partial(
            KVPool.from_kv_cache_config, backend, layers, kv_cache_config, start_layer, tuning
        )
        self._allocate_pool()

    def set_step_times(self, step_times: StepTimes) -> None:
        """Tell the speculator what steps cost, now and whenever it is loaded again."""
        self._step_times = step_times
        if speculator := self.require_loaded().speculator:
            speculator.set_step_times(step_times)

    def discard(self, tags: Collection[str]) -> None:
        """Free the KV cache, or the weights and with them the KV cache."""
        self.sleeping_tags.update(tags)
        if "weights" in tags:
            self.unload()
        elif self.loaded and "kv_cache" in tags:
            self.loaded.pool = None
        gc.collect()
        mx.clear_cache()

    def wake_up(self, tags: Collection[str]) -> None:
        """Bring back what `tags` name. The KV cache waits for the weights, if they still sleep."""
        if self.loaded is None and "weights" in tags:
            self.load_model()
        still_sleeping = self.sleeping_tags.difference(tags)
        if self.loaded and self.loaded.pool is None and not still_sleeping:
            self._allocate_pool()
        self.sleeping_tags = still_sleeping

    def unload(self) -> None:
        if self.loaded:
            self.loaded = None
            for feature in self.features:
                feature.release()
            # Building a module splits MLX's global key lazily, and that graph would grow with
            # every waking. One draw evaluates it.
            mx.eval(mx.random.uniform())

    def _allocate_pool(self) -> None:
        self.require_loaded().pool = pool = self._make_pool()
        for attach in self.on_new_pool:
            attach(pool)
