"""What one request's parameters do to its logits, ahead of the draw.

A processor sees each sampled token while that is still on the device, so none of them makes
the host wait.
"""

import copy
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from vllm.sampling_params import SamplingParams


class LogitsProcessor:
    def apply(self, logits: mx.array, num_output: int) -> mx.array:
        """`logits` is one float32 row, for the token after `num_output` others."""
        raise NotImplementedError

    def observe(self, token: mx.array) -> None:
        """The token that was sampled, as a scalar. Rebinds, so that a copy is unaffected."""


class Bias(LogitsProcessor):
    """`allowed_token_ids` and `logit_bias`."""

    def __init__(self, params: SamplingParams, vocabulary: int) -> None:
        bias = np.zeros(vocabulary, np.float32)
        if params.allowed_token_ids:
            bias[:] = -np.inf
            bias[params.allowed_token_ids] = 0
        for token, value in (params.logit_bias or {}).items():
            bias[token] += value
        self._bias = mx.array(bias)

    def apply(self, logits: mx.array, num_output: int) -> mx.array:
        return logits + self._bias


class MinTokens(LogitsProcessor):
    def __init__(self, params: SamplingParams, vocabulary: int) -> None:
        self._count, self._has_grammar = params.min_tokens, params.structured_outputs is not None
        self._stops = mx.array(np.isin(np.arange(vocabulary), list(params.all_stop_token_ids)))

    def apply(self, logits: mx.array, num_output: int) -> mx.array:
        if num_output >= self._count:
            return logits
        masked = mx.where(self._stops, -mx.inf, logits)
        # A grammar that is complete allows nothing but a stop.
        return mx.where(masked.max() == -mx.inf, logits, masked) if self._has_grammar else masked


class Penalties(LogitsProcessor):
    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], output: Sequence[int], vocabulary: int
    ) -> None:
        amounts = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        self._amounts = [mx.array(amount, mx.float32) for amount in amounts]
        self._in_prompt = mx.array(_counts(prompt, vocabulary) > 0)
        self._counts = mx.array(_counts(output, vocabulary).astype(np.float32))

    def apply(self, logits: mx.array, num_output: int) -> mx.array:
        return _penalize(logits, self._in_prompt, self._counts, *self._amounts)

    def observe(self, token: mx.array) -> None:
        self._counts = self._counts.at[token].add(1)


@mx.compile
def _penalize(
    logits: mx.array,
    in_prompt: mx.array,
    counts: mx.array,
    repetition: mx.array,
    frequency: mx.array,
    presence: mx.array,
) -> mx.array:
    repeated = mx.where(logits > 0, logits / repetition, logits * repetition)
    logits = mx.where(in_prompt | (counts > 0), repeated, logits)
    return logits - (frequency * counts + presence * (counts > 0))


def _counts(tokens: Sequence[int], vocabulary: int) -> np.ndarray:
    return np.bincount(np.array(tokens, np.int64), minlength=vocabulary)[:vocabulary]


class Tail:
    """A sequence's latest tokens, to match some patterns against."""

    def __init__(self, patterns: Sequence[Sequence[int]], tokens: Sequence[int]) -> None:
        width = max(1, *map(len, patterns))
        self._patterns = mx.array([[-1] * (width - len(p)) + list(p) for p in patterns])
        self._tokens = mx.array(([-1] * width + list(tokens[-width:]))[-width:])

    def pushed(self, token: mx.array) -> "Tail":
        tail = copy.copy(self)
        tail._tokens = mx.concatenate([self._tokens[1:], token[None]])
        return tail

    def matches(self) -> mx.array:
        """Whether the sequence ends in each pattern."""
        return ((self._patterns == self._tokens) | (self._patterns < 0)).all(axis=-1)


class BadWords(LogitsProcessor):
    def __init__(self, words: Sequence[Sequence[int]], output: Sequence[int]) -> None:
        self._tail = Tail([word[:-1] for word in words], output)
        self._last_tokens = mx.array([word[-1] for word in words])

    def apply(self, logits: mx.array, num_output: int) -> mx.array:
        return logits.at[self._last_tokens].add(mx.where(self._tail.matches(), -mx.inf, 0.0))

    def observe(self, token: mx.array) -> None:
        self._tail = self._tail.pushed(token)


def processors_for(
    params: SamplingParams, tokens: Sequence[int], prompt_len: int, vocabulary: int
) -> list[LogitsProcessor]:
    """In vLLM's order."""
    output = tokens[prompt_len:]
    processors: list[LogitsProcessor] = []
    if params.allowed_token_ids or params.logit_bias:
        processors.append(Bias(params, vocabulary))
    if params.min_tokens > len(output):
        processors.append(MinTokens(params, vocabulary))
    if params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty:
        processors.append(Penalties(params, tokens[:prompt_len], output, vocabulary))
    # A tokenizer can know tokens that the model cannot produce.
    if words := [word for word in params.bad_words_token_ids or () if word[-1] < vocabulary]:
        processors.append(BadWords(words, output))
    return processors
