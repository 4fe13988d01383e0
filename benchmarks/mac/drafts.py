"""Counts what a pass with a DFlash2 drafter does on the Metal path, and estimates it on an M5 Pro.

Run from the repository's root: python -m benchmarks.mac.drafts [MODEL...]
It fails on a missed count. Tokens a second are estimates, and have no target.
"""

import sys
from contextlib import ExitStack
from functools import partial

from benchmarks import host
from benchmarks.mac import estimate
from benchmarks.mac.common import (
    A3B,
    CONFIGS,
    DENSE_HYBRID,
    LENGTHS,
    TUNINGS,
    calibrate,
    count,
    missed,
    mlx_lm_host,
)
from benchmarks.mac.estimate import CHIPS, FEW_ROWS_COST, Host
from benchmarks.mac.passes import ATTENTION, DRAFTER, PARTS, Passes
from benchmarks.mac.tracing import tracer
from metal_plugin.cache.layers import AttentionLayer, StateLayer
from metal_plugin.layers.submission import COMMAND_BUFFER_LIMITS
from tests.support import dry
from tests.support.drafts import full_width
from tests.support.real_shapes import DFLASH2

CHIP, TUNING, NUM_DRAFTS = CHIPS["M5 Pro"], TUNINGS[True], 7
TOKENS_A_PASS = 4.3  # This is published for DFlash2 on code. Nothing here can measure it.
LOADS = [(1, LENGTHS[0]), (4, LENGTHS[0]), *((1, length) for length in LENGTHS[1:])]
# These are Splash's tokens a second on an M5 Pro, by the number of streams of short prompts.
LEADER = {DENSE_HYBRID: {1: 74, 4: 170}, A3B: {1: 210, 4: 357}}
OPTIONS = {"max_model_len": 110_000}


def trace(name):
    """Return a plain step's launches, a pass with drafts for each load, and the target's layers."""
    config, passes = CONFIGS[name], {}
    with tracer() as (tracing, device), ExitStack() as stack:

        def start(engine):
            running = dry.in_export(lambda: stack.enter_context(engine))
            return running, stack.enter_context(Passes(tracing, device, running).marking())

        _, plain = start(dry.dry_engine(config, TUNING, **OPTIONS))
        plain.start(1, LENGTHS[0])
        plain_launches = plain.count_launches().total()
        stack.close()
        running, drafting = start(
            dry.dry_drafting_engine(config, DFLASH2[name], "dflash", NUM_DRAFTS, TUNING, **OPTIONS)
        )
        stack.enter_context(full_width(running))
        mlx_lm_step = partial(host.seconds, device, *dry.in_export(partial(host.mlx_lm, config)), 2)
        for load in LOADS:
            drafting.start(*load)
            passes[load] = drafting.trace(mlx_lm_step)
        return plain_launches, passes, running.model.layers


def report_counts(plain_launches, passes, layers):
    one, four, *_, longest = passes.values()
    totals = one.launches.total(), four.launches.total()
    count("Launches in a pass, 1 and 4 streams", totals, totals[0] == totals[1], "equal")
    target = max(each.launches.total() - each.launches[DRAFTER] for each in (one, four))
    value = f"{target} over {plain_launches}, {target / plain_launches:.2f}"
    count("The target's, over a plain step's", value, target <= 1.15 * plain_launches, 1.15)

    state_bytes = sum(each.layout.offsets[-1] for each in layers if isinstance(each, StateLayer))
    for streams, traced in ((1, one), (4, four)):
        work = [op.slab for op in traced.ops if op.name.startswith("delta") or "state" in op.name]
        times = [sum(each[i] for each in work) / streams / state_bytes for i in range(2)]
        title = f"Reads and writes of a state of {state_bytes / 1e6:.0f} MB, with {streams} running"
        value = "{:.2f} and {:.2f}".format(*times)
        count(title, value, all(abs(n - 1) < 0.005 for n in times), 1)

    token_bytes = sum(a.layout.token_bytes for a in layers if isinstance(a, AttentionLayer))
    kv_bytes = LENGTHS[-1] * token_bytes
    ops = [op for op, part in zip(longest.ops, longest.parts, strict=True) if part == ATTENTION]
    loads = sum(op.slab.read for op in ops) / kv_bytes
    count("KV loads at 100k, over its bytes", f"{loads:.3f}", 1 <= loads <= 1.05, 1.05)
    # The merge reads them again.
    partials = 2 * sum(op.output_bytes for op in ops if op.name.startswith("attend")) / kv_bytes
    count("Partials written and read, over the same", f"{partials:.1%}", partials <= 0.1, "10%")


def report_estimates(name, passes, constants):
    their_host, columns = mlx_lm_host(CONFIGS[name]), {}
    for (streams, context), traced in passes.items():
        build_seconds = traced.host_ratio * their_host.build_seconds
        side = Host(traced.launches.total(), build_seconds, tuple(COMMAND_BUFFER_LIMITS.values()))
        seconds, if_free = (
            estimate.drafting_pass(traced, side, CHIP, constants, cost)
            for cost in (FEW_ROWS_COST, 1)
        )
        column = {f"{part}, ms": 1000 * seconds[part] for part in (*PARTS, "launches", "host gap")}
        columns[f"{streams} at {context // 1000}k"] = column | {
            "A pass, ms": 1000 * seconds.total(),
            "Tokens a second": streams * TOKENS_A_PASS / seconds.total(),
            "If rows were free": streams * TOKENS_A_PASS / if_free.total(),
            "The leader's": LEADER[name][streams] if context == LENGTHS[0] else None,
        }
    print(f"  Estimates on an M5 Pro, at {TOKENS_A_PASS} tokens a pass, by streams and context:")
    print(" " * 24, *(f"{heading:>10}" for heading in columns))
    for row in next(iter(columns.values())):
        cells = (column[row] for column in columns.values())
        print(f"    {row:20}", *(" " * 10 if x is None else f"{x:10.1f}" for x in cells))


def main(names):
    if unknown := set(names) - set(LEADER):
        return f"There is no model {unknown.pop()!r}. Choose from: {', '.join(LEADER)}."
    constants = calibrate(checks=False)
    for name in names or LEADER:
        print(f"\n{name}, with {NUM_DRAFTS} drafts from DFlash2")
        plain_launches, passes, layers = trace(name)
        report_counts(plain_launches, passes, layers)
        report_estimates(name, passes, constants)
    return f"Missed: {'; '.join(missed)}." if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
