"""Estimates the memory that a model needs beside its pool."""

from vllm.config import VllmConfig

from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.memory.plan import Needs
from metal_plugin.models.loading import weight_bytes
from metal_plugin.models.seam import ServedModel

_HIDDEN_COPIES = 64  # arrays of a step's hidden size that are alive at once, generously
_LOGIT_COPIES = 4  # float32 arrays of a row's logits that sampling holds


def estimate_needs(model: ServedModel, config: VllmConfig, context_bytes: int) -> Needs:
    shapes, scheduler = config.model_config, config.scheduler_config
    hidden = scheduler.max_num_batched_tokens * shapes.get_hidden_size() * shapes.dtype.itemsize
    logits = scheduler.max_num_seqs * shapes.get_vocab_size() * 4
    # Prefill copies one layer's context out of the pages, and the next layer's can overlap it.
    layers = [layer for layer in model.layers if isinstance(layer, AttentionLayer)]
    token_bytes = max((layer.layout.token_bytes for layer in layers), default=0)
    return Needs(
        weights=weight_bytes(model.module),
        activations=_HIDDEN_COPIES * hidden + _LOGIT_COPIES * logits,
        context=context_bytes,
        gathered=2 * token_bytes * shapes.max_model_len,
    )
