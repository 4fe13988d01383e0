"""Counts what the Metal path does at real models' shapes, and estimates its speed on three Macs.

Run from the repository's root: python -m benchmarks.mac [MODEL...]
It fails on a missed count. Tokens a second are estimates, whose missed ratios are only marked.
"""

import statistics
import sys
from contextlib import ExitStack
from unittest import mock

from benchmarks import host
from benchmarks.mac import estimate
from benchmarks.mac.common import (
    A3B,
    CONFIGS,
    GEMMA,
    GPT_OSS,
    HYBRIDS,
    LENGTHS,
    TUNINGS,
    calibrate,
    count,
    missed,
    mlx_lm_host,
    speeds,
)
from benchmarks.mac.estimate import CHIPS, Host
from benchmarks.mac.tracing import Stepper, count_ops, mlx_lm_steps, tracer
from metal_plugin.kernels import prefill
from metal_plugin.kernels.tuning import ALL_FUSED
from metal_plugin.layers.submission import COMMAND_BUFFER_LIMITS
from metal_plugin.options import SHARE
from tests.support import dry
from tests.support.engine import prompt

DECODE_TARGETS = {A3B: 1.3, GPT_OSS: 1.1}


def compared(phase, ours, theirs, target):
    ratio = round(ours / theirs, 2)
    return f"{phase} {ours:6.1f} {theirs:6.1f} {ratio:5.2f}{'*' if ratio < target else ' '}"


def our_host(name, theirs):
    """Count a decode step's launches, and time its building on this machine beside mlx-lm's."""

    def launches():
        with dry.dry_device() as device, dry.dry_engine(CONFIGS[name], ALL_FUSED) as running:
            steps = (dry.decoding(running, n, 600, temperature=0) for n in (1, 4))
            return [device.launches(step).total() for step in steps]

    one, four = dry.in_export(launches)
    value = f"{one} and {four}, mlx-lm {theirs.num_launches}"
    target = 900 if name == A3B else "none"
    count("Launches in a decode step, 1 and 4 streams", value, name != A3B or four <= 900, target)
    ratio = host.over_mlx_lm(CONFIGS[name], ALL_FUSED)
    is_met, target = (ratio <= 1.2, 1.2) if name in HYBRIDS else (True, "none")
    count("Host time of a decode step over mlx-lm's, timed here", f"{ratio:.2f}", is_met, target)
    return Host(one, ratio * theirs.build_seconds, tuple(COMMAND_BUFFER_LIMITS.values()))


