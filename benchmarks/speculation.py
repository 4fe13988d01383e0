"""The drafts that `vllm serve` makes by default, on SmolLM2-135M in float32.

Run from the repository's root: python -m benchmarks.speculation [WORKLOAD...]
An edit is timed against mlx-lm. What drafts cannot help is timed against a second engine, which
was started without them.
"""

import sys
from contextlib import ExitStack

import numpy as np
from tqdm import tqdm

from metal_plugin.bench.engine import set_up, start_engine
from metal_plugin.bench.rounds import MLX_LM, OURS, Comparison
from metal_plugin.bench.sides import MlxLm, Ours, batch_generator, load_mlx_lm_model, mlx_limits
from metal_plugin.bench.workloads import standard_workloads
from tests.support.server import SMOL

FLAGS = ["--dtype", "float32"]  # On a CPU, the checkpoint's 16 bits are far slower on every side.
OFF, OFF_FLAGS = "auto_draft false", ["--additional-config", '{"auto_draft": false}']
# workload: (the other side, the least speed over that side's, the timed rounds)
TARGETS = {"edit": (MLX_LM, 3.0, 3), "prose": (OFF, 0.97, 7), "batch": (OFF, 0.97, 5)}


def open_sides(stack, workloads):
    """Return the drafting engine's setup, and the three sides by name."""
    limits, sides = mlx_limits(), {}
    for name, flags in ((OFF, FLAGS + OFF_FLAGS), (OURS, FLAGS)):
        setup = set_up(SMOL, workloads, flags, server_drafts=True)
        assert (setup.config.speculative_config is None) == (name == OFF)
        engine = start_engine(setup.config, setup.workloads)
        stack.callback(engine.engine_core.shutdown)
        sides[name] = Ours(engine, resident=0)
    served = engine.model_executor.driver_worker.worker.get_model()
    module = load_mlx_lm_model(served, setup.checkpoint, setup.config.model_config)
    sides[MLX_LM] = MlxLm(stack.enter_context(batch_generator(module, 1)), limits)
    return setup, sides


def report(result, other, least):
    """Print a workload's figures, and return whether it met its target with the right output."""
    speedups = result["sides"][other]["our_speedup"]
    whole, decode = (
        "{median:.2f} ({min:.2f} to {max:.2f})".format(**speedups[rate])
        for rate in ("tokens_per_s", "decode_tokens_per_s")
    )
    faults = {
        f"under {least}": speedups["tokens_per_s"]["median"] < least,
        "the outputs differ": result["matching"] not in (None, 1),
        # A reply that loops would be quick for the wrong reason.
        "the reply is not the edit": result["edit_similarity"] not in (None, 1),
    }
    missed = "".join(f"  MISSED: {fault}" for fault, is_found in faults.items() if is_found)
    print(f"{result['name']} ({result['description']}), over {other}: {whole}{missed}")
    print(f"  in decode alone {decode}, at {result['tokens_per_pass']:.2f} tokens a pass")
    return not missed


def main(names):
    if unknown := set(names) - set(TARGETS):
        return f"There is no workload {unknown.pop()!r}. Choose from: {', '.join(TARGETS)}."
    met = []
    with ExitStack() as stack:
        setup, sides = open_sides(stack, [standard_workloads()[name] for name in names or TARGETS])
        vocab_size = setup.config.model_config.get_vocab_size()
        for workload in setup.workloads:
            other, least, rounds = TARGETS[workload.name]
            pair = {OURS: sides[OURS], other: sides[other]}
            with tqdm(desc=workload.name, total=1 + rounds, unit="round", leave=False) as bar:
                comparison = Comparison(pair, (), setup.tokenizer, vocab_size, rounds, bar.update)
                result = comparison.run(workload, workload.describe(), np.random.default_rng(0))
            met.append(report(result, other, least))
    return 0 if all(met) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
