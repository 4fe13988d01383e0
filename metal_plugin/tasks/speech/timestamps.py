"""Whisper's rules for writing timestamps. vLLM drops the text that no pair of them encloses."""

from collections.abc import Sequence

import mlx.core as mx
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.tokenizers.registry import cached_tokenizer_from_config

from metal_plugin.sampling.processors import LogitsProcessor
from metal_plugin.sampling.sampler import Sampler, SamplingState


class Timestamps(LogitsProcessor):
    """Segments are a time, text and a later time. The vocabulary ends with the times, in order."""

    def __init__(self, end: int, zero: int, tokens: Sequence[int]) -> None:
        """`tokens` start with the time that opens the first segment."""
        self._end, self._zero = end, zero
        self._time = mx.array(tokens[0])
        self._has_opened, self._has_closed = mx.array(True), mx.array(False)  # by the last token
        for token in tokens[1:]:
            self.observe(mx.array(token))

    def apply(self, logits: mx.array, num_output: int) -> mx.array:
        ids = mx.arange(logits.size)
        is_time = ids >= self._zero
        is_early = self._has_opened | (ids < self._time + ~self._has_closed)
        barred = mx.where(is_time, is_early, self._has_closed & (ids < self._end))
        barred |= ids == self._zero - 1  # <|notimestamps|>
        # Ending here asks for the rest of the clip to be sent again, which vLLM never does.
        barred |= self._has_opened & (ids == self._end)
        logits = mx.where(barred, -mx.inf, logits)
        # The chance of a time is spread over its neighbours, so they compete with text as one.
        is_due = mx.logsumexp(logits[self._zero :]) > logits[: self._zero].max()
        return mx.where(is_due & ~is_time, -mx.inf, logits)

    def observe(self, token: mx.array) -> None:
        is_time, follows_time = token >= self._zero, self._has_opened | self._has_closed
        self._has_opened, self._has_closed = is_time & follows_time, is_time & ~follows_time
        self._time = mx.where(is_time, token, self._time)


class TimestampSampler(Sampler):
    """Applies them where a prompt ends in a time, as those for `verbose_json` do."""

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        tokenizer = cached_tokenizer_from_config(config.model_config)
        self._end = tokenizer.eos_token_id
        self._zero = tokenizer.convert_tokens_to_ids("<|notimestamps|>") + 1

    def add_request(
        self, request_id: str, params: SamplingParams, tokens: list[int], prompt_len: int
    ) -> SamplingState:
        sampling = super().add_request(request_id, params, tokens, prompt_len)
        if tokens[prompt_len - 1] >= self._zero:
            sampling.processors.append(Timestamps(self._end, self._zero, tokens[prompt_len - 1 :]))
        return sampling