def trace_ours(name, has_tensor_units):
    """Return the steps at each length, of two warm turns, and of a prefill beside a decode."""
    with (
        tracer() as (tracing, _),
        mock.patch.object(prefill, "mlx_fuses_heads_of_512", lambda: has_tensor_units),
        ExitStack() as stack,
    ):
        options = {"max_model_len": 110_000, "additional_config": {SHARE: True}}  # As in a server.
        starting = dry.dry_engine(CONFIGS[name], TUNINGS[has_tensor_units], **options)
        running = dry.in_export(lambda: stack.enter_context(starting))
        engine, by_length = Stepper(tracing, running), {}
        for length in LENGTHS:
            by_length[length] = engine.prefill(prompt(length, length)), engine.step()
            engine.finish()
        # The first turn adds 300 tokens across a block's end, and the second 200 inside a block.
        block_size, longest = running.core.scheduler.block_size, LENGTHS[-1]
        block_end = (longest // block_size + 2) * block_size
        tokens, turns = prompt(longest, longest) + prompt(0, 9000), []
        for stop in (block_end - 150, block_end + 150, block_end + 350):
            turns.append(engine.prefill(tokens[:stop]))
            engine.finish()
        engine.prefill(prompt(32_000, 32_000))
        engine.add(tokens[: longest // 2] + prompt(1, 9000))  # This depth is a prefill's mean.
        interval = running.core.prefill_schedule_interval
        beside = [engine.step() for _ in range(3 * interval)][interval:]
        return by_length, turns[1:], beside, running.model.layers


def report_counts(name, by_length, turns, beside, layers):
    chunks, _ = by_length[LENGTHS[-1]]
    attention_layers = [layer for layer in layers if hasattr(layer, "sliding_window")]
    ratio = stop = 0
    for chunk in chunks:
        start, stop = stop, stop + chunk.num_tokens
        needed = sum(
            (stop - a.first_needed(start)) * a.layout.token_bytes for a in attention_layers
        )
        ratio = max(ratio, sum(op.moved / 2 for op in chunk.ops if op.name == "gather") / needed)
    count("Most bytes gathered in a step, over the context's", f"{ratio:.2f}", ratio <= 1.05, 1.05)
    step = statistics.mode(chunk.num_tokens for chunk in chunks)
    count("Tokens in a prefill step", step, step >= 2048, 2048)
    if name == GEMMA:
        ours = count_ops(chunks)["attend"]
        count("Launches of our attention in the prefill", ours, not ours, 0)
    if name in HYBRIDS:
        across, inside = map(len, turns)
        is_met = across == 1 and inside <= 2
        count(
            "Passes of a warm turn, across a block's end and not", (across, inside), is_met, (1, 2)
        )
        gathers = count_ops(turns[1][-1:])["gather"]
        count("Gathers for the turn's tail", gathers, not gathers, 0)


def report(name, constants):
    print(f"\n{name}")
    their_host = mlx_lm_host(CONFIGS[name])
    side = our_host(name, their_host)
    with tracer() as traced:
        module = dry.hollow_module(CONFIGS[name])
        theirs = {length: mlx_lm_steps(*traced, module, length) for length in LENGTHS}
    ours = {key: trace_ours(name, key) for key in TUNINGS}
    report_counts(name, *ours[False])

    print("  Estimates in tokens a second, ours and mlx-lm's, and their ratio (* missed):")
    idles, shares = [], {}
    for chip_name, chip in CHIPS.items():
        by_length, _, beside, _ = ours[bool(chip.tensor_multiplies)]
        for length in LENGTHS:
            *our_speeds, idle = speeds(by_length[length], side, chip, constants)
            *their_speeds, _ = speeds(theirs[length], their_host, chip, constants)
            prefills, decodes = zip(our_speeds, their_speeds, strict=True)
            cells = (
                compared("prefill", *prefills, 1.0),
                compared("decode", *decodes, DECODE_TARGETS.get(name, 1.0)),
            )
            free = constants._replace(launch_seconds=0)  # This also leaves out the host.
            best = 1 / estimate.gpu_seconds(by_length[length][1:], chip, free) / their_speeds[1]
            print(f"    {chip_name} {length:7,}  {'  '.join(cells)} at best {best:.2f}")
            idles.append(idle)
        decodes = [trace for trace in beside if trace.num_tokens == 1]
        seconds = len(decodes) * estimate.decode_step(decodes[0], side, chip, constants)[0]
        mixed = [trace for trace in beside if trace.num_tokens > 1]
        shares[chip_name] = seconds / (seconds + estimate.gpu_seconds(mixed, chip, constants))
    count("Estimated GPU idle in decode, at most", f"{max(idles):.1%}", max(idles) < 0.05, "5%")
    value = ", ".join(f"{chip} {share:.0%}" for chip, share in shares.items())
    is_met = min(shares.values()) >= 0.25
    count("Estimated share of a decode at 32k beside a prefill of 100k", value, is_met, "25%")


def main(names):
    if unknown := set(names) - set(CONFIGS):
        return f"There is no model {unknown.pop()!r}. Choose from: {', '.join(CONFIGS)}."
    constants = calibrate()
    for name in names or CONFIGS:
        report(name, constants)
    return f"Missed: {'; '.join(missed)}." if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
