"""Makes mlx-lm and mlx-vlm take the branches that they take on a Mac, in this process."""

import re
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.pool import KVPool, Placement
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.emulator.kernel import EmulatedKernel
from tests.support.engine import prompt

# Code that behaves otherwise on a Mac matches this. `use_kernel` only ever guards one of these.
BRANCH = re.compile(r"metal\.is_available|default_device|metal_kernel|can_run_metal")
_PACKAGES = ("mlx_lm.models.", "mlx_lm.kernels.", "mlx_vlm.models.")
_BLOCK_SIZE, _BLOCKS_PER_SEQ = 16, 2
# The tokens that each of three sequences adds in each step: prefills, of which one has a single
# token, then decodes beside a prefill, decodes alone, a decode with drafts, and a lone decode.
STEPS = ((1, 3, 11), (1, 1, 10), (1, 1, 1), (0, 1, 4), (1, 0, 0))
# Kimi K3's kernels call these functions, which the emulator lacks since our shaders do not.
_MORE_MATH = """
namespace metal {
using namespace ::metal;
using ::metal::precise::exp;
inline float rsqrt(float x) { return 1.0f / __builtin_sqrtf(x); }
}
"""


def emulated_kernel(header="", **definition):
    return EmulatedKernel(header=_MORE_MATH + header, **definition)


class _Kernel:
    """A kernel that notes its name in `launched` whenever it is called."""

    def __init__(self, compiler, launched, **definition):
        self._kernel, self._launched = compiler(**definition), launched
        self._name = definition["name"]

    def __call__(self, **arguments):
        self._launched.add(self._name)
        return self._kernel(**arguments)


@cache
def _code_with_branches(path):
    text = Path(path).read_text()
    return compile(text, path, "exec") if BRANCH.search(text) else None


@contextmanager
def metal_branches(compiler=mx.fast.metal_kernel):
    """Force Metal's branches on in the imported models, and yield the names of launched kernels.

    `compiler` makes the kernels. Models also ask for Metal as they are imported, so each module
    that does is run again, and the kernels and flags of that run replace the module's own.
    """
    launched = set()

    def make_kernel(**definition):
        return _Kernel(compiler, launched, **definition)

    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(_PACKAGES) and module.__file__ and _code_with_branches(module.__file__)
    ]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(mx.metal, "is_available", lambda: True))
        stack.enter_context(mock.patch.object(mx, "default_device", lambda: mx.gpu))
        stack.enter_context(mock.patch.object(mx.fast, "metal_kernel", make_kernel))
        for module in modules:
            on_metal = {"__name__": module.__name__, "__package__": module.__package__}
            exec(_code_with_branches(module.__file__), on_metal)
            for name, value in on_metal.items():
                current = vars(module).get(name)
                if isinstance(value, _Kernel) or (value is True and current is False):
                    stack.enter_context(mock.patch.object(module, name, value))
                elif hasattr(current, "cache_clear"):  # It may hold a kernel, or None for one.
                    current.cache_clear()
                    stack.callback(current.cache_clear)
        yield launched


def make_pool(model, backend=Backend.METAL):
    """Return a pool for the three sequences of `STEPS`."""
    sizes = [
        layer.layout.token_bytes * _BLOCK_SIZE
        if isinstance(layer, AttentionLayer)
        else layer.layout.offsets[-1]
        for layer in model.layers
    ]
    places = [Placement(0, slab, size) for slab, size in enumerate(sizes)]
    pool = KVPool(backend, 1 + 3 * _BLOCKS_PER_SEQ, [_BLOCK_SIZE], model.layers, places)
    pool.storage.submit_early = lambda wait: None  # Nothing can be evaluated without Metal.
    return pool


def chunks_of(seq):
    """Return the token ids that one sequence adds in each of `STEPS`."""
    return [prompt(10 * step + seq, lengths[seq]) for step, lengths in enumerate(STEPS)]


def run_steps(model, pool):
    """Return the lazy logits at the end of each chunk of `STEPS`, by (sequence, step)."""
    logits = {}
    for step, lengths in enumerate(STEPS):
        spans = []
        for seq in sorted((seq for seq in range(3) if lengths[seq]), key=lengths.__getitem__):
            block_table = np.arange(1, 1 + _BLOCKS_PER_SEQ, dtype=np.int32) + seq * _BLOCKS_PER_SEQ
            position = sum(earlier[seq] for earlier in STEPS[:step])
            spans.append(Span(position, lengths[seq], [block_table], seq))
        token_ids = [token for span in spans for token in chunks_of(span.schedule_order)[step]]
        rows = model.logits(InputBatch.pack(spans, mx.array(token_ids), [1] * len(spans)), pool)
        logits |= {(span.schedule_order, step): row for span, row in zip(spans, rows, strict=True)}
    return logits
