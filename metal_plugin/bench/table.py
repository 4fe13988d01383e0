"""The results as Markdown, aligned so that a terminal shows them well too."""

from typing import Any

COLUMNS = {
    "tokens_per_s": "Tokens/s",
    "decode_tokens_per_s": "Decode tokens/s",
    "ttft_ms": "First token, ms",
    "itl_ms": "Inter-token, ms",
    "peak_gib": "Peak GiB",
}


def title(results: dict[str, Any]) -> str:
    return (
        f"{results['model']} in {results['dtype']}, on {results['hardware']['device']} "
        f"({results['backend']} backend). Median and range; rounds: {results['rounds']}."
    )


def as_table(results: dict[str, Any]) -> str:
    rows, notes = [], []
    for name, workload in results["workloads"].items():
        note, wanted = f"- {name}: {workload['description']}.", None
        if workload["matching"] is not None:
            note += f" Output matches mlx-lm's in {workload['matching']:.0%} of streams."
        for side, figures in workload["sides"].items():
            if "rounds" not in figures:
                ((outcome, reason),) = figures.items()
                rows.append([name, side, outcome])
                note += f" {side} {outcome}: {reason}."
                continue
            cells = [figures.get(column) for column in COLUMNS]
            cells.append(figures.get("our_speedup", {}).get("tokens_per_s"))
            rows.append([name, side, *map(_cell, cells)])
            tokens = figures["output_tokens"]["min"]
            wanted = wanted or tokens
            if side == "metal-plugin" and (each := figures["tokens_per_pass"]["median"]) > 1:
                note += f" With drafts, a pass gives {each:.2f} tokens."
            if tokens < wanted:
                note += f" {side} gave as few as {tokens} of {wanted} tokens."
        notes.append(note)
    notes += [
        "- Tokens/s spans the whole workload, and decode the time after every stream's first "
        "token. Our speed-up is our tokens/s over that row's, round by round.",
        "- Peak is MLX's. Both sides count the weights, and only we count our whole "
        f"preallocated pool of {results['plan']['pool'] / 2**30:.3g} GiB.",
    ]
    if results["dtype"] != "float32":
        notes.append("- In 16 bits, rounding alone can make greedy outputs diverge.")
    if results["servers"]:
        notes.append("- Servers' figures include HTTP and tokenizing, and the others' do not.")
    table = _markdown(rows, ["Workload", "Side", *COLUMNS.values(), "Our speed-up"])
    return "\n\n".join([title(results), table, "\n".join(notes), *_kernel(results["kernel"])])


def _kernel(kernel: dict[str, Any]) -> list[str]:
    if "skipped" in kernel:
        return [f"No kernel figures: {kernel['skipped']}."]
    bandwidth = kernel["bandwidth_gb_per_s"]
    rows = [
        [row["context"], name, _cell(row[name]["us"]), number(rate), f"{rate / bandwidth:.0%}"]
        for row in kernel["contexts"]
        for name in ("paged", "contiguous")
        for rate in [row[name]["gb_per_s"]]
    ]
    return [
        f"Decode attention for one stream ({kernel['shape']}): ours is paged, and MLX's "
        f"contiguous. A streaming read reaches {number(bandwidth)} GB/s.",
        _markdown(rows, ["Context", "Kernel", "Microseconds", "GB/s", "Of bandwidth"]),
    ]


def _cell(figure: dict[str, float] | None) -> str:
    if figure is None:
        return ""
    median, low, high = (number(figure[name]) for name in ("median", "min", "max"))
    return median if low == high else f"{median} ({low}-{high})"


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _markdown(rows: list[list[Any]], header: list[str]) -> str:
    cells = [[*map(str, row), *[""] * (len(header) - len(row))] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
