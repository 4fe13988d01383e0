"""`thinking_token_budget`: closes a model's reasoning once it has run that long."""

from collections.abc import Sequence

import mlx.core as mx
from vllm.config.reasoning import ReasoningConfig

from metal_plugin.sampling.processors import LogitsProcessor, Tail

_FORCED = 1e9  # vLLM's logit for the token that must come next


class ThinkingBudget(LogitsProcessor):
    def __init__(self, budget: int, config: ReasoningConfig, tokens: list[int]) -> None:
        start, end = config.reasoning_start_token_ids, config.natural_reasoning_end_token_ids
        closing = config.reasoning_end_token_ids
        self._budget = min(budget, 2**31 - 1)
        self._markers = Tail([start, end], tokens)
        self._closing = mx.array(closing)
        self._progress = Tail([closing[:count] for count in range(len(closing))], tokens)
        opened = _last_index(tokens, start)
        thinking = opened > _last_index(tokens, end)
        self._spent = mx.array(len(tokens) - opened - len(start) if thinking else -1)

    def apply(self, logits: mx.array, num_output: int) -> mx.array:
        written = (self._progress.matches() * mx.arange(self._closing.size)).max()
        forced = (mx.arange(logits.size) == self._closing[written]) & (self._spent >= self._budget)
        return mx.where(forced, _FORCED, logits)

    def observe(self, token: mx.array) -> None:
        self._markers, self._progress = self._markers.pushed(token), self._progress.pushed(token)
        starts, ends = self._markers.matches()
        spent = mx.where(starts, 0, self._spent + (self._spent >= 0))
        self._spent = mx.where(ends, -1, spent)


def _last_index(tokens: list[int], marker: Sequence[int]) -> int:
    places = range(len(tokens) - len(marker), -1, -1)
    return next((at for at in places if tokens[at : at + len(marker)] == list(marker)), -1)
