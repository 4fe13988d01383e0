"""The life cycle of images."""

from collections.abc import Sequence

import mlx.nn as nn
from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

import shim_torch
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.features.interface import Feature, ParsedConfig
from metal_plugin.features.multimodal import config
from metal_plugin.features.multimodal.images import Images
from metal_plugin.memory.device import GIB, Device
from metal_plugin.models.checkpoint import Checkpoint, fetch_checkpoint
from metal_plugin.models.configs import Config
from metal_plugin.models.families import vision
from metal_plugin.models.hf_config import saved_config
from metal_plugin.models.interface import Model
from metal_plugin.models.loading import read_weights
from metal_plugin.models.seam import DecoderModel
from metal_plugin.options import GIVEN

# With two layers in flight, a tower holds this many copies of each patch's hidden state, and of
# its feed-forward block's intermediate one.
_HIDDEN_COPIES, _INTERMEDIATE_COPIES = 16, 4
_MARKER_TOKENS = 8  # At most this many tokens around an image belong to it.


class MultiModalFeature(Feature):
    @staticmethod
    def register_models(parsed: ParsedConfig, text_model: type) -> None:
        config.register_models(parsed, text_model)

    @staticmethod
    def is_enabled(vllm_config: VllmConfig) -> bool:
        model_config = vllm_config.model_config
        is_served = saved_config(model_config).get("model_type") in vision.VISION_FAMILIES
        return is_served and model_config.multimodal_config is not None

    def check_and_update_config(self) -> None:
        config.check_and_update_config(self.vllm_config)

    def fetch(self) -> None:
        if self._takes_images():
            fetch_checkpoint(self.vllm_config, self.model_config, vision.TOWER_SIDECARS)

    def load(self, model: Model, checkpoint: Checkpoint, device: Device) -> Images | None:
        if not self._takes_images():
            return None
        assert isinstance(model, DecoderModel)
        dtype = shim_torch.mlx_dtype(self.model_config.dtype)
        tower = vision.build_tower(checkpoint, self._tower_config(), dtype)
        read_weights(tower, self.vllm_config.load_config.use_tqdm_on_load)
        return Images(tower, model, self.model_config)

    def sketch_modules(self) -> Sequence[nn.Module]:
        dtype = shim_torch.mlx_dtype(self.model_config.dtype)
        return [vision.sketch_tower(self._tower_config(), dtype)] if self._takes_images() else []

    def add_memory_needs(self, profile: MemoryProfile) -> MemoryProfile:
        """Add the tower's activations for the largest image, and both caches when full."""
        if not self._takes_images():
            return profile
        model_config, sizes = self.model_config, self.model_config.hf_config.vision_config
        vision.accept_processor_names()  # A worker may have a process of its own.
        budget = MultiModalBudget(self.vllm_config, MULTIMODAL_REGISTRY, enable_cache=False)
        num_tokens = budget.mm_max_toks_per_item["image"]
        patches = vision.num_patches(model_config, num_tokens)
        patch = _HIDDEN_COPIES * sizes.hidden_size + _INTERMEDIATE_COPIES * sizes.intermediate_size
        embedding = (1 + vision.num_deepstack_layers(model_config)) * model_config.get_hidden_size()
        values = patches * patch + vision.num_mask_values(model_config, patches)
        values += budget.encoder_cache_size * embedding
        processor_cache = int(model_config.multimodal_config.mm_processor_cache_gb * GIB)
        return profile._replace(
            scratch=profile.scratch + values * model_config.dtype.itemsize + processor_cache,
            min_step_tokens=self._min_step_tokens(num_tokens + _MARKER_TOKENS),
        )

    def _takes_images(self) -> bool:
        """Return False under --language-model-only, or a limit of zero images."""
        return bool(self.model_config.supports_multimodal_inputs)

    def _tower_config(self) -> Config:
        """Return the saved config, with transformers' defaults for what that leaves out."""
        saved, complete = saved_config(self.model_config), self.model_config.hf_config.to_dict()
        return saved | {key: complete[key] | saved[key] for key in ("text_config", "vision_config")}

    def _min_step_tokens(self, image_tokens: int) -> int:
        """Return the smallest step for a model that takes an image whole, and refuse a smaller.

        A request whose image fits in no step would wait for ever.
        """
        scheduler_config = self.vllm_config.scheduler_config
        if not scheduler_config.disable_chunked_mm_input:
            return 0
        given = self.vllm_config.additional_config.get(GIVEN, ())
        for name in [*(n for n in given if n.endswith("_tokens")), "long_prefill_token_threshold"]:
            if 0 < getattr(scheduler_config, name) < image_tokens:
                raise ValueError(
                    f"This model reads an image in one step, of up to {image_tokens} tokens. Raise "
                    f"--{name.replace('_', '-')} to that, or pass --language-model-only."
                )
        return image_tokens
