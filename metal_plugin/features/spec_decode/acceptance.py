"""Estimates how many of a request's drafts will be accepted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from metal_plugin.features.spec_decode.costs import MAX_QUERY_LEN

_DRAFTER_PRIOR = 0.75
_PRIOR_TRIALS = 4  # The prior of a kind of draft weighs as much as this many trials.
_DECAY = 0.98  # Each outcome discounts the earlier ones of its kinds by this.
# A request's log-odds differ from the engine's with this variance at first, and gain this much
# with each token. So a request that has stopped drafting comes to be worth another try.
_MAX_VARIANCE, _DRIFT = 0.5, 0.004


class Forecast(NamedTuple):
    """For each of a request's possible drafts, the chance that it is accepted."""

    expected: np.ndarray
    hoped: np.ndarray  # The same, if the request is as lucky as it plausibly could be.


@dataclass(slots=True)
class Acceptance:
    """How one request differs from the engine's others, with one source of drafts."""

    offset: float = 0.0  # This is added to the log-odds of each draft.
    variance: float = _MAX_VARIANCE

    def age(self, num_tokens: int) -> None:
        self.variance = min(_MAX_VARIANCE, self.variance + _DRIFT * num_tokens)
        self.offset *= (1 - _DRIFT) ** num_tokens


class Odds:
    """The engine's chance of accepting each kind of draft, if the drafts before it were accepted.

    A drafter's kinds are the positions of its drafts, and a copy's are the lengths of its match.
    """

    def __init__(self, priors: Sequence[float], inherits: bool = False) -> None:
        """With `inherits`, the prior of each kind but the first is the chance of the one before."""
        self._priors, self._inherits = priors, inherits
        self._hits, self._trials = [0.0] * len(priors), [0.0] * len(priors)
        self._miss_odds: np.ndarray | None = None  # For each kind, misses for each hit.

    def forecast(self, acceptance: Acceptance, kinds: np.ndarray) -> Forecast:
        """Return the forecast for a run of drafts of these kinds."""
        scale = math.exp(-acceptance.offset)
        scales = np.array([[scale], [scale * math.exp(-math.sqrt(acceptance.variance))]])
        expected, hoped = (1 / (1 + scales * self._current()[kinds])).cumprod(axis=1)
        return Forecast(expected, hoped)

    def observe(self, acceptance: Acceptance, kinds: np.ndarray, num_accepted: int) -> None:
        """Learn from a run of drafts, which says nothing about those after the first rejected."""
        tried = kinds[: num_accepted + 1]
        chances = 1 / (1 + math.exp(-acceptance.offset) * self._current()[tried])
        # This is a Kalman filter's update, with the likelihood taken as Gaussian in the log-odds.
        acceptance.variance = 1 / (1 / acceptance.variance + float(chances @ (1 - chances)))
        acceptance.offset += acceptance.variance * (num_accepted - float(chances.sum()))
        for index, kind in enumerate(tried.tolist()):
            self._hits[kind] = _DECAY * self._hits[kind] + (index < num_accepted)
            self._trials[kind] = _DECAY * self._trials[kind] + 1
        self._miss_odds = None

    def _current(self) -> np.ndarray:
        if self._miss_odds is None:
            chances: list[float] = []
            for prior, hits, trials in zip(self._priors, self._hits, self._trials, strict=True):
                mean = chances[-1] if self._inherits and chances else prior
                chances.append((hits + _PRIOR_TRIALS * mean) / (trials + _PRIOR_TRIALS))
            self._miss_odds = 1 / np.clip(chances, 0.01, 0.995) - 1
        return self._miss_odds


def drafter_odds() -> Odds:
    """Return the odds of a drafter's drafts by their position, before any has been tried."""
    return Odds([_DRAFTER_PRIOR] * MAX_QUERY_LEN, inherits=True)
