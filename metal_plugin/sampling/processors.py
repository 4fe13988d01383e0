"""The built-in logits processors, which apply one request's parameters ahead of the draw.

A processor keeps its history in MLX arrays and sees each sampled token while that token is still
on the device, so no processor makes the host wait.
"""

import copy
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from vllm.sampling_params import SamplingParams


class LogitsProcessor:
    """Changes the logits of one request, and keeps whatever history it needs for that."""

    def apply(self, logits: mx.array, output_len: int) -> mx.array:
        """Return the processed form of one row of float32 logits, of shape [vocab_size].

        `output_len` is the number of output tokens that precede the one about to be sampled.
        """
        raise NotImplementedError

    def observe(self, token: mx.array) -> None:
        """Record the sampled token id, which is a scalar array.

        An implementation must rebind its attributes and never change them in place, because
        speculative decoding keeps a shallow copy of the processor for each draft token.
        """


class LogitBias(LogitsProcessor):
    """Applies `allowed_token_ids` and `logit_bias`, as one vector that is added to the logits."""

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        bias = np.zeros(vocab_size, np.float32)
        if params.allowed_token_ids:
            bias[:] = -np.inf
            bias[params.allowed_token_ids] = 0
        for token_id, value in (params.logit_bias or {}).items():
            bias[token_id] += value
        self._bias = mx.array(bias)

    def apply(self, logits: mx.array, output_len: int) -> mx.array:
        return logits + self._bias


class MinTokens(LogitsProcessor):
    """Masks the stop tokens until the request has `min_tokens` tokens of output."""

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        self._min_tokens = params.min_tokens
        self._has_grammar = params.structured_outputs is not None
        self._is_stop = token_mask(list(params.all_stop_token_ids), vocab_size)

    def apply(self, logits: mx.array, output_len: int) -> mx.array:
        if output_len >= self._min_tokens:
            return logits
        masked = mx.where(self._is_stop, -mx.inf, logits)
        # A completed grammar allows only stop tokens, and masking those would leave no token.
        return mx.where(masked.max() == -mx.inf, logits, masked) if self._has_grammar else masked


def token_mask(token_ids: Sequence[int], vocab_size: int) -> mx.array:
    """Return a [vocab_size] boolean array that is true at each of `token_ids`."""
    mask: np.ndarray = np.isin(np.arange(vocab_size), token_ids)
    return mx.array(mask)


class Penalties(LogitsProcessor):
    """Applies the repetition, frequency and presence penalties."""

    def __init__(
        self,
        params: SamplingParams,
        prompt_token_ids: Sequence[int],
        output_token_ids: Sequence[int],
        vocab_size: int,
    ) -> None:
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        self._penalties = [mx.array(penalty, mx.float32) for penalty in penalties]
        prompt_mask: np.ndarray = _bin_counts(prompt_token_ids, vocab_size) > 0
        self._prompt_mask = mx.array(prompt_mask)
        self._output_counts = mx.array(_bin_counts(output_token_ids, vocab_size).astype(np.float32))

    def apply(self, logits: mx.array, output_len: int) -> mx.array:
        return _apply_penalties(logits, self._prompt_mask, self._output_counts, *self._penalties)

    def observe(self, token: mx.array) -> None:
        self._output_counts = self._output_counts.at[token].add(1)


@mx.compile
def _apply_penalties(
    logits: mx.array,
    prompt_mask: mx.array,
    output_counts: mx.array,
    repetition: mx.array,
    frequency: mx.array,
    presence: mx.array,
) -> mx.array:
    penalized = mx.where(logits > 0, logits / repetition, logits * repetition)
    logits = mx.where(prompt_mask | (output_counts > 0), penalized, logits)
    return logits - (frequency * output_counts + presence * (output_counts > 0))


def _bin_counts(token_ids: Sequence[int], vocab_size: int) -> np.ndarray:
    """Return how often each token occurs, as [vocab_size]. Larger ids are left out."""
    return np.bincount(np.array(token_ids, np.int64), minlength=vocab_size)[:vocab_size]


class SuffixMatcher:
    """Tells, on the device, which of some token patterns a growing sequence ends with.

    It keeps only as many of the latest tokens as the longest pattern has. Shorter patterns are
    padded on the left with -1, which matches any token.
    """

    def __init__(self, patterns: Sequence[Sequence[int]], token_ids: Sequence[int]) -> None:
        width = max(1, *map(len, patterns))
        self._patterns = mx.array([[-1] * (width - len(ids)) + list(ids) for ids in patterns])
        self._suffix = mx.array(([-1] * width + list(token_ids[-width:]))[-width:])

    def appended(self, token: mx.array) -> "SuffixMatcher":
        """Return a matcher for the sequence with one more token. This matcher is unchanged."""
        matcher = copy.copy(self)
        matcher._suffix = mx.concatenate([self._suffix[1:], token[None]])
        return matcher

    def matches(self) -> mx.array:
        """Return [num_patterns] booleans, true where the sequence ends with that pattern."""
        return ((self._patterns == self._suffix) | (self._patterns < 0)).all(axis=-1)


class BadWords(LogitsProcessor):
    """Masks the last token of a bad word whenever the output ends with the rest of that word."""

    def __init__(self, bad_words: Sequence[Sequence[int]], output_token_ids: Sequence[int]) -> None:
        self._prefixes = SuffixMatcher([word[:-1] for word in bad_words], output_token_ids)
        self._last_ids = mx.array([word[-1] for word in bad_words])

    def apply(self, logits: mx.array, output_len: int) -> mx.array:
        return logits.at[self._last_ids].add(mx.where(self._prefixes.matches(), -mx.inf, 0.0))

    def observe(self, token: mx.array) -> None:
        self._prefixes = self._prefixes.appended(token)


def build_processors(
    params: SamplingParams, token_ids: Sequence[int], prompt_len: int, vocab_size: int
) -> list[LogitsProcessor]:
    """Return the processors that a request needs, in the order in which vLLM applies them.

    `token_ids` holds the prompt, and then any output from before a preemption.
    """
    output_token_ids = token_ids[prompt_len:]
    processors: list[LogitsProcessor] = []
    if params.allowed_token_ids or params.logit_bias:
        processors.append(LogitBias(params, vocab_size))
    if params.min_tokens > len(output_token_ids):
        processors.append(MinTokens(params, vocab_size))
    if params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty:
        processors.append(Penalties(params, token_ids[:prompt_len], output_token_ids, vocab_size))
    # A tokenizer can know tokens that the model cannot produce, and those need no masking.
    if bad_words := [word for word in params.bad_words_token_ids or () if word[-1] < vocab_size]:
        processors.append(BadWords(bad_words, output_token_ids))
    return processors
