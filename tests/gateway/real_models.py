"""Tiny random chat models that a real child can serve with no download."""

from tests.pooling.support import tokenizer
from tests.support import tiny

TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def save_chat_model(folder, model_type, **changes):
    tiny.save(folder, model_type, **changes)
    words = tokenizer(with_types=False)
    words.chat_template = TEMPLATE
    words.save_pretrained(folder)
    return words
