"""Greedy decoding, temperature, min-p, top-k and top-p, in vLLM's order."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from vllm.sampling_params import SamplingParams, SamplingType

from metal_plugin.sampling.draw import draw


class Settings(NamedTuple):
    temperature: float  # 0 is greedy
    min_p: float
    top_k: int  # 0 is off
    top_p: float
    seed: int

    @classmethod
    def of(cls, params: SamplingParams, rng: np.random.Generator) -> "Settings":
        greedy = params.sampling_type is SamplingType.GREEDY or params.top_k == 1
        seed = int(rng.integers(2**63)) if params.seed is None else params.seed
        temperature = 0.0 if greedy else params.temperature
        return cls(temperature, params.min_p, max(params.top_k, 0), params.top_p, seed)


def sample(logits: mx.array, settings: Sequence[Settings], positions: Sequence[int]) -> mx.array:
    """One token for each row of `logits`. `positions` are those of the new tokens."""
    if not settings:
        return mx.zeros(0, mx.int32)
    tokens = mx.argmax(logits, axis=-1).astype(mx.int32)
    rows = [row for row, own in enumerate(settings) if own.temperature]
    if not rows:
        return tokens
    random = [settings[row] for row in rows]
    seeds, places = [own.seed for own in random], [positions[row] for row in rows]
    if len(rows) == len(settings):
        return draw(shape_logits(logits, random), seeds, places)
    index = mx.array(rows)
    tokens[index] = draw(shape_logits(logits[index], random), seeds, places)
    return tokens


def shape_logits(logits: mx.array, settings: Sequence[Settings]) -> mx.array:
    """Float32 logits after temperature, with minus infinity for what the filters exclude."""
    logits = logits.astype(mx.float32) / _column([own.temperature for own in settings])
    if any(own.min_p for own in settings):
        floor = logits.max(axis=-1, keepdims=True) + mx.log(_column([s.min_p for s in settings]))
        logits = mx.where(logits < floor, -mx.inf, logits)

    vocabulary = logits.shape[-1]
    top_k = [min(own.top_k or vocabulary, vocabulary) for own in settings]
    if min(top_k) == vocabulary and all(own.top_p == 1 for own in settings):
        return logits
    ascending = mx.sort(logits, axis=-1)
    floor = mx.take_along_axis(ascending, vocabulary - _column(top_k), axis=-1)
    if any(own.top_p < 1 for own in settings):
        # Drop the least likely tokens that together hold at most 1 - top_p, but never the best.
        shares = mx.softmax(mx.where(ascending < floor, -mx.inf, ascending), axis=-1)
        spare = _column([1 - own.top_p if own.top_p < 1 else -1.0 for own in settings])
        dropped = (mx.cumsum(shares, axis=-1) <= spare).sum(axis=-1, keepdims=True)
        least = mx.take_along_axis(ascending, mx.minimum(dropped, vocabulary - 1), axis=-1)
        floor = mx.maximum(floor, least)
    return mx.where(logits < floor, -mx.inf, logits)


def _column(values: Sequence[float]) -> mx.array:
    return mx.array(values)[:, None]
