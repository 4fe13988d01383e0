"""The logits processor for `thinking_token_budget`."""

from collections.abc import Sequence

import mlx.core as mx
from vllm.config.reasoning import ReasoningConfig

from metal_plugin.sampling.processors import LogitsProcessor, SuffixMatcher

_FORCED_LOGIT = 1e9  # vLLM gives this logit to a token that must come next.


class ThinkingBudget(LogitsProcessor):
    """Ends a model's reasoning once it has taken `budget` tokens.

    From then on it forces the tokens of `reasoning_end_token_ids`, one in each step.
    """

    def __init__(self, budget: int, config: ReasoningConfig, token_ids: list[int]) -> None:
        start, end = config.reasoning_start_token_ids, config.natural_reasoning_end_token_ids
        forced = config.reasoning_end_token_ids
        self._budget = min(budget, 2**31 - 1)  # It is compared with an int32 array.
        self._markers = SuffixMatcher([start, end], token_ids)
        self._forced_ids = mx.array(forced)
        # Pattern n matches when the sequence ends with the first n of the forced tokens.
        self._forced_prefixes = SuffixMatcher([forced[:n] for n in range(len(forced))], token_ids)
        start_index = _last_index(token_ids, start)
        is_thinking = start_index > _last_index(token_ids, end)
        # The number of tokens since the start marker, or -1 while the model is not reasoning.
        self._num_spent = mx.array(len(token_ids) - start_index - len(start) if is_thinking else -1)

    def apply(self, logits: mx.array, output_len: int) -> mx.array:
        num_forced = (self._forced_prefixes.matches() * mx.arange(self._forced_ids.size)).max()
        is_next = mx.arange(logits.size) == self._forced_ids[num_forced]
        return mx.where(is_next & (self._num_spent >= self._budget), _FORCED_LOGIT, logits)

    def observe(self, token: mx.array) -> None:
        self._markers = self._markers.appended(token)
        self._forced_prefixes = self._forced_prefixes.appended(token)
        has_started, has_ended = self._markers.matches()
        num_spent = mx.where(has_started, 0, self._num_spent + (self._num_spent >= 0))
        self._num_spent = mx.where(has_ended, -1, num_spent)


def _last_index(token_ids: list[int], marker: Sequence[int]) -> int:
    """Return where the last occurrence of `marker` starts in `token_ids`, or -1 if it has none."""
    starts = range(len(token_ids) - len(marker), -1, -1)
    return next((i for i in starts if token_ids[i : i + len(marker)] == list(marker)), -1)
