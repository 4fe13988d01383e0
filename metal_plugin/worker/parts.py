"""Everything that a worker loads, and drops to sleep."""

from pathlib import Path
from typing import Any

from vllm.config import VllmConfig

from metal_plugin.memory.device import Device
from metal_plugin.parallel.share import Share
from metal_plugin.speculate.speculator import Speculator
from metal_plugin.tasks.feature import Feature
from metal_plugin.worker.drafters import prepare_drafter
from metal_plugin.worker.planning import MemoryProfile, measure, with_drafter
from metal_plugin.worker.pooling import prepare_encoder, prepare_pooler, with_pooler
from metal_plugin.worker.preparing import prepare_model
from metal_plugin.worker.speech import prepare_audio, with_audio
from metal_plugin.worker.vision import prepare_images, with_images


class Parts:
    def __init__(
        self, folder: Path, drafts: Path | None, device: Device, share: Share, config: VllmConfig
    ) -> None:
        self._config = config
        encoder: Any = prepare_encoder(folder, device, config)
        self.model: Any = encoder or prepare_model(folder, device, share, config)
        self.drafter = prepare_drafter(drafts, self.model, device, config)
        self.images = prepare_images(folder, self.model, config)
        self.audio = prepare_audio(self.model)
        self.pooler = prepare_pooler(folder, self.model, config.model_config)
        self.layers = [*self.model.layers, *(self.drafter.layers if self.drafter else ())]

    @property
    def features(self) -> list[Feature]:
        return [feature for feature in (self.images, self.audio, self.pooler) if feature]

    @property
    def tasks(self) -> tuple[str, ...]:
        if self.pooler:
            return self.pooler.kind.value
        return ("transcription",) if self.audio else ("generate",)

    def speculator(self) -> Speculator | None:
        return Speculator(self.drafter, self.layers, self._config) if self.drafter else None

    def shape(self) -> MemoryProfile:
        shape, model = measure(self.model), self._config.model_config
        shape = with_drafter(shape, self.drafter) if self.drafter else shape
        shape = with_images(shape, self.images.module, self._config) if self.images else shape
        shape = with_audio(shape, model) if self.audio else shape
        return with_pooler(shape, self.pooler, model) if self.pooler else shape
