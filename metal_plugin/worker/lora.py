"""The worker's calls for LoRA, and what adapters add to the memory plan."""

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from metal_plugin.models.seam import ServedModel
from metal_plugin.tasks.lora.adapters import Adapters
from metal_plugin.tasks.lora.fitting import Fitter
from metal_plugin.tasks.lora.targets import accept_adapters
from metal_plugin.worker.planning import MemoryProfile

_COPIES = 4  # of a layer's inner product and output, with two steps in flight


class LoraCalls:
    vllm_config: VllmConfig
    adapters: Adapters | None = None

    def prepare_adapters(self, model: ServedModel) -> None:
        """Those that were loaded before a sleep stay loaded."""
        if (limits := self.vllm_config.lora_config) is None:
            return
        if not (targets := accept_adapters(model)):
            raise ValueError(
                "metal-plugin can adapt no layer of this model. Start without --enable-lora."
            )
        self.adapters = self.adapters or Adapters(Fitter(targets, limits), self.vllm_config)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self._enabled().add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self._enabled().remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        self._enabled().pin(lora_id)
        return True

    def list_loras(self) -> set[int]:
        return set(self.adapters.loaded if self.adapters else ())

    def _enabled(self) -> Adapters:
        if self.adapters is None:
            raise ValueError("Adapters need --enable-lora. Start with it.")
        return self.adapters


def with_adapters(shape: MemoryProfile, adapters: Adapters, config: VllmConfig) -> MemoryProfile:
    limits, fitter = config.lora_config, adapters.fitter
    joined = limits.max_loras if limits.max_loras > 1 else 0
    widest = max(target.outputs for target in fitter.targets.values())
    row = (widest + limits.max_loras * limits.max_lora_rank) * config.model_config.dtype.itemsize
    return shape._replace(
        weights=shape.weights + (limits.max_cpu_loras + joined) * fitter.largest_bytes,
        step_token=shape.step_token + _COPIES * row,
    )
