"""Estimates the memory that a model needs beside its pool."""

from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheGroup

from metal_plugin.cache import specs
from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.memory.plan import Needs
from metal_plugin.models.loading import weight_bytes
from metal_plugin.models.seam import ServedModel

_HIDDEN_COPIES = 64  # arrays of a step's hidden size that are alive at once, generously
_LOGIT_COPIES = 4  # float32 arrays of a row's logits that sampling holds


def estimate_needs(
    model: ServedModel, config: VllmConfig, groups: Sequence[KVCacheGroup], block_bytes: int
) -> Needs:
    shapes, scheduler = config.model_config, config.scheduler_config
    hidden = scheduler.max_num_batched_tokens * shapes.get_hidden_size() * shapes.dtype.itemsize
    logits = scheduler.max_num_seqs * shapes.get_vocab_size() * 4
    # Prefill copies one layer's context out of the pages, and the next layer's can overlap it.
    layers = [layer for layer in model.layers if isinstance(layer, AttentionLayer)]
    token_bytes = max((layer.layout.token_bytes for layer in layers), default=0)
    return Needs(
        weights=weight_bytes(model.module),
        activations=_HIDDEN_COPIES * hidden + _LOGIT_COPIES * logits,
        context=block_bytes * specs.request_blocks(groups, config),
        checkpoints=block_bytes * specs.checkpoint_blocks(groups, config),
        gathered=2 * token_bytes * shapes.max_model_len,
    )
