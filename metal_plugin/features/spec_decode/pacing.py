"""Chooses the drafts that give a whole step the most tokens for its time.

A plan's tokens are a power mean of its requests' expected tokens. For a few requests that is nearly
the geometric mean, so one may draft as far as it gains a larger share of its speed than the others
lose together. For many it is the harmonic mean, so that a few long copies cannot hold up a batch.
With no drafter, most requests have nothing to gain, so the slowest of them weigh more still.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metal_plugin.features.spec_decode import costs
from metal_plugin.features.spec_decode.acceptance import Forecast
from metal_plugin.features.spec_decode.costs import StepCosts, load_of
from metal_plugin.step import LONG_CONTEXT, MAX_ROWS, StepTimes

# Trials of plans that are expected to be worse may lose this share of the time. What is not spent
# is saved, up to this many steps' time, which is also what an engine starts with.
_TRIAL_SHARE, _MAX_SAVED = 0.01, 6.0
_TRIAL_INTERVAL = 4  # A trial is considered once in this many steps.
# Once in this many steps, if no trial has wanted the savings, every size counts as untimed again.
_RETRIAL_INTERVAL = 256
_MIN_TRIAL_GAIN = 1.03  # A trial needs a plausible hope of being this many times as fast.
_TRIAL_DEVIATIONS = 2.5  # A time is plausibly this many standard deviations under its prediction.
# Real costs have cliffs, so a size that was never timed may take only this share of its prediction.
_UNTIMED_SHARE = 0.45
_PLAIN_TRIAL_STEPS = 3  # It takes this many steps without drafts to time one that overlaps.
_FIRST_PLAIN_STEPS = 6  # An engine's first decodes time the step that drafts have to beat.
_OVERLAPPED_SAMPLES = 8  # Of a run of overlapped steps, this many count, then one in this many.
_LARGE_BATCH = 16  # From this many requests on, the mean of their tokens is harmonic.
_LARGE_COPYING_BATCH, _MAX_COPYING_POWER = 8, 4  # With no drafter: the same size, and a cap.

Spans = Sequence[tuple[int, int]]  # The context and the query length of each span of a step.
Forecasts = dict[int, Forecast]  # These are keyed by the index of a span.


class Plan(NamedTuple):
    """How many drafts each span takes from either source. No span has both, or a count of 0."""

    copies: dict[int, int]
    drafts: dict[int, int]


class _Options(NamedTuple):
    """A series of plans, each of which has one draft more than the one before."""

    spans: np.ndarray  # The span of each added draft.
    loads: np.ndarray
    tokens: np.ndarray  # [2, num_plans], each plan's expected tokens, and its hoped ones.
    copies: Forecasts  # The spans that copy. The others take the drafter's drafts.


class Pacer:
    """Plans each step, and learns what steps cost from the moments at which they are settled."""

    def __init__(self, table: StepTimes, is_live: bool, draft_cost: float, is_block: bool) -> None:
        """Without `is_live`, no plan depends on a clock.

        `draft_cost` is the prior time of one pass of the drafter. With `is_block` that pass makes
        all the drafts, and otherwise one for each request.
        """
        self._costs, self._is_live = StepCosts(table), is_live
        self._draft_cost, self._is_block = draft_cost, is_block
        self._num_steps, self._saved = 0, _MAX_SAVED
        self._trial_loss = 0.0  # What the latest plan is expected to lose, in steps.
        self._num_plain_left = _FIRST_PLAIN_STEPS * is_live  # This many steps make no drafts.
        # For each step in flight: its load, or None if its time says nothing, and whether it was
        # built while the one before it ran.
        self._in_flight: list[tuple[np.ndarray | None, bool]] = []
        self._num_rows = 0  # The size of the latest step.
        self._num_overlapped = 0  # This many of the latest steps have overlapped.
        self._settled_at: float | None = None

    def plan(self, spans: Spans, copies: Forecasts, drafts: Forecasts) -> Plan:
        """Return the best plan for a step of these spans, or now and then one that is worth a try.

        `copies` and `drafts` have what each span could take from either source.
        """
        self._trial_loss = 0.0
        if not _free_rows(spans) or self._num_plain_left or not (copies or drafts):
            return Plan({}, {})
        plain = load_of(spans)
        power = min(1, len(spans) / _LARGE_BATCH) ** 3
        if not drafts:
            power = min(_MAX_COPYING_POWER, (len(spans) / _LARGE_COPYING_BATCH) ** 3)
        series = []
        if copies:
            series.append(self._options(spans, plain, power, copies, {}))
        better = {
            span: copy
            for span, copy in copies.items()
            if span not in drafts or copy.expected.sum() > drafts[span].expected.sum()
        }
        if drafts := {span: own for span, own in drafts.items() if span not in better}:
            series.append(self._options(spans, plain, power, better, drafts))

        loads = np.concatenate([plain[None], *(options.loads for options in series)])
        tokens, hoped = np.concatenate([[[1], [1]], *(each.tokens for each in series)], axis=1)
        times = self._costs.predict(loads)
        index = _best(tokens / times)
        if not self._num_steps % _TRIAL_INTERVAL or self._costs.awaits_repeat:
            index = self._trial(index, loads, times, tokens, hoped)
        for options in series:
            if index <= len(options.spans):
                break
            index -= len(options.spans)
        plan = Plan({}, {})
        for span in options.spans[:index].tolist():
            counts = plan.copies if span in options.copies else plan.drafts
            counts[span] = counts.get(span, 0) + 1
        return plan

    def begin_step(self, spans: Spans, num_drafts: Sequence[int], is_steady: bool) -> None:
        """Note a step that was just submitted, whose `spans` include the drafts.

        `num_drafts` has the drafter's count for each request that it drafted for. `is_steady` says
        that the step has no prefill, and that the engine was not idle before it.
        """
        load, is_overlapped = None, bool(self._in_flight)
        num_rows = sum(query_len for _, query_len in spans)
        if self._is_live and is_steady and num_rows <= MAX_ROWS:
            load = load_of(spans)
            load[costs.WAIT] = not is_overlapped
            if num_drafts:
                passes = 1 if self._is_block else max(num_drafts)
                total = len(num_drafts) if self._is_block else sum(num_drafts)
                load[costs.PASSES] = self._draft_cost * passes
                load[costs.PASS_REQUESTS] = self._draft_cost * (total - passes)
        if is_overlapped:
            # The time between two settled steps covers parts of both of those in flight. So it is
            # a step's own only if they both overlap, and are alike.
            _, was_overlapped = self._in_flight[-1]
            if not was_overlapped or load is None or num_rows != self._num_rows:
                self._in_flight[-1] = (None, was_overlapped)
        self._in_flight.append((load, is_overlapped))
        self._num_rows = num_rows

        self._num_plain_left = max(0, self._num_plain_left - is_steady)
        if self._trial_loss and num_rows == len(spans):
            self._num_plain_left = _PLAIN_TRIAL_STEPS - 1
        self._saved = min(_MAX_SAVED, self._saved + _TRIAL_SHARE - self._trial_loss)
        self._num_steps, self._trial_loss = self._num_steps + 1, 0.0
        if self._saved == _MAX_SAVED and not self._num_steps % _RETRIAL_INTERVAL:
            self._costs.is_untimed[:] = True

    def end_step(self, now: float) -> None:
        """Note that the oldest step in flight has been settled, at this time in seconds."""
        load, is_overlapped = self._in_flight.pop(0)
        self._num_overlapped = count = self._num_overlapped + 1 if is_overlapped else 0
        is_sampled = count < _OVERLAPPED_SAMPLES or not count % _OVERLAPPED_SAMPLES
        # An overlapped step that the next one waits for is settled sooner than the one before it.
        is_whole = is_overlapped == bool(self._in_flight)
        if load is not None and self._settled_at and is_sampled and is_whole:
            self._costs.observe(load, now - self._settled_at)
        self._settled_at = now

    def _options(
        self, spans: Spans, plain: np.ndarray, power: float, copies: Forecasts, drafts: Forecasts
    ) -> _Options:
        """Return the plans that add these drafts one by one, the most valuable first.

        Their tokens are the power mean whose exponent is minus `power`.
        """
        forecasts, room = copies | drafts, _free_rows(spans)
        counts = [len(forecast.expected) for forecast in forecasts.values()]
        chances = np.concatenate(list(forecasts.values()), axis=1)
        owners, starts = np.repeat(np.arange(len(counts)), counts), np.cumsum([0, *counts])
        earlier = chances.cumsum(axis=1) - chances
        earlier -= earlier[:, starts[owners]]
        gains = (1 + earlier) ** -power - (1 + earlier + chances) ** -power
        order = np.argsort(-gains[0].round(9), kind="stable")[:room]
        owners = owners[order]
        positions = order - starts[owners]
        indices, added = np.array(list(forecasts))[owners], np.arange(len(order))

        loads = np.zeros((len(order), costs.NUM_ENTRIES))
        loads[0] = plain
        # After overlapped steps, both this step and the next lose their overlap. A drafter that
        # pays will go on drafting, so for it the first loss is spread over many steps.
        loads[0, costs.WAIT] = 2 if self._in_flight and not drafts else 1
        loads[added, costs.ROWS + MAX_ROWS - room + added] = 1
        contexts = np.array([context for context, _ in spans]) / LONG_CONTEXT
        queries = np.minimum(positions + 1, costs.MAX_QUERY_LEN - 1)
        loads[added, costs.QUERIES + queries] += contexts[indices]
        loads = loads.cumsum(axis=0)
        if drafts:
            depths = np.where(owners >= len(copies), positions + 1, 0)
            totals = np.cumsum(depths == 1 if self._is_block else depths > 0)
            passes = totals > 0 if self._is_block else np.maximum.accumulate(depths)
            loads[:, costs.PASSES] = self._draft_cost * passes
            loads[:, costs.PASS_REQUESTS] = self._draft_cost * (totals - passes)
        tokens = (1 - gains[:, order].cumsum(axis=1) / len(spans)) ** (-1 / power)
        return _Options(indices, loads, tokens, copies)

    def _trial(
        self, best: int, loads: np.ndarray, times: np.ndarray, tokens: np.ndarray, hoped: np.ndarray
    ) -> int:
        """Return the plan that could plausibly beat `best` by most, if a try is affordable."""
        # A plan's time is compared with what the best plan would take for as many tokens.
        shares = hoped / hoped[best]
        hoped_times = times
        if self._is_live:
            differences = loads - (times / times[best])[:, None] * loads[best]
            doubt = _TRIAL_DEVIATIONS * self._costs.deviation(differences)
            hoped_times = times / (1 + doubt / times)
            is_untimed = self._costs.is_untimed[loads[:, : costs.QUERIES].sum(axis=1).astype(int)]
            if not is_untimed[best]:
                least = np.maximum(_UNTIMED_SHARE * times, hoped_times[0] * (not is_untimed[0]))
                hoped_times = np.where(is_untimed, np.minimum(least, hoped_times), hoped_times)
        gains = shares * times[best] / hoped_times
        index = _best(gains)
        loss = max(1e-6, times[index] / times[best] - tokens[index] / tokens[best])
        loss *= 1 if index else _PLAIN_TRIAL_STEPS
        if gains[index] < _MIN_TRIAL_GAIN or loss > self._saved:
            return best
        self._trial_loss = float(loss)
        return index


def _free_rows(spans: Spans) -> int:
    return max(0, MAX_ROWS - sum(query_len for _, query_len in spans))


def _best(values: np.ndarray) -> int:
    """Return the index of the largest value. Rounding makes every rank break a tie alike."""
    return int(values.round(9).argmax())
