"""How many drafts are worth checking. Costs are in passes of the target over one row."""

from dataclasses import dataclass

MAX_ROWS = 32  # of a step with drafts. Beyond that a step is bound by arithmetic, not by memory.
# Estimates for a GPU that is bound by memory
_ROW = 0.12  # a further row
_WAIT = 0.15  # the device idles while the host reads one step and builds the next

_PRIOR_HITS, _PRIOR_MISSES = 1.6, 0.4
_KEPT_PER_TRY = 0.9
_KEPT_PER_STEP = 0.997  # A request that has stopped drafting tries again every few dozen tokens.


@dataclass(slots=True)
class Acceptance:
    """The chance that a request's draft is accepted, given that those before it were."""

    hits: float = 0.0
    misses: float = 0.0

    def observe(self, drafted: int, accepted: int) -> None:
        kept = _KEPT_PER_TRY if drafted else _KEPT_PER_STEP
        self.hits = kept * self.hits + accepted
        self.misses = kept * self.misses + (accepted < drafted)

    def worthwhile(self, limit: int, num_streams: int, draft_cost: float) -> int:
        """The number of drafts, up to `limit`, that gives the most tokens for the time."""
        hits = self.hits + _PRIOR_HITS
        chance = hits / (hits + self.misses + _PRIOR_MISSES)
        each = draft_cost + _ROW * num_streams / (1 + _ROW * (num_streams - 1))
        best, best_speed, tokens = 0, 1.0, 1.0
        for count in range(1, limit + 1):
            tokens += chance**count
            if (speed := tokens / (1 + _WAIT + count * each)) > best_speed:
                best, best_speed = count, speed
        return best
