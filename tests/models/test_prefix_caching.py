import pytest

from tests.support.conversations import MODELS, REPLY_TOKENS, SYSTEM_TOKENS, chat
from tests.support.engine import engine, prompt


@pytest.mark.parametrize("name", MODELS)
def test_long_conversations_stay_cached_with_no_flags(checkpoint, name):
    folder = checkpoint(name, max_position_embeddings=32768, **MODELS[name])
    with engine(folder, record=False, max_model_len=None, max_num_seqs=None) as running:
        assert name != "qwen3_5" or running.core.scheduler.block_size >= 500
        block_size = running.core.scheduler.block_size
        system = prompt(0, SYSTEM_TOKENS)
        first = list(chat(running, system, 1, 10, keeps_thinking=True))
        second = list(chat(running, system, 2, 10, keeps_thinking=False))
    assert first[0][0] == 0
    assert second[0][0] >= 0.8 * SYSTEM_TOKENS
    for cached, shared in first[1:] + second[1:]:
        assert shared > SYSTEM_TOKENS
        assert shared - REPLY_TOKENS - block_size <= cached <= shared
