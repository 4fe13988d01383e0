"""The life cycle of a pooling model."""

import mlx.core as mx
from vllm.config import VllmConfig
from vllm.inputs import EngineInput
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams

from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.features.interface import Feature, ParsedConfig
from metal_plugin.features.pooling import config
from metal_plugin.features.pooling.encoders import EncoderLoader
from metal_plugin.features.pooling.headless import HeadlessLoader
from metal_plugin.features.pooling.heads import head_kind, load_head
from metal_plugin.features.pooling.pooler import PromptPooler
from metal_plugin.loader import ModelLoader
from metal_plugin.memory.device import Device
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.families.encoders import is_encoder
from metal_plugin.models.hf_config import checkpoint_config
from metal_plugin.models.interface import Model
from metal_plugin.upstream import RequestOrigin

_POOLED_COPIES = 3  # A token's float32 row is held when gathered, when cast and when projected.


class PoolingFeature(Feature):
    @staticmethod
    def register_models(parsed: ParsedConfig, text_model: type) -> None:
        config.register_models(parsed, text_model)

    @staticmethod
    def is_enabled(vllm_config: VllmConfig) -> bool:
        return vllm_config.model_config.runner_type == "pooling"

    def check_and_update_config(self) -> None:
        config.check_and_update_config(self.vllm_config)

    def validate_request(
        self, inputs: EngineInput, params: SamplingParams | PoolingParams, origin: RequestOrigin
    ) -> None:
        config.refuse_unsupported_params(params)

    def model_loader(self) -> ModelLoader:
        loader = (
            EncoderLoader if is_encoder(checkpoint_config(self.model_config)) else HeadlessLoader
        )
        return loader(self.vllm_config)

    def load(self, model: Model, checkpoint: Checkpoint, device: Device) -> PromptPooler:
        head = load_head(checkpoint, self.model_config)
        # Run the head once, so that Dense modules which do not fit each other fail at start-up.
        mx.eval(head.parameters(), head(mx.zeros((1, self.model_config.get_hidden_size()))))
        return PromptPooler(head, self.model_config)

    def add_memory_needs(self, profile: MemoryProfile) -> MemoryProfile:
        model_config = self.model_config
        row = _POOLED_COPIES * 4 * max(model_config.get_hidden_size(), model_config.embedding_size)
        # A decoder takes a prompt in chunks, and a task with a result for each token holds the
        # hidden states of all of them until the last.
        task = model_config.get_pooling_task(self.supported_tasks())
        held = (
            model_config.max_model_len * row if profile.layers and task.startswith("token_") else 0
        )
        return profile._replace(
            num_logits=0, step_token=profile.step_token + row, scratch=profile.scratch + held
        )

    def supported_tasks(self) -> tuple[str, ...]:
        return head_kind(self.model_config).value
