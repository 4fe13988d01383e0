"""Drafts the tokens that followed the last time that a request's latest tokens occurred in it."""

from array import array
from itertools import cycle, islice

import mlx.core as mx

from metal_plugin.cache.pool import KVPool
from metal_plugin.features.spec_decode.drafter import Drafter, Drafts, DraftState, NumDrafts

_TOKEN_BYTES = array("i").itemsize


class NgramDrafter(Drafter):
    def __init__(self, prompt_lookup_min: int, prompt_lookup_max: int) -> None:
        self._lengths = range(prompt_lookup_min, prompt_lookup_max + 1)

    def may_propose(self, state: DraftState) -> bool:
        """Waiting for the last token is worthwhile only if the ones before it already match."""
        return _end_of_match(state, self._lengths[0]) is not None

    def propose(self, num_drafts: NumDrafts, pool: KVPool) -> Drafts:
        drafts = {}
        for state, count in num_drafts.items():
            ends = (_end_of_match(state, length) for length in reversed(self._lengths))
            if start := next(filter(None, ends), None):
                # If what follows the match reaches the end of the text, the text is repeating.
                following = cycle(state.request.token_ids[start : start + count])
                drafts[state] = mx.array(list(islice(following, count)))
        return drafts


def _end_of_match(state: DraftState, length: int) -> int | None:
    """Find the request's last `length` tokens earlier in it. Returns the index after them."""
    text = state.token_bytes
    text += array("i", state.request.token_ids[len(text) // _TOKEN_BYTES :]).tobytes()
    pattern, stop = text[-length * _TOKEN_BYTES :], len(text) - _TOKEN_BYTES
    while (found := text.rfind(pattern, 0, stop)) >= 0:
        if not found % _TOKEN_BYTES:  # Otherwise the bytes match across the tokens' boundaries.
            return found // _TOKEN_BYTES + length
        stop = found + len(pattern) - 1
    return None
