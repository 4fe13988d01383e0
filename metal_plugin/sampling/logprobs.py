"""Log-probabilities of sampled tokens and of prompts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import LogprobsTensors

from metal_plugin.sampling.filters import largest

_PROMPT_ROWS = 32  # of logits that exist at a time


class Logprobs(NamedTuple):
    """As vLLM takes them: the chosen token in column 0, then the others asked for."""

    ids: mx.array  # [rows, 1 + others]
    values: mx.array
    ranks: mx.array  # [rows], of the chosen token, from 1


def score(logits: mx.array, chosen: mx.array, others: mx.array, normalize: bool) -> Logprobs:
    ids = mx.concatenate([chosen[:, None], others], axis=-1)
    values = mx.take_along_axis(logits, ids, axis=-1)
    ranks = (logits >= values[:, :1]).sum(axis=-1)
    return Logprobs(ids, _normalized(values, logits) if normalize else values, ranks)


def top_ids(logits: mx.array, count: int) -> mx.array:
    """vLLM's -1 asks for the whole vocabulary."""
    if not count:
        return mx.zeros((logits.shape[0], 0), mx.int32)
    return largest(logits, logits.shape[-1] if count < 0 else count)


def score_sampled(
    logits: mx.array, tokens: mx.array, params: Sequence[SamplingParams], normalize: bool
) -> Logprobs:
    """Rows are as wide as the widest. vLLM reads of each only what its request asked for."""
    counts = [0 if own.logprob_token_ids else own.logprobs for own in params]
    others = top_ids(logits, -1 if -1 in counts else max(counts))
    named = [own.logprob_token_ids or [] for own in params]
    if any(named):
        width = max(others.shape[1], *map(len, named))
        ids = mx.array([ids + [0] * (width - len(ids)) for ids in named])
        others = mx.pad(others, [(0, 0), (0, width - others.shape[1])])
        others = mx.where(mx.array([[bool(ids)] for ids in named]), ids, others)
    return score(logits, tokens, others, normalize)


def _normalized(values: mx.array, logits: mx.array) -> mx.array:
    return values.astype(mx.float32) - mx.logsumexp(logits.astype(mx.float32), -1, keepdims=True)


class PromptLogprobs:
    """Scores a prompt over the chunks of its prefill. The row at position p scores token p + 1."""

    def __init__(self, params: SamplingParams, prompt: list[int], normalize: bool) -> None:
        self._params, self._prompt, self._normalize = params, prompt, normalize
        self._start = params.prompt_logprob_start or 0
        self._top: list[list[np.ndarray]] = []
        self._named: list[np.ndarray] = []

    def add_chunk(self, position: int, length: int, head: Callable[[np.ndarray], mx.array]) -> None:
        """`head` gives the logits of some of the chunk's rows. This waits for the device."""
        stop = min(position + length, len(self._prompt) - 1)
        for first in range(max(position, self._start), stop, _PROMPT_ROWS):
            last = min(first + _PROMPT_ROWS, stop)
            logits = head(np.arange(first, last) - position).astype(mx.float32)
            if (count := self._params.prompt_logprobs) is not None:
                chosen = mx.array(self._prompt[first + 1 : last + 1])
                scores = score(logits, chosen, top_ids(logits, count), self._normalize)
                self._top.append([np.array(array) for array in scores])
            if (named := self._params.prompt_logprob_token_ids) is not None:
                ids = mx.array(named[first - self._start : last - self._start])
                values = mx.take_along_axis(logits, mx.maximum(ids, 0), axis=-1)
                values = _normalized(values, logits) if self._normalize else values
                self._named.append(np.array(mx.where(ids < 0, -mx.inf, values)))

    def top(self) -> LogprobsTensors | None:
        columns = [torch.from_numpy(np.concatenate(c)) for c in zip(*self._top, strict=True)]
        return LogprobsTensors(*columns) if columns else None

    def named(self) -> torch.Tensor | None:
        return torch.from_numpy(np.concatenate(self._named)) if self._named else None
