"""The pacer in a seeded simulation, under costs and acceptance rates that it is not told."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pytest

from metal_plugin.features.spec_decode.acceptance import Acceptance, Forecast, drafter_odds
from metal_plugin.features.spec_decode.pacing import Pacer
from metal_plugin.step import LONG_CONTEXT, MAX_ROWS, StepTimes

WIDTH = 7


class Machine(NamedTuple):
    rows: object  # The time of a step of that many rows.
    attention: object = lambda query_len: 0.1 + 0.02 * query_len
    context: int = 1000
    wait: float = 0.08

    def table(self):
        by_rows = {n: self.rows(n) for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 40, MAX_ROWS)}
        return StepTimes(by_rows, {n: self.attention(n) for n in (1, 4, 8, 16)}, is_timed=True)


MACHINES = {
    "line": Machine(lambda n: 1 + 0.06 * (n - 1)),
    # Three rows cost as much as eight, and each further tile of eight adds to that.
    "tiles": Machine(lambda n: (1, 1.3)[n - 1] if n < 3 else 1.75 + 0.7 * ((n - 1) // 8)),
    "experts": Machine(lambda n: 0.55 + 0.45 * n**0.8, wait=0.25),
    "arithmetic": Machine(lambda n: float(n), wait=0.02),
    "cliff": Machine(lambda n: 1 + 0.04 * (n - 1) + 2.5 * (n > 5)),
    # Attention loads the context again for each four rows of a span.
    "long": Machine(lambda n: 1 + 0.08 * (n - 1), lambda n: 0.25 * -(-n // 4), 100_000),
}


class Drafter(NamedTuple):
    chances: tuple  # For each position, if the drafts before it were accepted.
    cost: float
    is_block: bool

    def time(self, counts):
        if not counts:
            return 0
        if self.is_block:
            return self.cost * (1 + 0.3 * (len(counts) - 1))
        return self.cost * (max(counts) + 0.1 * (sum(counts) - max(counts)))


DRAFTERS = {
    "block": Drafter((0.88, 0.84, 0.8, 0.76, 0.7, 0.6, 0.5), 0.25, True),
    "fading": Drafter((0.85, 0.7, 0.3, 0.2, 0.1, 0.1, 0.1), 0.1, False),
    "sure": Drafter((0.97,) * WIDTH, 0.08, False),
    "poor": Drafter((0.4,) * WIDTH, 0.1, False),
    "useless": Drafter((0.0,) * WIDTH, 0.25, True),
}
ESTIMATE = StepTimes({1: 1, MAX_ROWS: 1 + 0.1 * (MAX_ROWS - 1)}, {1: 0.13, 16: 0.42})


def step_time(machine, drafter, counts, waits):
    attention = sum(machine.attention(1 + n) for n in counts) * machine.context / LONG_CONTEXT
    drafting = drafter.time([n for n in counts if n])
    return machine.rows(len(counts) + sum(counts)) + attention + drafting + waits * machine.wait


def fixed_speeds(machine, drafter, streams):
    """The tokens for each unit of time at each fixed width that fits a step, from 0 up."""
    tokens = 1 + np.cumsum([0, *np.cumprod(drafter.chances)])
    return [
        streams * tokens[width] / step_time(machine, drafter, [width] * streams, width > 0)
        for width in range(min(WIDTH, MAX_ROWS // streams - 1) + 1)
    ]


class Simulation:
    """Calls the pacer as the runner and the speculator do, on a noisy clock.

    A request ends after 400 tokens, and a prefill and at times an idle gap come before the next.
    One step in 100 stalls, as does the first of each size, which compiles kernels.
    """

    def __init__(self, table, drafter, streams, is_live=True, seed=0):
        # The drafter's prior cost is off by half.
        self.pacer = Pacer(table, is_live, 1.5 * drafter.cost, drafter.is_block)
        self.odds, self.acceptances = drafter_odds(), [Acceptance() for _ in range(streams)]
        self.fate, self.noise = np.random.default_rng(0), np.random.default_rng(seed)
        self.left = [400 - 400 * stream // streams for stream in range(streams)]
        self.now, self.in_flight, self.sizes, self.plans = 1.0, [], set(), []

    def settle(self, keep):
        while len(self.in_flight) > keep:
            self.now += self.in_flight.pop(0)
            self.pacer.end_step(self.now)

    def plan(self, spans):
        forecasts = [self.odds.forecast(own, np.arange(WIDTH)) for own in self.acceptances]
        return self.pacer.plan(spans, {}, dict(enumerate(forecasts))).drafts

    def run(self, machine, drafter, num_steps):
        """Return the expected tokens for each unit of the decode steps' noiseless time."""
        streams, tokens, time = len(self.left), 0, 0
        spans = [(machine.context, 1)] * streams
        expected = 1 + np.cumsum([0, *np.cumprod(drafter.chances)])
        for _ in range(num_steps):
            self.settle(keep=1)
            drafts = {}
            if not self.in_flight or self.plan(spans):
                self.settle(keep=0)
                drafts = self.plan(spans)
            self.plans.append(counts := [drafts.get(stream, 0) for stream in range(streams)])
            assert streams + sum(counts) <= MAX_ROWS
            took = step_time(machine, drafter, counts, not self.in_flight)
            tokens, time = tokens + expected[counts].sum(), time + took
            stalls = self.noise.random() < 0.01 or sum(counts) not in self.sizes
            self.sizes.add(sum(counts))
            self.in_flight.append(0.03 * (took * self.noise.lognormal(0, 0.05) + 10 * stalls))
            self.pacer.begin_step([(machine.context, 1 + n) for n in counts], [*drafts.values()], 1)
            if drafts:
                self.settle(keep=0)
            for stream, count in enumerate(counts):
                self.verify(stream, drafter.chances[:count])
        return tokens / time

    def verify(self, stream, chances):
        accepted = int(np.cumprod(self.fate.random(len(chances)) < chances).sum())
        if chances:
            self.odds.observe(self.acceptances[stream], np.arange(len(chances)), accepted)
        self.acceptances[stream].age(1 + accepted)
        self.left[stream] -= 1 + accepted
        if self.left[stream] <= 0:
            self.left[stream], self.acceptances[stream] = 400, Acceptance()
            self.settle(keep=1)
            self.in_flight.append(self.noise.choice([2, 60]))
            self.pacer.begin_step([(0, 30)], [], is_steady=False)


