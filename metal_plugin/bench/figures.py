"""Computes throughput and latency from the times at which tokens arrived."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from metal_plugin.bench.results import FigureName, Figures, Spread


class Arrival(NamedTuple):
    """Some tokens of one reply that arrived together."""

    time: float
    num_tokens: float  # It can be a fraction for a server, whose chunks are not counted singly.


@dataclass
class Reply:
    """The record of one request. Its times come from `time.perf_counter`."""

    sent: float
    arrivals: list[Arrival] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # It stays empty for a server's reply.

    def add(self, now: float, token_ids: Sequence[int]) -> None:
        """Record that these tokens, if there are any, arrived at the time `now`."""
        if token_ids:
            self.arrivals.append(Arrival(now, len(token_ids)))
            self.token_ids += token_ids


Turns = list[list[Reply]]  # The replies of one round, indexed as [turn][stream].


def compute_figures(turns: Turns) -> Figures:
    """Return the figures of one side for one round.

    The decode rate and the inter-token latency are left out if there is no decoding to time,
    which is so when every reply came in fewer than three arrivals.
    """
    replies = [reply for turn in turns for reply in turn]
    num_tokens = sum(count for reply in replies for _, count in reply.arrivals)
    finished = max(reply.arrivals[-1].time for reply in replies)
    figures: Figures = {
        "output_tokens": round(num_tokens),
        "tokens_per_s": num_tokens / (finished - min(reply.sent for reply in replies)),
        "tokens_per_pass": num_tokens / sum(len(reply.arrivals) for reply in replies),
        "ttft_ms": 1000 * median(reply.arrivals[0].time - reply.sent for reply in replies),
    }
    decode_tokens = decode_seconds = 0.0
    for turn in turns:
        # Decoding is timed from the moment when every stream has its first token.
        start = max(reply.arrivals[0].time for reply in turn)
        # Each reply's last arrival is left out. The plugin's last token comes early, because no
        # further step has to be submitted before it is read, and counting it would flatter us.
        stop = max([start, *(time for reply in turn for time, _ in reply.arrivals[:-1])])
        arrivals = (arrival for reply in turn for arrival in reply.arrivals)
        decode_tokens += sum(count for time, count in arrivals if start < time <= stop)
        decode_seconds += stop - start
    if decode_seconds:
        figures["decode_tokens_per_s"] = decode_tokens / decode_seconds
        figures["itl_ms"] = 1000 * median(
            (later.time - earlier.time) / later.num_tokens
            for reply in replies
            for earlier, later in pairwise(reply.arrivals)
        )
    return figures


def spread(values: Iterable[float]) -> Spread:
    ordered = sorted(values)
    return {"median": median(ordered), "min": ordered[0], "max": ordered[-1]}


def summarize(rounds: Sequence[Figures]) -> dict[FigureName, Spread]:
    """Return the median and the range of each figure that every round has."""
    names = (name for name in rounds[0] if all(name in figures for figures in rounds))
    return {name: spread(figures[name] for figures in rounds) for name in names}
