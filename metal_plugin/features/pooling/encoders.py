"""Runs an encoder on a packed step, in padded buckets of sequences of about equal length."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.arrays import weight_bytes
from metal_plugin.cache.pool import KVPool
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch
from metal_plugin.loader import ModelLoader
from metal_plugin.memory.device import Device
from metal_plugin.memory.plan import check_weights_fit
from metal_plugin.models.checkpoint import Checkpoint
from metal_plugin.models.families.encoders import build_encoder, mask_bytes, sketch_encoder
from metal_plugin.models.interface import Model
from metal_plugin.models.loading import read_weights
from metal_plugin.options import AUTO_TIER, TIER
from metal_plugin.parallel.shard import Shard

# This many tokens of padding are taken to cost as much as one more call of the model.
_CPU_PADDING, _GPU_PADDING = 16, 256
# With two layers in flight, an encoder holds this many copies of each token's hidden state, of its
# feed-forward block's intermediate one, and of each pair of tokens' scores.
_HIDDEN_COPIES, _INTERMEDIATE_COPIES, _SCORE_COPIES = 24, 6, 4
_FUSED_HEAD_SIZES = (64, 80, 128)  # On Metal, MLX attends over these without holding the scores.


class TokenTypes(NamedTuple):
    """The forward context's record in a step that scores pairs of texts."""

    token_type_ids: np.ndarray  # [num_tokens], 1 in the second text of a pair


class EncoderModel(Model):
    """An encoder sees each sequence whole, in one step, so it has no cache and needs no seam."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.layers = module, []
        self._takes_token_types = getattr(module.config, "type_vocab_size", 1) > 1
        self._max_padding = _GPU_PADDING if mx.default_device() == mx.gpu else _CPU_PADDING

    def forward(
        self, batch: InputBatch, pool: KVPool, context: ForwardContext | None = None
    ) -> mx.array:
        lengths, input_ids, outputs = np.diff(batch.query_start_loc), batch.input_ids.flatten(), []
        token_types = context.get_input(TokenTypes) if context and self._takes_token_types else None
        for bucket in buckets(lengths.tolist(), self._max_padding):
            columns = np.arange(lengths[bucket][-1])
            is_real: np.ndarray = columns < lengths[bucket, None]
            rows = batch.query_start_loc[bucket, None] + columns * is_real
            inputs = [input_ids[mx.array(rows)], mx.array(is_real)]
            if token_types:
                inputs.append(mx.array(token_types.token_type_ids[rows]))
            hidden_states = self.module(*inputs).last_hidden_state.flatten(0, 1)
            outputs.append(hidden_states[mx.array(np.flatnonzero(is_real))])
        return mx.concatenate(outputs)[:, None]

    def compute_logits(self, hidden_states: mx.array, logits_indices: np.ndarray) -> mx.array:
        """Return the hidden states of those rows, since an encoder has no vocabulary head."""
        return hidden_states[mx.array(logits_indices), 0]


def buckets(lengths: Sequence[int], max_padding: int) -> Iterator[slice]:
    """Cut ascending `lengths` into runs that each need at most `max_padding` tokens of padding."""
    start = total = 0
    for index, length in enumerate(lengths):
        if length * (index - start) - total > max_padding:
            yield slice(start, index)
            start, total = index, 0
        total += length
    yield slice(start, len(lengths))


class EncoderLoader(ModelLoader):
    def check_config(self) -> None:
        """Refuse a named tier. The feature's own checks have covered the checkpoint."""
        if self.vllm_config.additional_config.get(TIER, AUTO_TIER) != AUTO_TIER:
            raise ValueError(f"An encoder has no tiers. Take {TIER} out of --additional-config.")

    def sketch(self) -> nn.Module:
        module = sketch_encoder(self.config)
        module.set_dtype(self.dtype)
        return module

    def build(self, checkpoint: Checkpoint) -> nn.Module:
        checkpoint.check()
        try:
            return build_encoder(checkpoint.weights(), self.config, self.dtype)
        except ValueError as error:
            raise ValueError(f"mlx-vlm cannot load {checkpoint.folder}: {error}") from error

    def load(self, checkpoint: Checkpoint, device: Device, shard: Shard) -> Model:
        module = self.build(checkpoint)
        check_weights_fit(device, weight_bytes(module))
        read_weights(module, self.vllm_config.load_config.use_tqdm_on_load)
        return EncoderModel(module)

    def estimate_memory(self) -> MemoryProfile:
        return self._profile(self.sketch())

    def measure_memory(self, model: Model) -> MemoryProfile:
        return self._profile(model.module)

    def _profile(self, module: nn.Module) -> MemoryProfile:
        hidden_size, num_heads = self.config["hidden_size"], self.config["num_attention_heads"]
        token = (
            _HIDDEN_COPIES * hidden_size + _INTERMEDIATE_COPIES * self.config["intermediate_size"]
        )
        is_fused = mx.default_device() == mx.gpu and hidden_size // num_heads in _FUSED_HEAD_SIZES
        scores = 0 if is_fused else _SCORE_COPIES * num_heads * self.dtype.size
        return MemoryProfile(
            layers=[],
            weights=weight_bytes(module),
            num_logits=0,
            step_token=token * self.dtype.size,
            score_pair=scores + mask_bytes(self.config),
        )
