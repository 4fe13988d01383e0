"""Formats the results as Markdown, with aligned columns that also read well in a terminal."""

from collections.abc import Sequence

from metal_plugin.bench.results import PLAIN, FigureName, KernelResult, Results, Skipped, Spread

# The figures that the table and the chart show, with their headings.
COLUMNS: dict[FigureName, str] = {
    "tokens_per_s": "Tokens/s",
    "decode_tokens_per_s": "Decode tokens/s",
    "ttft_ms": "First token, ms",
    "itl_ms": "Inter-token, ms",
    "peak_gib": "Peak GiB",
}


def title(results: Results) -> str:
    """Return the line that says what was measured, and on which machine."""
    return (
        f"{results['model']} in {results['dtype']}, on {results['hardware']['device']} "
        f"({results['backend']} backend). Median and range; rounds: {results['rounds']}."
    )


def as_table(results: Results) -> str:
    """Return the whole report: the title, the workloads' table, notes, and the kernels' table."""
    rows, notes = [], []
    for name, workload in results["workloads"].items():
        note = f"- {name}: {workload['description']}."
        expected_tokens = None  # The first side, which is the plugin, sets this for the others.
        if workload["matching"] is not None:
            note += f" Output matches mlx-lm's in {workload['matching']:.0%} of streams."
        if (similarity := workload["edit_similarity"]) is not None:
            note += f" Our reply is {similarity:.0%} like the edit that was asked for."
        if not workload["text"] and workload["tokens_per_pass"] > 1:
            note += " Replies to random prompts tend to loop, which flatters drafts."
        for side, figures in workload["sides"].items():
            if "rounds" not in figures:
                ((outcome, reason),) = figures.items()
                rows.append([name, side, outcome])
                note += f" {side} {outcome}: {reason}."
                continue
            cells = [figures.get(column) for column in COLUMNS]
            # A server's chunks are not its passes.
            cells.append(None if "://" in side else figures["tokens_per_pass"])
            cells.append(figures.get("our_speedup", {}).get("tokens_per_s"))
            rows.append([name, side, *map(_format_spread, cells)])
            num_tokens = figures["output_tokens"]["min"]
            expected_tokens = expected_tokens or num_tokens
            if num_tokens < expected_tokens:
                note += f" {side} gave as few as {num_tokens} of {expected_tokens} tokens."
        notes.append(note)
    notes += [
        "- Tokens/s spans the whole workload, and decode the time after every stream's first "
        "token. Our speed-up is our tokens/s over that row's, round by round.",
        "- Peak is MLX's. Both sides count the weights, and only we count our whole "
        f"preallocated pool of {results['plan']['pool'] / 2**30:.3g} GiB.",
    ]
    if drafter := results.get("drafter"):
        notes.append(f'- We draft with {drafter}. "{PLAIN}" is the same engine, proposing none.')
    if results["dtype"] != "float32":
        notes.append("- In 16 bits, rounding alone can make greedy outputs diverge.")
    if results["servers"]:
        notes.append("- Servers' figures include HTTP and tokenizing, and the others' do not.")
    header = ["Workload", "Side", *COLUMNS.values(), "Tokens a pass", "Our speed-up"]
    table = _markdown_table(rows, header)
    paragraphs = [title(results), table, "\n".join(notes), *_kernel_paragraphs(results["kernel"])]
    return "\n\n".join(paragraphs)


def _kernel_paragraphs(kernel: KernelResult | Skipped) -> list[str]:
    """Return the caption and the table of the attention timings, or why there are none."""
    if "skipped" in kernel:
        return [f"No kernel figures: {kernel['skipped']}."]
    bandwidth = kernel["bandwidth_gb_per_s"]
    rows = []
    for row in kernel["contexts"]:
        for name, timing in (("paged", row["paged"]), ("contiguous", row["contiguous"])):
            rate = timing["gb_per_s"]
            cells = [_format_spread(timing["us"]), format_number(rate), f"{rate / bandwidth:.0%}"]
            rows.append([str(row["context"]), name, *cells])
    return [
        f"Decode attention for one stream ({kernel['shape']}): ours is paged, and MLX's "
        f"contiguous. A streaming read reaches {format_number(bandwidth)} GB/s.",
        _markdown_table(rows, ["Context", "Kernel", "Microseconds", "GB/s", "Of bandwidth"]),
    ]


def _format_spread(figure: Spread | None) -> str:
    """Format a figure as "median (min-max)", or as the median alone if the range is too narrow."""
    if figure is None:
        return ""
    median, low, high = map(format_number, (figure["median"], figure["min"], figure["max"]))
    return median if low == high else f"{median} ({low}-{high})"


def format_number(value: float) -> str:
    """Format a value with three significant digits, or as a whole number from 100 up."""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _markdown_table(rows: Sequence[list[str]], header: list[str]) -> str:
    """Return a Markdown table. A row that is shorter than the header is filled with empty cells."""
    cells = [[*row, *[""] * (len(header) - len(row))] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
