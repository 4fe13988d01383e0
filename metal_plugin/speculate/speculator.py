"""Decides who drafts in a step, and how far."""

from collections.abc import Sequence

from vllm.config import VllmConfig

from metal_plugin.cache.layers import Layer, StateLayer
from metal_plugin.speculate.drafter import Drafter, Stream
from metal_plugin.speculate.pacing import MAX_ROWS


class Speculator:
    def __init__(self, drafter: Drafter, layers: Sequence[Layer], config: VllmConfig) -> None:
        self.drafter, self.max_drafts = drafter, config.num_speculative_tokens
        cache = config.cache_config
        # A recurrent state is cached for the end of a block, so no step may run past one.
        has_states = any(isinstance(layer, StateLayer) for layer in layers)
        self._stop_every = cache.block_size if has_states and cache.enable_prefix_caching else 0
        # Only the asynchronous scheduler asks for the drafts before it makes a grammar's masks.
        self._takes_grammars = config.scheduler_config.async_scheduling
        self._context = config.speculative_config.draft_model_config.max_model_len

    def plan(self, room: dict[Stream, int], num_streams: int, num_rows: int) -> dict[Stream, int]:
        """The drafts to ask for, most first. `room` is what the scheduler has allowed each."""
        spare = (MAX_ROWS - num_rows) // max(len(room), 1)
        if spare <= 0:
            return {}
        counts = {}
        for stream, allowed in room.items():
            limit, acceptance = min(allowed, spare, self._limit(stream)), stream.drafting.acceptance
            count = acceptance.worthwhile(limit, num_streams, self.drafter.cost)
            if count and self.drafter.may_propose(stream):
                counts[stream] = count
        return dict(sorted(counts.items(), key=lambda item: -item[1]))

    def _limit(self, stream: Stream) -> int:
        params, end = stream.sampling.params, stream.num_computed + 1
        if params.structured_outputs is not None and not self._takes_grammars:
            return 0
        limit = min(self._context, stream.sampling.prompt_len + params.max_tokens - 1) - end
        return min(limit, -end % self._stop_every) if self._stop_every else limit