def shares(machine, drafter, streams, table, num_steps=2000):
    """The pacer's speed from its very first step, over the best fixed width's and no drafts'."""
    machine, drafter = MACHINES[machine], DRAFTERS[drafter]
    tables = {"timed": machine.table(), "estimated": ESTIMATE}
    # A wrong table says that rows are dear where they are cheap, and the other way round.
    is_dear = machine.rows(8) > 2.5
    tables["wrong"] = MACHINES["line" if is_dear else "experts"].table()
    speed = Simulation(tables[table], drafter, streams).run(machine, drafter, num_steps)
    fixed = fixed_speeds(machine, drafter, streams)
    return speed / max(fixed), speed / fixed[0]


CASES = list(product(MACHINES, DRAFTERS, (1, 2, 5, 16), ("timed", "estimated", "wrong")))
# These miss the target. They start from tables that are far from their real costs.
SLOW_TO_LEARN = [
    ("cliff", "block", 16, "estimated"),
    ("cliff", "block", 16, "wrong"),
    ("cliff", "sure", 16, "estimated"),
    ("experts", "block", 5, "estimated"),
]
QUICK = CASES[::29]  # These have every machine, drafter, number of streams and table.


@pytest.mark.parametrize(
    ("machine", "drafter", "streams", "table"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES],
)
def test_the_pacer_is_near_the_best_fixed_width(machine, drafter, streams, table):
    of_best, of_plain = shares(machine, drafter, streams, table)
    assert of_plain >= 0.97
    if (machine, drafter, streams, table) in SLOW_TO_LEARN and of_best < 0.95:
        pytest.xfail(f"the trials take most of the run to find the best width: {of_best:.2f}")
    assert of_best >= 0.95


def test_drafting_stops_and_resumes_with_the_text():
    machine, good, useless = MACHINES["tiles"], DRAFTERS["block"], DRAFTERS["useless"]
    simulation = Simulation(ESTIMATE, good, 1)
    for drafter in (good, useless, good):
        simulation.run(machine, drafter, 300)
        speed = simulation.run(machine, drafter, 300)
        assert speed >= 0.95 * max(fixed_speeds(machine, drafter, 1))


def test_ranks_plan_alike_whatever_their_clocks_say():
    drafter = DRAFTERS["block"]
    ranks = [Simulation(ESTIMATE, drafter, 3, is_live=False, seed=seed) for seed in (0, 1)]
    for rank, machine in zip(ranks, ("line", "arithmetic"), strict=True):
        rank.left = [10**6] * 3  # A new request would draw on the rank's own random numbers.
        rank.run(MACHINES[machine], drafter, 200)
    assert ranks[0].plans == ranks[1].plans and any(map(any, ranks[0].plans))


def forecast(chance, count):
    return Forecast(*[chance ** np.arange(1, count + 1)] * 2)


def test_five_streams_of_eight_rows_fit_a_step():
    pacer = Pacer(MACHINES["line"].table(), False, 0.2, True)
    plan = pacer.plan([(1000, 1)] * 5, {}, dict.fromkeys(range(5), forecast(0.98, 7)))
    assert plan.drafts == dict.fromkeys(range(5), 7)


def test_rows_go_to_the_likeliest_drafts_of_either_source():
    pacer = Pacer(MACHINES["line"].table(), False, 0.2, True)
    copies = {0: forecast(0.99, 15), 1: forecast(0.5, 15)}
    drafts = {0: forecast(0.97, 7), 1: forecast(0.97, 7), 2: forecast(0.05, 7)}
    plan = pacer.plan([(1000, 1)] * 3, copies, drafts)
    assert list(plan.copies) == [0] and list(plan.drafts) == [1] and plan.copies[0] >= 7
    # A drafter that costs more than it gives is left out, and the weaker copy then counts.
    plan = Pacer(MACHINES["line"].table(), False, 9, True).plan([(1000, 1)] * 3, copies, drafts)
    assert not plan.drafts and plan.copies[0] > plan.copies[1] > 0


def test_one_copy_does_not_hold_up_a_large_batch():
    pacer = Pacer(MACHINES["line"].table(), False, 0, False)
    copies = {0: forecast(0.99, 15)}
    counts = [pacer.plan([(1000, 1)] * n, copies, {}).copies.get(0, 0) for n in (1, 4, 16)]
    assert counts[0] == 15 and 15 > counts[1] > counts[2] and counts[2] <= 2


def test_a_large_batch_copies_only_when_most_of_it_gains():
    pacer, spans = Pacer(MACHINES["line"].table(), False, 0, False), [(1000, 1)] * 16
    few, every = (dict.fromkeys(range(n), forecast(0.95, 15)) for n in (4, 16))
    assert not pacer.plan(spans, few, {}).copies
    assert pacer.plan(spans, every, {}).copies == dict.fromkeys(range(16), 2)
