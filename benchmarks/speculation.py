"""`ngram` on SmolLM2-135M in float32, with a passage to copy and with nothing to copy.

Run from the repository's root: python -m benchmarks.speculation
"""

import sys

from metal_plugin.bench.rounds import PLAIN, run_bench
from metal_plugin.bench.table import as_table
from metal_plugin.bench.workloads import standard_workloads
from tests.support.server import SMOL

CONFIG = '{"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 3}'
ROUNDS = 5


def main():
    workloads = standard_workloads(max_tokens=128)
    flags = ["--dtype", "float32", "--speculative-config", CONFIG]
    results = run_bench(SMOL, [workloads["copy"], workloads["prose"]], ROUNDS, flags)
    # The bench's side with no drafts is still a speculating engine, whose scheduler reserves rows.
    (plain,) = run_bench(SMOL, [workloads["prose"]], ROUNDS, flags[:2])["workloads"].values()
    print(as_table(results))
    copy, prose = results["workloads"].values()

    def ratio(workload, side):
        return workload["sides"][side]["our_speedup"]["tokens_per_s"]["median"]

    kept = ratio(prose, "mlx-lm") / ratio(plain, "mlx-lm")
    print(f"prose, over an engine with no speculation, each against mlx-lm: {kept:.2f}")
    met = [
        copy["sides"]["metal-plugin"]["tokens_per_pass"]["median"] >= 2.5,
        ratio(copy, "mlx-lm") >= 1.5,
        min(ratio(prose, PLAIN), kept) >= 0.95,
        prose["sides"]["metal-plugin"]["tokens_per_pass"]["median"] < 1.1,  # nothing to copy
        copy["matching"] == 1,
    ]
    return 0 if all(met) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
