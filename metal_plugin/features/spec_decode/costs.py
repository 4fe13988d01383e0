"""Predicts the time of a step, from a table that a Kalman filter corrects with live steps.

A step's time is the product of its *load*, a vector of what it does, with a vector of costs. Both
have an entry for each row of a step and for each row of a span, so the time can jump at any size.
Times are multiples of what a step of one row took when the filter began.
"""

import statistics
from collections.abc import Sequence

import numpy as np

from metal_plugin.step import LONG_CONTEXT, MAX_ROWS, StepTimes

MAX_QUERY_LEN = 16  # A longer span's attention counts as that of this many rows.
# The entries of a load. Entry ROWS + i is 1 if the step has more than i rows. Entry QUERIES + i has
# the contexts of the spans with more than i rows. SPANS counts the spans after the first, and WAIT
# is 1 unless the step was built while the one before it ran. PASSES is the drafter's prior time for
# one request, and PASS_REQUESTS is that of each further request, if it were drafted for alone.
ROWS, QUERIES = 0, MAX_ROWS
SPANS, WAIT, PASSES, PASS_REQUESTS = range(QUERIES + MAX_QUERY_LEN, QUERIES + MAX_QUERY_LEN + 4)
NUM_ENTRIES = PASS_REQUESTS + 1
# The prior cost of each of the last four entries, and its standard deviation.
_PRIORS = {SPANS: (0.0, 0.03), WAIT: (0.1, 0.1), PASSES: (1.0, 0.7), PASS_REQUESTS: (0.15, 0.2)}

_NOISE = 0.06  # The times of equal steps scatter by this share.
_SCALE_DRIFT = 0.015  # From one step to the next, the whole machine's speed changes by this share.
_FORGETTING = 2e-4  # With each step, this share of the prior uncertainty comes back.
_SURPRISE = 1.25  # A step that takes this many times its prediction counts only if it recurs.
_MAX_RATIO = 2.0
# An error of more standard deviations than the first brings back this share of the uncertainty.
_MAX_DEVIATIONS, _REOPENING = 3.5, 0.3
_MAX_RAISED = 4  # After a step, at most this many negative costs are raised to 0.
_NUM_FIRST = 3  # This many steps set the unit of time.


