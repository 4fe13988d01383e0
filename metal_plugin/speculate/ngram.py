"""Drafts what followed the last time that a request's latest tokens occurred in it."""

from array import array
from itertools import cycle, islice

import mlx.core as mx

from metal_plugin.cache.pool import KVPool
from metal_plugin.speculate.drafter import Drafter, Stream

_SIZE = array("i").itemsize


class Ngram(Drafter):
    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = range(shortest, longest + 1)

    def may_propose(self, stream: Stream) -> bool:
        """Waiting for the last token pays only if those before it already match."""
        return _find(stream, self._lengths[0]) is not None

    def propose(self, counts: dict[Stream, int], pool: KVPool) -> dict[Stream, mx.array]:
        drafts = {}
        for stream, count in counts.items():
            found = (_find(stream, length) for length in reversed(self._lengths))
            if start := next(filter(None, found), None):
                # A match that runs into the end is a loop.
                following = cycle(stream.tokens[start : start + count])
                drafts[stream] = mx.array(list(islice(following, count)))
        return drafts


def _find(stream: Stream, length: int) -> int | None:
    """Where the latest earlier occurrence of the last `length` tokens ends."""
    corpus = stream.drafting.corpus
    corpus += array("i", stream.tokens[len(corpus) // _SIZE :]).tobytes()
    pattern, stop = corpus[-length * _SIZE :], len(corpus) - _SIZE
    while (at := corpus.rfind(pattern, 0, stop)) >= 0:
        if not at % _SIZE:
            return at // _SIZE + length
        stop = at + len(pattern) - 1
    return None
