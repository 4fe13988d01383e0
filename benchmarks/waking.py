"""Waking from idle release, against a plain read of the same weights by mlx-lm.

Run from the repository's root: python -m benchmarks.waking [MODEL]
"""

import os
import sys
import time
from pathlib import Path
from statistics import median

import mlx.core as mx
from huggingface_hub import snapshot_download
from mlx_lm.utils import load_model
from vllm import LLM

from tests.support.server import SMOL

ROUNDS, ALLOWANCE = 5, 2.0


def timed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def main(model=SMOL):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if not Path(folder := model).is_dir():
        folder = snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    dtype = "auto" if mx.metal.is_available() else "float32"
    llm = LLM(model, dtype=dtype, use_tqdm_on_load=False)

    def wake():
        assert llm.collective_rpc("reserve_memory") == [None]
        llm.collective_rpc("restore_memory")

    (pool,) = llm.collective_rpc(lambda worker: worker.plan.pool)
    reads, fills, wakings = [], [], []
    for _ in range(ROUNDS):
        llm.collective_rpc("release_memory")  # No request has run, so no cache needs emptying.
        reads.append(timed(lambda: load_model(Path(folder))))
        fills.append(timed(lambda: mx.eval(mx.zeros((pool >> 20, 1 << 18), mx.uint32))))
        mx.clear_cache()
        wakings.append(timed(wake))
    read, waking = median(reads), median(wakings)
    print(f"{read:5.2f} s  mlx-lm reads the weights")
    print(f"{median(fills):5.2f} s  MLX fills {pool / 2**30:.1f} GiB of new memory with zeros")
    print(f"{waking:5.2f} s  waking, with the default plan's pool of that size")
    return 0 if waking <= read + ALLOWANCE else f"Waking took over {ALLOWANCE} s more than that."


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
