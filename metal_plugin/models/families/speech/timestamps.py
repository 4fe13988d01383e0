"""Whisper's rules for writing timestamps. vLLM drops any text that no pair of them encloses."""

from collections.abc import Sequence

import mlx.core as mx
from vllm.config import ModelConfig
from vllm.tokenizers.registry import cached_tokenizer_from_config

from metal_plugin.sampling.processors import LogitsProcessor


class Timestamps(LogitsProcessor):
    """Allows only segments that consist of a time, some text and a later time.

    The vocabulary ends with the times, in order, from `first_time_id` on.
    """

    def __init__(self, eos_token_id: int, first_time_id: int, token_ids: Sequence[int]) -> None:
        """`token_ids` start with the time that opens the first segment."""
        self._eos, self._first_time = eos_token_id, first_time_id
        self._latest_time = mx.array(token_ids[0])
        # These say whether the latest token opened a segment, and whether it closed one.
        self._has_opened, self._has_closed = mx.array(True), mx.array(False)
        for token in token_ids[1:]:
            self.observe(mx.array(token))

    def apply(self, logits: mx.array, output_len: int) -> mx.array:
        ids = mx.arange(logits.size)
        is_time = ids >= self._first_time
        is_early = self._has_opened | (ids < self._latest_time + ~self._has_closed)
        barred = mx.where(is_time, is_early, self._has_closed & (ids < self._eos))
        barred |= ids == self._first_time - 1  # This is <|notimestamps|>.
        # Ending here asks for the rest of the clip to be sent again, which vLLM never does.
        barred |= self._has_opened & (ids == self._eos)
        logits = mx.where(barred, -mx.inf, logits)
        # The chance of a time is spread over its neighbours, so they compete with text as one.
        is_due = mx.logsumexp(logits[self._first_time :]) > logits[: self._first_time].max()
        return mx.where(is_due & ~is_time, -mx.inf, logits)

    def observe(self, token: mx.array) -> None:
        is_time, follows_time = token >= self._first_time, self._has_opened | self._has_closed
        self._has_opened, self._has_closed = is_time & follows_time, is_time & ~follows_time
        self._latest_time = mx.where(is_time, token, self._latest_time)


class DecodingRules:
    """Gives each request the logits processors that the model's own decoding would apply."""

    def __init__(self, model_config: ModelConfig) -> None:
        tokenizer = cached_tokenizer_from_config(model_config)
        self._eos = tokenizer.eos_token_id
        self._first_time = tokenizer.convert_tokens_to_ids("<|notimestamps|>") + 1

    def processors(self, token_ids: Sequence[int], prompt_len: int) -> list[LogitsProcessor]:
        """A prompt asks for timestamps by ending in a time, as those for `verbose_json` do."""
        if token_ids[prompt_len - 1] < self._first_time:
            return []
        return [Timestamps(self._eos, self._first_time, token_ids[prompt_len - 1 :])]