def load_of(spans: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return the load of an overlapped step. Each span is given as (context, query_len)."""
    load, num_rows, contexts = np.zeros(NUM_ENTRIES), 0, dict[int, int]()
    for context, query_len in spans:
        contexts[query_len] = contexts.get(query_len, 0) + context
        num_rows += query_len
    for query_len, context in contexts.items():
        load[QUERIES : QUERIES + min(query_len, MAX_QUERY_LEN)] += context / LONG_CONTEXT
    load[ROWS : ROWS + min(num_rows, MAX_ROWS)] = 1
    load[SPANS] = len(spans) - 1
    return load


class StepCosts:
    """The cost of each entry of a load, and how uncertain those costs are."""

    def __init__(self, table: StepTimes) -> None:
        self._costs = np.zeros(NUM_ENTRIES)
        self._prior = np.zeros((NUM_ENTRIES, NUM_ENTRIES))
        doubt = 0.6 if table.is_timed else 1.0
        rows, queries = slice(ROWS, QUERIES), slice(QUERIES, SPANS)
        self._costs[rows] = _increments(table.by_rows, MAX_ROWS)
        self._costs[queries] = _increments(table.by_query_len, MAX_QUERY_LEN)
        self._prior[rows, rows] = _covariance(MAX_ROWS, 0.15 * doubt)
        attention = max(0.02, self._costs[queries].mean())
        self._prior[queries, queries] = _covariance(MAX_QUERY_LEN, attention * doubt)
        for entry, (cost, deviation) in _PRIORS.items():
            self._costs[entry], self._prior[entry, entry] = cost, deviation**2
        self._covariance = self._prior + 0.25 * np.outer(self._costs, self._costs)
        self._first_units: list[float] = []
        # For each number of rows, whether no live step of about that size has been timed.
        self.is_untimed = np.ones(MAX_ROWS + 1, bool)
        self._unit = 0.0  # In seconds.
        # For each size of step whose latest was surprisingly slow, its time over its prediction.
        self._surprises: dict[int, float] = {}
        self._follows_surprise = False

    @property
    def awaits_repeat(self) -> bool:
        """Whether the latest step's time will count only if a step of that size confirms it."""
        return self._follows_surprise

    def predict(self, loads: np.ndarray) -> np.ndarray:
        """Return the time of each of [num_loads, NUM_ENTRIES] loads."""
        return np.maximum(loads @ self._costs, 1e-3)

    def deviation(self, loads: np.ndarray) -> np.ndarray:
        """Return the standard deviation of each load's time. A load may be a difference of two."""
        return np.sqrt(np.maximum(((loads @ self._covariance) * loads).sum(axis=-1), 0))

    def observe(self, load: np.ndarray, seconds: float) -> None:
        """Correct the costs with the time that a step took."""
        predicted, num_rows = float(self.predict(load)), int(load[ROWS:QUERIES].sum())
        if len(self._first_units) < _NUM_FIRST:
            self._first_units.append(max(seconds, 1e-9) / predicted)
            self._unit = statistics.median(self._first_units)
            return
        limit = max(_SURPRISE, 1 + 2 * float(self.deviation(load)) / predicted)
        if (ratio := self._believed(num_rows, seconds / self._unit / predicted, limit)) is None:
            return
        if ratio > 1 / _SURPRISE:
            self.is_untimed[num_rows - num_rows // 10 : num_rows + num_rows // 10 + 1] = False
        elif self.is_untimed[num_rows] and num_rows < MAX_ROWS:
            # This size may lie just before a cliff, so its cost may move to the next row.
            pair = slice(ROWS + num_rows - 1, ROWS + num_rows + 1)
            self._covariance[pair, pair] += (predicted * (1 - ratio)) ** 2 * (2 * np.eye(2) - 1)
        self._covariance += _FORGETTING * (self._prior - self._covariance)
        self._covariance += np.outer(_SCALE_DRIFT**2 * self._costs, self._costs)
        shared = self._covariance @ load
        variance = float(load @ shared) + (_NOISE * predicted * max(1, ratio)) ** 2
        error = predicted * (ratio - 1)
        if error**2 > _MAX_DEVIATIONS**2 * variance:  # The filter was too sure of itself.
            self._covariance += _REOPENING * self._prior
            variance += _REOPENING * float(load @ self._prior @ load)
            shared = self._covariance @ load
        self._costs += shared * (error / variance)
        self._covariance -= np.outer(shared, shared / variance)
        # No cost is negative. What is correlated with one makes up for its change.
        for _ in range(_MAX_RAISED):
            if self._costs[entry := self._costs.argmin()] > -1e-3:
                break
            column = self._covariance[entry]
            self._costs -= column * (self._costs[entry] / column[entry])

    def _believed(self, num_rows: int, ratio: float, limit: float) -> float | None:
        """Return the ratio of a step's time to its prediction, or None for an outlier.

        A kernel that compiles, a pause or another program slows down a single step. If the step
        was only read late, the next one seems fast.
        """
        earlier, follows_surprise = self._surprises.pop(num_rows, None), self._follows_surprise
        self._follows_surprise = ratio > limit
        if ratio > limit:
            self._surprises[num_rows] = ratio
            # Two stalls can come together, so even then one step proves only so much.
            return earlier and min(earlier, ratio, _MAX_RATIO)
        return None if follows_surprise and ratio < 1 / _SURPRISE else ratio


def _increments(times: dict[int, float], count: int) -> np.ndarray:
    """Return what each of `count` rows adds. Past the last time, rows add their average so far."""
    sizes, values = list(times), list(times.values())
    slope = (values[-1] - values[0]) / max(1, sizes[-1] - 1)
    rows = np.arange(1, count + 1)
    totals = np.interp(rows, sizes, values) + slope * np.maximum(rows - sizes[-1], 0)
    return np.diff(totals, prepend=0)


def _covariance(count: int, deviation: float) -> np.ndarray:
    """Return the prior for what rows add. They err all together, with neighbours, or alone."""
    logs = np.log(np.arange(1, count + 1))
    nearness = np.exp(-np.abs(logs[:, None] - logs))
    return deviation**2 * (0.5 + 0.3 * nearness + np.eye(count))
