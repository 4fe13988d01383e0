"""From the times at which tokens arrived to the figures that are reported."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median


@dataclass
class Reply:
    """Times are those of `time.perf_counter`."""

    sent: float
    arrivals: list[tuple[float, float]] = field(default_factory=list)  # (time, number of tokens)
    tokens: list[int] = field(default_factory=list)  # empty over HTTP

    def add(self, now: float, tokens: Sequence[int]) -> None:
        if tokens:
            self.arrivals.append((now, len(tokens)))
            self.tokens += tokens


Turns = list[list[Reply]]  # [turn][stream]


def figures_of(turns: Turns) -> dict[str, float]:
    """One round's figures. Replies of under three pieces have no decode rate or latency."""
    replies = [reply for turn in turns for reply in turn]
    tokens = sum(count for reply in replies for _, count in reply.arrivals)
    wall = max(r.arrivals[-1][0] for r in replies) - min(r.sent for r in replies)
    figures = {
        "output_tokens": round(tokens),
        "tokens_per_s": tokens / wall,
        "tokens_per_pass": tokens / sum(len(reply.arrivals) for reply in replies),
        "ttft_ms": 1000 * median(r.arrivals[0][0] - r.sent for r in replies),
    }
    decoded = decoding = 0.0
    for turn in turns:
        start = max(r.arrivals[0][0] for r in turn)
        # Our last token comes early, with no step to submit ahead of it, and would flatter us.
        stop = max([start, *(now for r in turn for now, _ in r.arrivals[:-1])])
        decoded += sum(count for r in turn for now, count in r.arrivals if start < now <= stop)
        decoding += stop - start
    if decoding:
        gaps = ((b - a) / count for r in replies for (a, _), (b, count) in pairwise(r.arrivals))
        figures |= {"decode_tokens_per_s": decoded / decoding, "itl_ms": 1000 * median(gaps)}
    return figures


def spread(values: Iterable[float]) -> dict[str, float]:
    ordered = sorted(values)
    return {"median": median(ordered), "min": ordered[0], "max": ordered[-1]}


def summary(rounds: Sequence[dict[str, float]]) -> dict[str, dict[str, float]]:
    """The spread of each figure that every round has."""
    names = (name for name in rounds[0] if all(name in figures for figures in rounds))
    return {name: spread(figures[name] for figures in rounds) for name in names}
