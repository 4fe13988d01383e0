"""Draws the results as a bar chart, with a row for each workload and a column for each figure."""

from pathlib import Path

from matplotlib.figure import Figure

from metal_plugin.bench.results import Results
from metal_plugin.bench.table import COLUMNS, format_number, title


def save_chart(results: Results, path: Path) -> None:
    """Write the chart to `path`, in the image format that its suffix names."""
    workloads = results["workloads"]
    side_names = list(next(iter(workloads.values()))["sides"])
    height = 1.2 + len(workloads) * (0.3 + 0.25 * len(side_names))
    figure = Figure(figsize=(12, height), layout="constrained")
    grid = figure.subplots(len(workloads), len(COLUMNS), squeeze=False, sharey=True)
    legend = {}
    for row, (name, workload) in zip(grid, workloads.items(), strict=True):
        label = f"{name}\n" + workload["description"].replace(", temp", ",\ntemp")
        row[0].set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
        for axes, column in zip(row, COLUMNS, strict=True):
            for index, side in enumerate(side_names):
                outcome = workload["sides"][side]
                if "rounds" in outcome and (value := outcome.get(column)):
                    median = value["median"]
                    whisker = [[median - value["min"]], [value["max"] - median]]
                    bars = axes.barh(-index, median, xerr=whisker, color=f"C{index}")
                    axes.bar_label(bars, [format_number(median)], padding=3, fontsize=9)
                    legend[side + " (over HTTP)" * ("://" in side)] = bars
            axes.set(xticks=[], yticks=[], xmargin=0.35)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    for axes, (column, heading) in zip(grid[0], COLUMNS.items(), strict=True):
        better = "higher" if column.endswith("per_s") else "lower"
        axes.set_title(f"{heading}\n({better} is better)", fontsize=10, loc="left")
    figure.suptitle(title(results), fontsize=11)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)
