"""Temperature, min-p, top-k and top-p, for rows with different settings."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from vllm.sampling_params import SamplingParams, SamplingType

_GROUP = 64  # tokens, in the search for the largest logits


class DrawParams(NamedTuple):
    temperature: float  # 0 is greedy
    min_p: float
    top_k: int  # 0 is off
    top_p: float
    seed: int

    @classmethod
    def of(cls, params: SamplingParams, rng: np.random.Generator) -> "DrawParams":
        seed = int(rng.integers(2**63)) if params.seed is None else params.seed
        temperature = 0.0 if params.sampling_type is SamplingType.GREEDY else params.temperature
        return cls(temperature, params.min_p, max(params.top_k, 0), params.top_p, seed)


def shape_logits(logits: mx.array, settings: Sequence[DrawParams]) -> mx.array:
    """Float32 logits after temperature, with minus infinity for what the filters exclude."""
    logits = logits.astype(mx.float32) / column([own.temperature or 1.0 for own in settings])
    if any(own.min_p for own in settings):
        floor = logits.max(axis=-1, keepdims=True) + mx.log(column([s.min_p for s in settings]))
        logits = mx.where(logits < floor, -mx.inf, logits)

    vocabulary = logits.shape[-1]
    top_k = [min(own.top_k or vocabulary, vocabulary) for own in settings]
    if min(top_k) == vocabulary and all(own.top_p == 1 for own in settings):
        return logits
    count = max(top_k)
    ascending = mx.take_along_axis(logits, largest(logits, count)[:, ::-1], axis=-1)
    floor = mx.take_along_axis(ascending, count - column(top_k), axis=-1)
    if any(own.top_p < 1 for own in settings):
        # Drop the least likely tokens that together hold at most 1 - top_p, but never the best.
        kept = mx.arange(count) >= count - column(top_k)
        shares = mx.softmax(mx.where(kept, ascending, -mx.inf), axis=-1)
        spare = column([1 - own.top_p if own.top_p < 1 else -1.0 for own in settings])
        dropped = (mx.cumsum(shares, axis=-1) <= spare).sum(axis=-1, keepdims=True)
        least = mx.take_along_axis(ascending, mx.minimum(dropped, count - 1), axis=-1)
        floor = mx.maximum(floor, least)
    return mx.where(logits < floor, -mx.inf, logits)


def largest(logits: mx.array, count: int) -> mx.array:
    """The ids of each row's `count` largest logits, best first.

    They lie in the `count` groups with the largest maxima, so only those are sorted.
    MLX's own partition is a full sort on Metal.
    """
    rows, vocabulary = logits.shape
    if 4 * count * _GROUP > vocabulary:
        return mx.argsort(-logits, axis=-1)[:, :count].astype(mx.int32)
    if vocabulary % _GROUP:
        logits = mx.pad(logits, [(0, 0), (0, -vocabulary % _GROUP)], constant_values=-mx.inf)
    maxima = logits.reshape(rows, -1, _GROUP).max(axis=-1)
    # In the order of their ids, so that a tie goes to the lower one and padding comes last.
    groups = mx.sort(mx.argsort(-maxima, axis=-1)[:, :count], axis=-1).astype(mx.int32)
    ids = (groups[:, :, None] * _GROUP + mx.arange(_GROUP)).reshape(rows, -1)
    order = mx.argsort(-mx.take_along_axis(logits, ids, axis=-1), axis=-1)[:, :count]
    return mx.take_along_axis(ids, order, axis=-1)


def column(values: Sequence[float]) -> mx.array:
    return mx.array(values)[:, None]
