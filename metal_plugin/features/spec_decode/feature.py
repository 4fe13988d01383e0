"""The life cycle of speculative decoding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import mlx.core as mx
import mlx.nn as nn
from vllm.config import VllmConfig

from metal_plugin.cache.layers import StateLayer
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.features.interface import Feature
from metal_plugin.features.spec_decode.config import check_speculative_config
from metal_plugin.features.spec_decode.drafter import Drafter
from metal_plugin.features.spec_decode.folding import tape_bytes
from metal_plugin.features.spec_decode.loading import fetch_drafter, load_drafter, sketch_drafter
from metal_plugin.features.spec_decode.ngram import NgramDrafter
from metal_plugin.features.spec_decode.registry import register_drafter
from metal_plugin.features.spec_decode.rewinding import enable_rewinding
from metal_plugin.features.spec_decode.speculator import PacedSpeculator
from metal_plugin.loader import ModelLoader
from metal_plugin.log import logger, one_line
from metal_plugin.memory.device import Device
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.interface import Model
from metal_plugin.models.seam import DecoderModel, Tier
from metal_plugin.options import ACTIVE_SEQS, AUTO_DRAFTED, COPY_LENGTHS
from metal_plugin.step import MAX_ROWS


class SpecDecodeFeature(Feature):
    register_models = staticmethod(register_drafter)

    @staticmethod
    def is_enabled(vllm_config: VllmConfig) -> bool:
        return vllm_config.speculative_config is not None

    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__(vllm_config)
        self._spec_config = vllm_config.speculative_config
        self._has_network, self._is_rewindable = self._spec_config.method != "ngram", True
        # Drafts that the user did not ask for give way to any problem, until the plan counts them.
        self._may_give_way = vllm_config.additional_config.get(AUTO_DRAFTED, False)
        self._step_token, self._is_sketch = 0, False

    def check_and_update_config(self) -> None:
        check_speculative_config(self.vllm_config)
        # vLLM lowers this until a block drafter can serve every request. Ours serves only a few.
        scheduler, options = self.vllm_config.scheduler_config, self.vllm_config.additional_config
        scheduler.max_num_active_seqs = options.get(ACTIVE_SEQS, scheduler.max_num_active_seqs)

    def fetch(self) -> None:
        if self._has_network:
            with self._falling_back_to_copies():
                self._checkpoint = fetch_drafter(self.vllm_config)

    def load(self, model: Model, checkpoint: Checkpoint, device: Device) -> PacedSpeculator | None:
        assert isinstance(model, DecoderModel)
        if not self._enable_rewinding(model):
            return None
        drafter: Drafter | None = None
        if self._has_network:
            with self._falling_back_to_copies():
                drafter = load_drafter(self.vllm_config, self._checkpoint, model, device)
                checkpoint.companions.add(self._checkpoint)
        if drafter is None:
            mx.clear_cache()  # It would keep the weights of a drafter that failed.
            lengths = (getattr(self._spec_config, k) or n for k, n in COPY_LENGTHS.items())
            drafter = NgramDrafter(*lengths)
        self._step_token, self._may_give_way = drafter.step_token, False
        return PacedSpeculator(drafter, model.layers, self.vllm_config, model.findings)

    def sketch_modules(self) -> Sequence[nn.Module]:
        self._is_sketch = True
        return self._sketched_drafter.modules if self._has_network else ()

    def add_memory_needs(self, profile: MemoryProfile) -> MemoryProfile:
        if self._is_sketch and any(isinstance(layer, StateLayer) for layer in profile.layers):
            self._is_rewindable = self._sketched_target.tier is Tier.PAGED
        if not self._is_rewindable:
            return profile
        if self._is_sketch and self._has_network:
            self._step_token = self._sketched_drafter.step_token
            profile = profile._replace(layers=[*profile.layers, *self._sketched_drafter.layers])
        return profile._replace(
            draft_rows=MAX_ROWS,
            draft_row_bytes=tape_bytes(profile.layers),
            step_token=profile.step_token + self._step_token,
        )

    @cached_property
    def _sketched_target(self) -> DecoderModel:
        return ModelLoader(self.vllm_config).sketched_model

    @cached_property
    def _sketched_drafter(self) -> Drafter:
        return sketch_drafter(self.vllm_config, self._sketched_target)

    def _enable_rewinding(self, model: DecoderModel) -> bool:
        try:
            if self._is_rewindable:
                enable_rewinding(model)
        except Exception:  # An unmodified model can trip on the trial in any way.
            if not self._may_give_way:
                raise
            logger.debug("The trial of rewinding failed", exc_info=True)
            logger.info("Drafting: off, since the model's recurrent state cannot be rewound.")
            self._is_rewindable = False
        return self._is_rewindable

    @contextmanager
    def _falling_back_to_copies(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub, the disk and mlx-vlm each fail in their own ways.
            if not self._may_give_way:
                raise
            logger.warning(
                "Drafting with copies alone, since the drafter in %s did not load: %s",
                self._spec_config.model,
                one_line(error),
            )
            self._has_network = False
