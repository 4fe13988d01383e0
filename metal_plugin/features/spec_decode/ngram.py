"""Copies: drafts of the tokens that followed an earlier occurrence of a request's latest tokens."""

from bisect import bisect_left
from collections import defaultdict
from itertools import cycle, islice, takewhile
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from metal_plugin.cache.pool import KVPool
from metal_plugin.features.spec_decode.acceptance import Acceptance, Forecast, Odds
from metal_plugin.features.spec_decode.drafter import Drafter, Drafts, DraftState, NumDrafts

_MAX_KEY_LEN = 8  # The index's n-grams have at most this many tokens.
_MAX_CANDIDATES = 64  # A search tries this many of the latest occurrences of its n-gram.
# An entry of the index is one int64: an n-gram's hash, and below it the position after the n-gram.
_POSITION_BITS, _HASH_MASK, _MULTIPLIER = 26, 2**37 - 1, 1_000_003
# The prior chance that a match goes on for another token, from each of these lengths up.
_PRIORS = {1: 0.15, 2: 0.25, 3: 0.35, 4: 0.5, 6: 0.65, 8: 0.8, 12: 0.88, 20: 0.92, 32: 0.95}
_LONG_MATCH = max(_PRIORS)
# This maps the length of a match to the index of its prior.
_KINDS = np.searchsorted(list(_PRIORS), np.arange(_LONG_MATCH + 1), side="right") - 1
# A match of the first length that breaks has probably met an edit. For the second number of tokens,
# the text may resume within the third number of tokens after the break.
_EDITED_LEN, _MAX_INSERTED, _MAX_DELETED = 12, 16, 32
# Such a match has kinds of its own, for lengths of 0, 1, 2 and more. One of 0 is the guess that the
# edit has replaced a single token.
_RESUMED_PRIORS = (0.35, 0.6, 0.8, 0.9)


class Match(NamedTuple):
    """An earlier occurrence of the last tokens of a text."""

    end: int  # The index of the token that followed it.
    length: int  # This may fall short of the true length, from `_LONG_MATCH` tokens on.
    text_len: int
    is_resumed: bool = False  # Whether it lies just after the place where a long match broke.


class NgramIndex:
    """Finds matches in a text that grows, in a time that does not depend on its length."""

    def __init__(self, token_ids: list[int], min_len: int, max_len: int) -> None:
        """The index keeps `token_ids`, which its owner extends."""
        self._token_ids, self._min_len, self._max_len = token_ids, min_len, max_len
        self._key_len = min(min_len, _MAX_KEY_LEN)
        # The n-grams so far are hashed and sorted in bulk. The last waits for a token to follow it.
        tokens = np.array(token_ids[:-1], np.int64)
        ends = np.arange(self._key_len, len(token_ids))
        hashes = np.zeros(len(ends), np.int64)
        for offset in range(self._key_len):
            hashes = (hashes * _MULTIPLIER + tokens[offset : offset + len(ends)]) & _HASH_MASK
        self._entries = np.sort(hashes << _POSITION_BITS | ends).data
        self._later_ends: defaultdict[int, list[int]] = defaultdict(list)
        self._next_end = max(self._key_len, len(token_ids))

    def find(self, hint: int = 0) -> Match | None:
        """Return the longest match of up to `max_len` tokens, and the latest among equals.

        An n-gram may occur too often to try every place, so `hint` is the end of one more to try.
        """
        text_len = len(self._token_ids)
        if text_len <= self._min_len:
            return None
        while self._next_end < text_len:
            self._later_ends[self._hash(self._next_end)].append(self._next_end)
            self._next_end += 1
        key = self._hash(text_len)
        ends = self._later_ends.get(key, [])[: -_MAX_CANDIDATES - 1 : -1]
        first = key << _POSITION_BITS
        index = bisect_left(self._entries, first + (1 << _POSITION_BITS))
        while index and len(ends) < _MAX_CANDIDATES and self._entries[index - 1] >= first:
            index -= 1
            ends.append(self._entries[index] - first)
        best_end, best_len = 0, self._min_len - 1
        for end in (*ends, hint):
            if (length := self._match_len(end, self._max_len)) > best_len:
                best_end, best_len = end, length
                if length == self._max_len:
                    best_len = max(length, self._match_len(end, _LONG_MATCH))
                    break
        return Match(best_end, best_len, text_len) if best_end else None

    def find_among(self, ends: range) -> tuple[int, int]:
        """Return the length and the end of the longest of these matches, the first among equals."""
        lengths = [self._match_len(end, self._max_len) for end in ends]
        return max(lengths), ends[lengths.index(max(lengths))]

    def _hash(self, end: int) -> int:
        value = 0
        for token_id in self._token_ids[end - self._key_len : end]:
            value = (value * _MULTIPLIER + token_id) & _HASH_MASK
        return value

    def _match_len(self, end: int, limit: int) -> int:
        """Return how many of the tokens before `end`, up to `limit`, the text also ends with."""
        tokens, length, limit = self._token_ids, 0, min(limit, end)
        while length < limit and tokens[end - 1 - length] == tokens[-1 - length]:
            length += 1
        return length


