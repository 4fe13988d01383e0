"""The plugin's own share of start-up: its imports and every hook, less reading the weights.

Run from the repository's root: python -m benchmarks.startup
"""

import functools
import importlib
import inspect
import sys
import time
from collections import Counter

import mlx.core as mx
from vllm import LLM

from tests.support.server import SMOL

seconds = Counter()


def timed(owner, name, part, sign=1):
    function = getattr(owner, name)

    @functools.wraps(function)
    def call(*args, **kwargs):
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[part] += sign * (time.perf_counter() - started)

    setattr(owner, name, staticmethod(call) if inspect.ismethod(function) else call)


def main():
    # vLLM imports these itself, with or without us.
    for name in ("v1.engine.core", "v1.worker.worker_base", "model_executor.models.interfaces"):
        importlib.import_module(f"vllm.{name}")
    started = time.perf_counter()
    from metal_plugin import features, loader
    from metal_plugin.platform import metal, registry
    from metal_plugin.worker import worker

    features.feature_classes()
    seconds["imports, with MLX and mlx-lm"] = time.perf_counter() - started
    timed(registry.ConfigParser, "parse", "config and checks")
    timed(metal.MetalPlatform, "check_and_update_config", "config and checks")
    timed(loader.ModelLoader, "load", "building and probing the model")
    timed(loader, "read_weights", "building and probing the model", sign=-1)
    timed(worker.MetalWorker, "determine_available_memory", "shader check and plan")
    timed(worker.MetalWorker, "initialize_from_config", "a 256 MiB pool")
    dtype = "auto" if mx.metal.is_available() else "float32"
    LLM(SMOL, dtype=dtype, kv_cache_memory_bytes=2**28, use_tqdm_on_load=False)
    for part, value in seconds.items():
        print(f"{value:5.2f} s  {part}")
    print(f"{seconds.total():5.2f} s  in all")
    return 0 if seconds.total() < 3 else "The target of 3 s was missed."


if __name__ == "__main__":
    sys.exit(main())
