"""Counts the work of the start-up check on a Mac, and what the doctor's check compiles.

No kernel runs here. The prices of the work are assumptions, since none was measured on a Mac.
"""

import functools
import math
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from metal_plugin.backend import Backend
from metal_plugin.cache.pool import KVPool, Placement
from metal_plugin.kernels import shaders
from metal_plugin.kernels.selfcheck import compare, fused, last_block, pages
from metal_plugin.kernels.selfcheck.every_shader import check_every_shader
from metal_plugin.worker.backends import check_pool, checked_backend
from tests.kernels.real_layers import REAL_MODELS, real_layers

SECONDS_EACH = {
    "variants": 0.075,
    "launches": 1e-4,
    "threads": 2e-10,
    "waits": 2e-3,  # A wait includes the work of the twin and of the comparison.
    "delays": 2e-3,
    "random numbers": 1e-8,
}


class Work:
    """Takes the place of the GPU, and counts what is asked of it."""

    def __init__(self, monkeypatch):
        self.counts, self.variants = Counter(), set()
        work = self

        class Generator(np.random.Generator):
            def standard_normal(self, shape, dtype=np.float64):
                work.counts["random numbers"] += math.prod(shape)
                return np.ones(shape, dtype)

        monkeypatch.setattr(np.random, "default_rng", lambda s: Generator(np.random.PCG64(s)))
        monkeypatch.setattr(mx.fast, "metal_kernel", self.compile)
        monkeypatch.setattr(shaders, "_kernel", functools.cache(shaders._kernel.__wrapped__))
        monkeypatch.setattr(compare, "_delayed", lambda fence: self.count("delays") or fence)
        monkeypatch.setattr(mx, "eval", lambda *_: self.count("waits"))
        monkeypatch.setattr(mx, "async_eval", lambda *_: None)
        for module in (compare, fused, last_block, pages):
            monkeypatch.setattr(module, "require_close", lambda *_: self.count("waits") or 0.0)

    def count(self, name, amount=1):
        self.counts[name] += amount

    def compile(self, name, **_):
        def launch(inputs, template, grid, output_shapes, output_dtypes, **_):
            # MLX compiles a library for each combination of these.
            types = [(array.dtype, array.size < 8) for array in inputs]
            self.variants.add((name, repr((template, types, output_dtypes))))
            self.counts["variants"] = len(self.variants)
            self.count("launches")
            self.count("threads", math.prod(grid))
            return list(map(mx.zeros, output_shapes, output_dtypes))

        return launch


@pytest.mark.parametrize(("model", "bits"), [*((m, 0) for m in REAL_MODELS), ("Gemma 4 31B", 4)])
def test_the_check_stays_under_three_seconds(monkeypatch, record_property, model, bits):
    layers, page_sizes = real_layers(model, bits)
    # A model has many layers of each kind, which must add no work.
    layers, page_sizes = layers * 30, page_sizes * 30
    places = [Placement(index, index, size) for index, (_, size) in enumerate(page_sizes)]
    work = Work(monkeypatch)

    assert checked_backend(Backend.METAL, layers, page_sizes) is Backend.METAL
    num_variants = len(work.variants)
    check_pool(KVPool(Backend.METAL, 2**16, [n for n, _ in page_sizes], layers, places), layers)
    work.count("waits", -len(layers))  # The pool waits for each of its slabs, check or no check.

    assert len(work.variants) == num_variants
    assert work.counts.keys() == SECONDS_EACH.keys()
    seconds = sum(SECONDS_EACH[name] * count for name, count in work.counts.items())
    record_property("work", f"{seconds:.1f} s for {dict(work.counts)}")
    assert seconds < 3


def test_the_doctor_compiles_every_shader(monkeypatch):
    work = Work(monkeypatch)
    check_every_shader(Backend.METAL)
    files = {f"paged_{path.stem}" for path in Path(shaders.__file__).parent.glob("*.metal")}
    assert {name for name, _ in work.variants} == files - {"paged_common", "paged_matvec"}
