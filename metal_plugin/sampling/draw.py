"""The draw, by the Gumbel trick. Its noise depends only on the seed and the token's position."""

import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from metal_plugin.sampling.filters import DrawParams, column, shape_logits

_MIN_TOP_P_WITHOUT_SORT = 0.5
_MISS_CHANCE = 1e-8  # below what float32 probabilities resolve

Method = Callable[[mx.array, Sequence[DrawParams], Sequence[int]], mx.array]


def draw(logits: mx.array, settings: Sequence[DrawParams], positions: Sequence[int]) -> mx.array:
    """One token for each row. Rows are grouped so that each pays only for its own settings."""
    groups: defaultdict[tuple[Method, bool, bool], list[int]] = defaultdict(list)
    for row, own in enumerate(settings):
        if not own.temperature or own.top_k == 1:
            groups[_greedy, False, False].append(row)
        elif not own.top_k and _MIN_TOP_P_WITHOUT_SORT <= own.top_p < 1:
            groups[_by_rejection, False, False].append(row)
        else:
            groups[_by_filtering, own.top_k > 0, own.top_p < 1].append(row)
    if len(groups) == 1:
        ((method, *_),) = groups
        return method(logits, settings, positions)
    # Cheaper for all the rows than copying out the greedy ones.
    has_greedy = groups.pop((_greedy, False, False), None)
    tokens = _greedy(logits, (), ()) if has_greedy else mx.zeros(len(settings), mx.int32)
    for (method, *_), rows in groups.items():
        index = mx.array(rows)
        chosen = ([values[row] for row in rows] for values in (settings, positions))
        tokens[index] = method(logits[index], *chosen)  # type: ignore[arg-type]
    return tokens


def _greedy(logits: mx.array, settings: Sequence[DrawParams], positions: Sequence[int]) -> mx.array:
    return mx.argmax(logits, axis=-1).astype(mx.int32)


def _by_filtering(
    logits: mx.array, settings: Sequence[DrawParams], positions: Sequence[int]
) -> mx.array:
    logits = shape_logits(logits, settings)
    return mx.argmax(logits + _noise(logits, settings, positions), axis=-1).astype(mx.int32)


def _by_rejection(
    logits: mx.array, settings: Sequence[DrawParams], positions: Sequence[int]
) -> mx.array:
    """Top-p with no sort, and the token that `_by_filtering` would give.

    A drawn token is outside the nucleus if the likelier ones already hold top_p. Then draw
    again among those, with the same noise. Each round shrinks the mass that is left by a
    uniform factor, so a few rounds all but always end inside.
    """
    top_p = column([own.top_p for own in settings])
    logits = shape_logits(logits, [own._replace(top_p=1.0) for own in settings])
    noisy = logits + _noise(logits, settings, positions)
    shares = mx.softmax(logits, axis=-1)
    spread = -math.log(min(own.top_p for own in settings))
    rounds = next(n for n in itertools.count(1) if spread**n / math.factorial(n) < _MISS_CHANCE)

    token = mx.argmax(noisy, axis=-1, keepdims=True)
    for remaining in range(rounds, 0, -1):
        likelier = logits > mx.take_along_axis(logits, token, axis=-1)
        outside = (shares * likelier).sum(axis=-1, keepdims=True) >= top_p
        candidates = mx.where(likelier, noisy, -mx.inf) if remaining > 1 else logits
        token = mx.where(outside, mx.argmax(candidates, axis=-1, keepdims=True), token)
    return token[:, 0].astype(mx.int32)


def _noise(logits: mx.array, settings: Sequence[DrawParams], positions: Sequence[int]) -> mx.array:
    digests = b"".join(
        hashlib.blake2b(b"%d %d" % (own.seed, position), digest_size=8).digest()
        for own, position in zip(settings, positions, strict=True)
    )
    keys = mx.array(np.frombuffer(digests, np.uint32).reshape(-1, 2))
    return gumbel(mx.vmap(lambda key: mx.random.uniform(shape=logits.shape[-1:], key=key))(keys))


def gumbel(uniform: mx.array) -> mx.array:
    # Floats are dense near 0, so the noise's long tail is put there. Clipping keeps the
    # noise finite, so that an excluded token never wins.
    return -mx.log(-mx.log1p(-mx.clip(uniform, 2.0**-32, 1 - 2.0**-24)))
