"""Works out how many drafts are worth verifying. Costs are in passes of the target over one row."""

from dataclasses import dataclass

# A step with drafts has at most this many rows. Beyond that, it is bound by arithmetic and not by
# memory bandwidth, so a rejected draft is no longer cheap.
MAX_ROWS = 32
# These two are estimates for a GPU that is bound by memory bandwidth.
_ROW_COST = 0.12  # Each row after the first adds this.
_WAIT_COST = 0.15  # The device idles this long while the host reads a step and builds the next.

_PRIOR_HITS, _PRIOR_MISSES = 1.6, 0.4
# Old counts decay by the first factor in a step with drafts, and by the second in one without. So
# a request that has stopped drafting tries again every few dozen tokens.
_DECAY_WITH_DRAFTS, _DECAY_WITHOUT = 0.9, 0.997


@dataclass(slots=True)
class Acceptance:
    """Estimates the chance that a request's draft is accepted, given that those before it were."""

    hits: float = 0.0
    misses: float = 0.0

    def observe(self, num_drafted: int, num_accepted: int) -> None:
        decay = _DECAY_WITH_DRAFTS if num_drafted else _DECAY_WITHOUT
        self.hits = decay * self.hits + num_accepted
        self.misses = decay * self.misses + (num_accepted < num_drafted)

    def best_num_drafts(self, limit: int, num_reqs: int, draft_cost: float) -> int:
        """Return the number of drafts, up to `limit`, that gives the most tokens for the time."""
        hits = self.hits + _PRIOR_HITS
        chance = hits / (hits + self.misses + _PRIOR_MISSES)
        cost = draft_cost + _ROW_COST * num_reqs / (1 + _ROW_COST * (num_reqs - 1))
        best, best_speed, expected_tokens = 0, 1.0, 1.0
        for count in range(1, limit + 1):
            expected_tokens += chance**count
            if (speed := expected_tokens / (1 + _WAIT_COST + count * cost)) > best_speed:
                best, best_speed = count, speed
        return best
