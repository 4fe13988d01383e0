"""Our speed over mlx-lm's, from `metal-plugin bench`'s rounds, against the project's targets.

Run from the repository's root: python -m benchmarks.speed [MODEL ...], with names from TARGETS.
"""

import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from mlx_lm import convert

from metal_plugin.bench.chart import save_chart
from metal_plugin.bench.rounds import run_bench
from metal_plugin.bench.table import as_table
from metal_plugin.bench.workloads import standard_workloads
from tests.support import tiny
from tests.support.server import SMOL

CHART = Path("docs/speed.svg")
DEEP = {"num_hidden_layers": 36, "hidden_size": 32, "head_dim": 8}
# model: (rounds, streams in `batch`, the least ratio for each workload)
TARGETS = {
    "smol": (3, 16, {"single": 1.1, "batch": 1.2, "mixed": 3, "long": 0, "agent": 0, "sampled": 0}),
    "smol-4bit": (3, 16, {"single": 1.0}),
    "deep": (7, 16, {"single": 1.1, "batch": 1.0}),
    "hybrid": (31, 8, {"single": 1.0, "batch": 1.0}),
}


def checkpoint(name, folder):
    """The model, and its type."""
    if name == "deep":
        return tiny.save(folder, "qwen3", **DEEP), "float32"
    if name == "hybrid":
        return tiny.save(folder, "qwen3_5"), "float32"
    if name == "smol":
        return SMOL, "float32"
    source = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    convert(source, folder, quantize=True)
    return folder, "auto"


def main(names):
    missed = []
    for name in names:
        rounds, streams, targets = TARGETS[name]
        workloads = standard_workloads(streams=streams, context=1024)
        with tempfile.TemporaryDirectory() as scratch:
            model, dtype = checkpoint(name, Path(scratch, name))
            chosen = [workloads[workload] for workload in targets]
            results = run_bench(str(model), chosen, rounds, ["--dtype", dtype])
        print(as_table(results), flush=True)
        if name == "smol":
            save_chart(results, CHART)
        for workload, least in targets.items():
            result = results["workloads"][workload]
            ratio = result["sides"]["mlx-lm"]["our_speedup"]["tokens_per_s"]["median"]
            if ratio < least or result["matching"] not in (None, 1):
                missed.append(f"{name} {workload}: {ratio:.2f}, {result['matching']} matching")
    return "Missed: " + "; ".join(missed) if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or TARGETS))
