"""Works out from a model's layers how much memory it needs, as the input of the memory plan."""

from collections.abc import Sequence

from metal_plugin.cache.defaults import CHECKPOINT_TOKENS
from metal_plugin.cache.layers import AttentionLayer, Layer, StateLayer
from metal_plugin.memory.plan import Needs

# Sampling holds this many float32 copies of each row of logits. The most is for top-p without
# top-k, together with penalties and processed logprobs.
_LOGIT_COPIES = 24
_PROMPT_LOGIT_ROWS = 128  # Prompt logprobs hold this many float32 rows of logits at a time.
# A step holds this many copies of one layer's state for each sequence, since every layer in flight
# has a state that was read, one that was updated and one that is queued to be written.
_STATE_COPIES = 16


def memory_needs(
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
    """Return the memory needs of a model that has these layers, but for a drafter's window.

    Args:
        weights: The size of the weights in bytes.
        max_context: The longest context that the model may serve, in tokens.
        step_token: The bytes of activations for each token of a step.
        num_logits: The length of a row of logits, which is the size of the vocabulary.
        block_size: The number of tokens in a block.
        waste: The bytes of pool that each byte cached by the layers takes. Padding and the
            portable storage raise it above 1, and a pipeline stage's share lowers it.
        draft_rows: The rows of logits that draft tokens can add to a step.
    """
    attention_layers = [layer for layer in layers if isinstance(layer, AttentionLayer)]
    state_sizes = [layer.layout.offsets[-1] for layer in layers if isinstance(layer, StateLayer)]
    # Each attention layer has a window, which is 0 for full attention, and a size per token.
    token_sizes = [
        (layer.sliding_window or layer.attention_chunk_size, layer.layout.token_bytes)
        for layer in attention_layers
        if not (layer.is_draft_context and layer.sliding_window)
    ]
    windows = tuple((window, round(waste * size)) for window, size in token_sizes if window)
    # For every CHECKPOINT_TOKENS tokens, the prefix cache keeps each sliding window once and each
    # recurrent state twice, because a state stays cached after every prefill step, and a step
    # is half that many tokens.
    checkpoint_bytes = 2 * waste * sum(state_sizes) + sum(window * size for window, size in windows)
    # Attention copies a whole context out of the pool, or a window with the tokens of the step.
    copied = [(a.sliding_window, a.layout._replace(bits=0).token_bytes) for a in attention_layers]
    widest = max((size for _, size in copied), default=0)
    gathered_token = max((size for window, size in copied if not window), default=widest)
    window_tokens, window_token_bytes = max(
        ((window, size) for window, size in copied if size > gathered_token), default=(0, 0)
    )
    logit_rows = _PROMPT_LOGIT_ROWS + _LOGIT_COPIES * draft_rows
    block_bytes = sum(state_sizes) + block_size * sum(size for _, size in token_sizes)
    return Needs(
        weights=weights,
        max_context=max_context,
        step_token=step_token + 2 * window_token_bytes,
        sequence=_LOGIT_COPIES * 4 * num_logits + _STATE_COPIES * max(state_sizes, default=0),
        gathered_token=gathered_token,
        scratch=logit_rows * 4 * num_logits + 2 * window_tokens * window_token_bytes,
        full_token=round(waste * sum(size for window, size in token_sizes if not window)),
        windows=windows,
        # A request holds three blocks of each layer while its state moves on and is checkpointed.
        # vLLM's null block and rounding up to whole blocks take no more than a fourth.
        fixed=round(4 * waste * block_bytes),
        checkpoint_token=round(checkpoint_bytes / CHECKPOINT_TOKENS),
    )
