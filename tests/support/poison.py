"""A tiny model with one token whose embedding is too large, and which it never writes itself."""

import mlx.core as mx
from mlx.utils import tree_flatten

from tests.support import tiny
from tests.support.architectures import VOCAB, config_for

POISON = VOCAB + 1


def save(folder, model_type="llama", value=mx.inf, **changes):
    config = config_for(model_type, vocab_size=VOCAB + 2, tie_word_embeddings=False, **changes)
    weights = dict(tree_flatten(tiny.build(config).parameters()))
    for name, weight in weights.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            weight[POISON] = value if "embed" in name else 0
    return tiny.write(folder, config, weights)
