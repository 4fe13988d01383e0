"""The random draw. Its noise depends only on a request's seed and the token's position."""

import hashlib
from collections.abc import Sequence

import mlx.core as mx
import numpy as np


def draw(logits: mx.array, seeds: Sequence[int], positions: Sequence[int]) -> mx.array:
    """One token from the softmax of each row."""
    digests = b"".join(
        hashlib.blake2b(b"%d %d" % pair, digest_size=8).digest()
        for pair in zip(seeds, positions, strict=True)
    )
    keys = mx.array(np.frombuffer(digests, np.uint32).reshape(-1, 2))
    uniform = mx.vmap(lambda key: mx.random.uniform(shape=logits.shape[-1:], key=key))(keys)
    return gumbel_max(logits, uniform)


def gumbel_max(logits: mx.array, uniform: mx.array) -> mx.array:
    # Floats are dense near 0, so the noise's long tail is put there. Clipping keeps the
    # noise finite, so that an excluded token never wins.
    noise = -mx.log(-mx.log1p(-mx.clip(uniform, 2.0**-32, 1 - 2.0**-24)))
    return mx.argmax(logits + noise, axis=-1).astype(mx.int32)
