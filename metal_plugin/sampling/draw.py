"""Draws tokens by the Gumbel-max trick: the token with the largest logit plus noise wins.

The noise depends only on the request's seed and the token's position, so a seeded request gets
the same tokens in any batch.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from metal_plugin.sampling.filters import DrawParams, apply_filters, column, top_k_ids

# A smaller top-p would need too many draws to reject from, so its row is sorted instead.
_MIN_TOP_P_WITHOUT_SORT = 0.5
# The chance that every draw is rejected. It is below what float32 resolves.
_MISS_CHANCE = 1e-8

# Maps logits, each row's parameters and each row's position to one token id for each row.
_DrawMethod = Callable[[mx.array, Sequence[DrawParams], Sequence[int]], mx.array]


def draw(logits: mx.array, settings: Sequence[DrawParams], positions: Sequence[int]) -> mx.array:
    """Return [rows] int32 token ids, one drawn from each row of [rows, vocab_size] logits.

    `positions` says where in its sequence each new token goes. Rows are grouped by the filters
    that they use, so that a row never pays for a sort that only another row needs.
    """
    # The key is (method, uses top-k, uses top-p), and the value lists the rows.
    groups: defaultdict[tuple[_DrawMethod, bool, bool], list[int]] = defaultdict(list)
    for row, params in enumerate(settings):
        if not params.temperature or params.top_k == 1:
            groups[_greedy, False, False].append(row)
        elif not params.top_k and _MIN_TOP_P_WITHOUT_SORT <= params.top_p < 1:
            groups[_by_rejection, False, False].append(row)
        else:
            groups[_by_filtering, params.top_k > 0, params.top_p < 1].append(row)
    if len(groups) == 1:
        ((method, *_),) = groups
        return method(logits, settings, positions)
    # An argmax over all the rows is cheaper than copying out the greedy ones first.
    greedy_rows = groups.pop((_greedy, False, False), None)
    token_ids = _greedy(logits, (), ()) if greedy_rows else mx.zeros(len(settings), mx.int32)
    for (method, *_), rows in groups.items():
        indices = mx.array(rows)
        token_ids[indices] = method(
            logits[indices], [settings[row] for row in rows], [positions[row] for row in rows]
        )
    return token_ids


def _greedy(logits: mx.array, settings: Sequence[DrawParams], positions: Sequence[int]) -> mx.array:
    return mx.argmax(logits, axis=-1).astype(mx.int32)


def _by_filtering(
    logits: mx.array, settings: Sequence[DrawParams], positions: Sequence[int]
) -> mx.array:
    """Mask the tokens that the filters exclude, and draw among the rest."""
    logits = apply_filters(logits, settings)
    return mx.argmax(logits + _noise(logits, settings, positions), axis=-1).astype(mx.int32)


def _by_rejection(
    logits: mx.array, settings: Sequence[DrawParams], positions: Sequence[int]
) -> mx.array:
    """Draw with top-p and no sort. The result is the token that `_by_filtering` would give.

    That is the token with the largest noisy logit in the nucleus, so it is almost always among
    the few with the largest of all. A token is outside the nucleus if the likelier ones already
    hold top_p, and a binary search finds the least likely of the few that is inside. If none is,
    the result is the likeliest token.
    """
    logits = apply_filters(logits, [params._replace(top_p=1.0) for params in settings])
    weights = mx.exp(logits - logits.max(axis=-1, keepdims=True))
    nucleus = column([params.top_p for params in settings]) * weights.sum(axis=-1, keepdims=True)
    # The chance that n draws without replacement all miss the nucleus is at most (1 - top_p)**n.
    num_needed = math.log(_MISS_CHANCE) / math.log(1 - min(params.top_p for params in settings))
    num_halvings = math.ceil(num_needed).bit_length()
    count = min(2**num_halvings - 1, logits.shape[-1])
    token_ids = top_k_ids(logits + _noise(logits, settings, positions), count)
    drawn_logits = mx.take_along_axis(logits, token_ids, axis=-1)
    descending = -mx.sort(-drawn_logits, axis=-1)

    last_inside, least = mx.full((len(settings), 1), -1), mx.array(mx.inf)
    for halving in reversed(range(num_halvings)):
        middle = mx.minimum(last_inside + 2**halving, count - 1)
        logit = mx.take_along_axis(descending, middle, axis=-1)
        is_inside = (weights * (logits > logit)).sum(axis=-1, keepdims=True) < nucleus
        last_inside = mx.where(is_inside, middle, last_inside)
        least = mx.where(is_inside, logit, least)
    first = mx.argmax(drawn_logits >= least, axis=-1, keepdims=True)
    drawn = mx.take_along_axis(token_ids, first, axis=-1)[:, 0]
    return mx.where(last_inside[:, 0] >= 0, drawn, _greedy(logits, (), ()))


def _noise(logits: mx.array, settings: Sequence[DrawParams], positions: Sequence[int]) -> mx.array:
    """Return Gumbel noise of the logits' shape. A row's key is a hash of its seed and position."""
    digests = b"".join(
        hashlib.blake2b(b"%d %d" % (params.seed, position), digest_size=8).digest()
        for params, position in zip(settings, positions, strict=True)
    )
    keys = mx.array(np.frombuffer(digests, np.uint32).reshape(-1, 2))
    return gumbel(mx.vmap(lambda key: mx.random.uniform(shape=logits.shape[-1:], key=key))(keys))


def gumbel(uniform: mx.array) -> mx.array:
    """Turn uniform samples from [0, 1] into standard Gumbel noise.

    Floats are densest near 0, so that end of the interval maps to the noise's long tail. Clipping
    keeps the noise finite, so that a token whose logit is minus infinity never wins.
    """
    return -mx.log(-mx.log1p(-mx.clip(uniform, 2.0**-32, 1 - 2.0**-24)))
