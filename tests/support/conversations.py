"""Chats over a long system prompt, as token ids."""

from tests.support.engine import prompt

SYSTEM_TOKENS, REPLY_TOKENS = 20_000, 24
REPLY_HEADER, THINKING_HEADER = [5, 6, 7], [8, 9]
# A state of 128 KiB against 256 bytes a token, which makes blocks of 576 tokens.
MODELS = {
    "qwen3_5": {
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 1,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "num_attention_heads": 2,
    },
    "gpt_oss": {
        "sliding_window": 1024,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_attention_heads": 2,
    },
}


def chat(running, system, seed, turns, keeps_thinking):
    """Yields, for each turn, its cached tokens and how many it shares with an earlier request.

    The rest of a turn's prompt is its new message, and the previous reply if that was rewritten.
    """
    history, earlier = list(system), list(system)
    for turn in range(turns):
        history += prompt(1000 * seed + turn, 150 + 37 * turn) + REPLY_HEADER
        request = history + THINKING_HEADER
        (output,) = running.generate([request], max_tokens=REPLY_TOKENS)
        pairs = enumerate(zip(request, earlier, strict=False))
        shared = next((i for i, (new, old) in pairs if new != old), len(earlier))
        yield output.num_cached_tokens, shared
        reply = list(output.outputs[0].token_ids)
        earlier = request + reply
        history += THINKING_HEADER + reply if keeps_thinking else [10, *reply[16:]]
