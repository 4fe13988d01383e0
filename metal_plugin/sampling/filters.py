"""Temperature, min-p, top-k and top-p, for a batch in which each row has its own values."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from vllm.sampling_params import SamplingParams, SamplingType

_GROUP_SIZE = 64  # `top_k_ids` divides the vocabulary into groups of this many tokens.


class DrawParams(NamedTuple):
    """The part of a request's `SamplingParams` that the filters and the draw read."""

    temperature: float  # 0 means greedy.
    min_p: float
    top_k: int  # 0 turns the filter off.
    top_p: float
    seed: int

    @classmethod
    def of(cls, params: SamplingParams, rng: np.random.Generator) -> "DrawParams":
        """Read a request's parameters. A request with no seed gets one from `rng`."""
        seed = int(rng.integers(2**63)) if params.seed is None else params.seed
        temperature = 0.0 if params.sampling_type is SamplingType.GREEDY else params.temperature
        return cls(temperature, params.min_p, max(params.top_k, 0), params.top_p, seed)


def apply_filters(logits: mx.array, settings: Sequence[DrawParams]) -> mx.array:
    """Apply each row's temperature, min-p, top-k and top-p, in that order.

    The result is [rows, vocab_size] in float32, with minus infinity for the excluded tokens.
    """
    logits = logits.astype(mx.float32) / column([params.temperature or 1.0 for params in settings])
    if any(params.min_p for params in settings):
        min_p = column([params.min_p for params in settings])
        threshold = logits.max(axis=-1, keepdims=True) + mx.log(min_p)
        logits = mx.where(logits < threshold, -mx.inf, logits)

    vocab_size = logits.shape[-1]
    top_k = [min(params.top_k or vocab_size, vocab_size) for params in settings]
    if min(top_k) == vocab_size and all(params.top_p == 1 for params in settings):
        return logits
    max_k = max(top_k)
    ascending = mx.take_along_axis(logits, top_k_ids(logits, max_k)[:, ::-1], axis=-1)
    threshold = mx.take_along_axis(ascending, max_k - column(top_k), axis=-1)
    if any(params.top_p < 1 for params in settings):
        # Drop the least likely tokens that together hold at most 1 - top_p, but never the best.
        in_top_k = mx.arange(max_k) >= max_k - column(top_k)
        probs = mx.softmax(mx.where(in_top_k, ascending, -mx.inf), axis=-1)
        droppable = column([1 - params.top_p if params.top_p < 1 else -1.0 for params in settings])
        num_dropped = (mx.cumsum(probs, axis=-1) <= droppable).sum(axis=-1, keepdims=True)
        least_kept = mx.take_along_axis(ascending, mx.minimum(num_dropped, max_k - 1), axis=-1)
        threshold = mx.maximum(threshold, least_kept)
    return mx.where(logits < threshold, -mx.inf, logits)


def top_k_ids(logits: mx.array, k: int) -> mx.array:
    """Return the [rows, k] token ids of each row's `k` largest logits, largest first.

    `mx.argpartition` is a full sort on Metal. The `k` largest logits all lie in the `k` groups
    of tokens that have the largest maxima, so this sorts only those groups.
    """
    num_rows, vocab_size = logits.shape
    if 4 * k * _GROUP_SIZE > vocab_size:
        return mx.argsort(-logits, axis=-1)[:, :k].astype(mx.int32)
    if vocab_size % _GROUP_SIZE:
        logits = mx.pad(logits, [(0, 0), (0, -vocab_size % _GROUP_SIZE)], constant_values=-mx.inf)
    maxima = logits.reshape(num_rows, -1, _GROUP_SIZE).max(axis=-1)
    # The chosen groups go back into the order of their token ids, so that a tie goes to the
    # lower id and the padding comes last.
    groups = mx.sort(mx.argsort(-maxima, axis=-1)[:, :k], axis=-1).astype(mx.int32)
    token_ids = (groups[:, :, None] * _GROUP_SIZE + mx.arange(_GROUP_SIZE)).reshape(num_rows, -1)
    order = mx.argsort(-mx.take_along_axis(logits, token_ids, axis=-1), axis=-1)[:, :k]
    return mx.take_along_axis(token_ids, order, axis=-1)


def column(values: list[float] | list[int]) -> mx.array:
    """Return one value for each row as a [rows, 1] array, which broadcasts against logits."""
    return mx.array(values)[:, None]
