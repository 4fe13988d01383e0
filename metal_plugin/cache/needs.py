"""What a model's layers ask of the memory plan."""

from collections.abc import Sequence

from metal_plugin.cache.defaults import CHECKPOINT_TOKENS
from metal_plugin.cache.layers import AttentionLayer, Layer, StateLayer
from metal_plugin.memory.plan import Needs

_LOGIT_COPIES = 8  # float32 rows that sampling holds for a sequence
_STATE_COPIES = 16  # of one layer's state: read, updated and queued, for the layers in flight


def needs_of(
    layers: Sequence[Layer],
    *,
    weights: int,
    max_context: int,
    step_token: int,
    num_logits: int,
    block_size: int,
    scratch: int = 0,
) -> Needs:
    attention = [layer for layer in layers if isinstance(layer, AttentionLayer)]
    states = [layer.layout.offsets[-1] for layer in layers if isinstance(layer, StateLayer)]
    sizes = [(layer.window or layer.chunk, layer.layout.token_bytes) for layer in attention]
    windows = tuple((window, size) for window, size in sizes if window)
    checkpoint = sum(states) + sum(window * size for window, size in windows)
    return Needs(
        weights=weights,
        max_context=max_context,
        step_token=step_token,
        sequence=_LOGIT_COPIES * 4 * num_logits + _STATE_COPIES * max(states, default=0),
        # Prefill copies one layer's context out of the pages, and the next layer's can overlap it.
        gathered_token=2 * max((size for _, size in sizes), default=0),
        scratch=scratch,
        full_token=sum(size for window, size in sizes if not window),
        windows=windows,
        # Two states while one moves on. vLLM's null block and rounding take about as much again.
        fixed=4 * sum(states) + 4 * block_size * sum(size for _, size in sizes),
        checkpoint_token=checkpoint // CHECKPOINT_TOKENS,
    )
