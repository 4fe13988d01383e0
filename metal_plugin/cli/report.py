"""Formats the report of `metal-plugin doctor` for a terminal."""

from itertools import accumulate, pairwise
from typing import NotRequired, TypedDict

_BAR_WIDTH = 64  # The memory bar is this many characters wide.
# The character that draws each part of the memory bar, from left to right.
_MARKS = {"weights": "#", "cache": "=", "activations": "+", "free": "."}


class CheckResult(TypedDict):
    ok: bool
    detail: str


class DeviceFacts(TypedDict):
    name: str
    free: int
    working_set: int
    max_buffer: int
    claimed: int
    ram: int


class TunedChoice(TypedDict):
    contest: str
    choice: str
    milliseconds: dict[str, float]
    note: str


class Drafting(TypedDict):
    method: str | None  # vLLM's name for it, or None for no drafts.
    model: str | None  # The drafter's id, if it is not part of the model.
    detail: str


class Report(TypedDict):
    """What the doctor has found. `--json` prints it as it is."""

    system: str
    versions: dict[str, str | None]  # A package that is not installed has None.
    notes: list[str]
    checks: dict[str, CheckResult]
    device: NotRequired[DeviceFacts]
    plan: NotRequired[dict[str, int]]
    drafting: NotRequired[Drafting]
    tuning: NotRequired[list[TunedChoice]]


def as_text(report: Report) -> str:
    versions = (f"{name} {number or 'MISSING'}" for name, number in report["versions"].items())
    lines = [report["system"], ", ".join(versions), *report["notes"], ""]
    for name, result in report["checks"].items():
        lines.append(f"{'ok    ' if result['ok'] else 'FAILED'}  {name}: {result['detail']}")
    if plan := report.get("plan"):
        lines += ["", *_draw_plan(plan, report["device"]["working_set"])]
    if drafting := report.get("drafting"):
        lines.append(f"Drafting: {drafting['detail']}.")
    if choices := report.get("tuning"):
        lines += ["", "The tuner's choices:", *map(_describe_choice, choices)]
    return "\n".join(lines)


def _describe_choice(row: TunedChoice) -> str:
    details = [f"{name} {value:.3g} ms" for name, value in row["milliseconds"].items()]
    details += [row["note"]] if row["note"] else []
    return f"  {row['contest']}: {row['choice']} ({', '.join(details)})"


def _draw_plan(plan: dict[str, int], working_set: int) -> list[str]:
    """Return lines that draw the memory plan as a bar, with a legend and the plan's limits."""
    sizes = [plan["weights"], plan["pool"], plan["activations"]]
    sizes.append(working_set - sum(sizes))
    edges = [round(_BAR_WIDTH * size / working_set) for size in accumulate(sizes, initial=0)]
    bar = "".join(
        mark * (stop - start)
        for mark, (start, stop) in zip(_MARKS.values(), pairwise(edges), strict=True)
    )
    return [
        f"[{bar}] {working_set / 2**30:.1f} GiB for the GPU",
        *(
            f"  {mark} {name:<12}{size / 2**30:7.1f} GiB"
            for (name, mark), size in zip(_MARKS.items(), sizes, strict=True)
        ),
        f"Contexts of up to {plan['context']:,} tokens, {plan['concurrency']} requests at once, "
        f"steps of {plan['step']:,} tokens.",
    ]