class _Copier:
    """What is kept for one request: the index of its text, its latest match and its luck."""

    def __init__(self, index: NgramIndex) -> None:
        self.index, self.acceptance = index, Acceptance()
        self.match: Match | None = None
        self.text_len = 0  # The length of the text at the latest search.
        # Where the latest long match broke, in its source and in the text.
        self.edit: tuple[int, int] | None = None


class NgramDrafter(Drafter):
    # A prompt's placeholders for images may lie outside the vocabulary, and a copy stops at one.
    vocab_size = 2**31

    def __init__(self, prompt_lookup_min: int, prompt_lookup_max: int) -> None:
        self._lengths = (prompt_lookup_min, prompt_lookup_max)
        self.odds = Odds([*_PRIORS.values(), *_RESUMED_PRIORS])
        self._copiers: dict[DraftState, _Copier] = {}

    def forget(self, state: DraftState) -> None:
        self._copiers.pop(state, None)

    def may_propose(self, state: DraftState) -> bool:
        """Waiting for the last token is worthwhile only if the ones before it already match."""
        return self._usable_match(state, _num_unknown(state)) is not None

    def forecast(self, state: DraftState, count: int) -> Forecast:
        """Return the forecast for a copy of `count` tokens, once `may_propose` has found one."""
        copier, num_unknown = self._copiers[state], _num_unknown(state)
        assert copier.match is not None
        # A token that is still on the device must go on with the match as well.
        kinds = _kinds(copier.match, num_unknown + count)
        expected = self.odds.forecast(copier.acceptance, kinds).expected
        # Every match shows how far it held, copied or not, so there is no need to hope.
        return Forecast(expected[num_unknown:], expected[num_unknown:])

    def propose(self, num_drafts: NumDrafts, pool: KVPool) -> Drafts:
        drafts = {}
        for state, count in num_drafts.items():
            if match := self._usable_match(state):
                # If what follows the match reaches the end of the text, the text is repeating.
                following = cycle(state.request.token_ids[match.end : match.end + count])
                if ids := list(takewhile(self.vocab_size.__gt__, islice(following, count))):
                    drafts[state] = mx.array(ids)
        return drafts

    def _usable_match(self, state: DraftState, num_unknown: int = 0) -> Match | None:
        """A match that resumes a long one may be shorter than prompt_lookup_min."""
        match = self._search(state).match
        if match and (match.is_resumed or match.length + num_unknown >= self._lengths[0]):
            return match
        return None

    def _search(self, state: DraftState) -> _Copier:
        """Bring a request's match up to date, and learn how far the previous one held."""
        tokens = state.request.token_ids
        if (copier := self._copiers.get(state)) is None:
            copier = self._copiers[state] = _Copier(NgramIndex(tokens, *self._lengths))
        if not (num_new := len(tokens) - copier.text_len):
            return copier
        hint = 0
        copier.acceptance.age(num_new)
        if match := copier.match:
            held = 0
            while held < num_new and tokens[match.end + held] == tokens[match.text_len + held]:
                held += 1
            self.odds.observe(copier.acceptance, _kinds(match, num_new), held)
            hint = match.end + num_new
            if held < num_new and match.length + held >= _EDITED_LEN:
                copier.edit = (match.end + held, match.text_len + held)
        copier.match, copier.text_len = copier.index.find(hint), len(tokens)
        if copier.edit and (num_inserted := copier.text_len - copier.edit[1]) <= _MAX_INSERTED:
            start = copier.edit[0] + 1
            ends = range(start, min(start + _MAX_DELETED, len(tokens)))
            length, end = copier.index.find_among(ends)
            if length >= (copier.match.length if copier.match else num_inserted > 1):
                copier.match = Match(end, length, len(tokens), is_resumed=True)
        return copier


def _num_unknown(state: DraftState) -> int:
    """Return 1 if the request's last token is still on the device, and otherwise 0."""
    return state.request.num_computed_tokens + 1 - len(state.request.token_ids)


def _kinds(match: Match, count: int) -> np.ndarray:
    """Return the kind of each of `count` copied tokens. Each one lengthens the match."""
    lengths = np.arange(match.length, match.length + count)
    kinds = _KINDS.take(lengths, mode="clip")
    if not match.is_resumed:
        return kinds
    resumed = len(_PRIORS) + np.minimum(lengths, len(_RESUMED_PRIORS) - 1)
    return np.where(lengths < _EDITED_LEN, resumed, kinds)
