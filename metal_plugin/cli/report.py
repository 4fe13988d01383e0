"""The doctor's report, for a terminal."""

from itertools import accumulate, pairwise
from typing import Any

_WIDTH = 64
_MARKS = {"weights": "#", "cache": "=", "activations": "+", "free": "."}


def as_text(report: dict[str, Any]) -> str:
    versions = (f"{name} {number or 'MISSING'}" for name, number in report["versions"].items())
    lines = [report["system"], ", ".join(versions), *report["notes"], ""]
    for name, result in report["checks"].items():
        lines.append(f"{'ok    ' if result['ok'] else 'FAILED'}  {name}: {result['detail']}")
    if plan := report.get("plan"):
        lines += ["", *_drawn(plan, report["device"]["working_set"])]
    return "\n".join(lines)


def _drawn(plan: dict[str, int], working_set: int) -> list[str]:
    sizes = [plan["weights"], plan["pool"], plan["activations"]]
    sizes.append(working_set - sum(sizes))
    edges = [round(_WIDTH * size / working_set) for size in accumulate(sizes, initial=0)]
    bar = "".join(
        mark * (b - a) for mark, (a, b) in zip(_MARKS.values(), pairwise(edges), strict=True)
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
