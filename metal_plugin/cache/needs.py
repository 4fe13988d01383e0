"""What a model's layers ask of the memory plan."""

from collections.abc import Sequence

from metal_plugin.cache.defaults import CHECKPOINT_TOKENS
from metal_plugin.cache.layers import AttentionLayer, Layer, StateLayer
from metal_plugin.memory.plan import Needs

_LOGIT_COPIES = 8  # float32 rows that sampling holds for a sequence
_PROMPT_LOGIT_ROWS = 128  # float32 rows that scoring a prompt holds
_STATE_COPIES = 16  # of one layer's state: read, updated and queued, for the layers in flight


def needs_of(
    layers: Sequence[Layer],
    *,
    weights: int,
    max_context: int,
    step_token: int,
    num_logits: int,
    block_size: int,
    waste: float = 1,
    draft_rows: int = 0,
) -> Needs:
    """`waste` is the pool's size for each byte that the layers put in it."""
    attention = [layer for layer in layers if isinstance(layer, AttentionLayer)]
    states = [layer.layout.offsets[-1] for layer in layers if isinstance(layer, StateLayer)]
    sizes = [
        (layer.sliding_window or layer.attention_chunk_size, layer.layout.token_bytes)
        for layer in attention
    ]
    windows = tuple((window, round(waste * size)) for window, size in sizes if window)
    # A state stays cached at the end of each step of a prefill, which is half the interval.
    checkpoint = 2 * waste * sum(states) + sum(window * size for window, size in windows)
    return Needs(
        weights=weights,
        max_context=max_context,
        step_token=step_token,
        sequence=_LOGIT_COPIES * 4 * num_logits + _STATE_COPIES * max(states, default=0),
        # Prefill copies one layer's context out of the pages, and the next layer's can overlap it.
        gathered_token=2
        * max((x.layout._replace(bits=0).token_bytes for x in attention), default=0),
        scratch=(_PROMPT_LOGIT_ROWS + _LOGIT_COPIES * draft_rows) * 4 * num_logits,
        full_token=round(waste * sum(size for window, size in sizes if not window)),
        windows=windows,
        # Two states while one moves on. vLLM's null block and rounding take about as much again.
        fixed=round(4 * waste * (sum(states) + block_size * sum(size for _, size in sizes))),
        checkpoint_token=round(checkpoint / CHECKPOINT_TOKENS),
    )
