"""Checks that the start-up check notices a GPU which ignores the fence between command buffers."""

import functools

import mlx.core as mx
import pytest

from metal_plugin.backend import Backend
from metal_plugin.kernels import shaders
from metal_plugin.kernels.emulator.kernel import EmulatedKernel
from metal_plugin.kernels.interface import AttentionParams, PageFormat, StateFormat
from metal_plugin.kernels.selfcheck import compare
from metal_plugin.kernels.selfcheck.pages import check_pages
from metal_plugin.kernels.selfcheck.states import check_states
from metal_plugin.kernels.slabs import ShaderStorage
from tests.support.backends import needs_emulator

pytestmark = needs_emulator
PAGES = (check_pages, PageFormat(2, 32, 32, mx.float32), 16, [AttentionParams(2, 32**-0.5)])
STATES = (check_states, StateFormat(((3, 8),), (mx.float32,)))


class UnorderedGPU:
    """An emulated GPU that is so fast that only a delayed kernel can be overtaken.

    When the shader `late` is delayed, it runs after the next two command buffers. That shader must
    have no output but the fence.
    """

    def __init__(self, monkeypatch, late):
        self.late, self.held, self.delayed_fence = late, None, None
        self.num_buffers = self.num_delays = self.num_late_compiles = 0
        submit, delayed = ShaderStorage.submit, compare._delayed

        def commit(storage, *results):
            self.num_buffers += 1
            if self.held and self.num_buffers > self.held[0] + 2:
                self.release()
            return submit(storage, *results)

        def delay(fence):
            self.num_delays += 1
            self.delayed_fence = delayed(fence)
            return self.delayed_fence

        monkeypatch.setattr(ShaderStorage, "submit", commit)
        monkeypatch.setattr(compare, "_delayed", delay)
        monkeypatch.setattr(mx.fast, "metal_kernel", self.compile)
        monkeypatch.setattr(shaders, "_kernel", functools.cache(shaders._kernel.__wrapped__))

    def release(self):
        (_, run), self.held = self.held, None
        run()

    def compile(self, **definition):
        kernel = EmulatedKernel(**definition)

        def launch(inputs, **options):
            if self.held and self.held[0] == self.num_buffers:  # One buffer's kernels keep order.
                self.release()
            if definition["name"] == f"paged_{self.late}" and inputs[1] is self.delayed_fence:
                self.held = (self.num_buffers, lambda: kernel(inputs=inputs, **options))
                return [mx.zeros_like(inputs[1])]
            num_variants = len(kernel._variants)
            outputs = kernel(inputs=inputs, **options)
            self.num_late_compiles += bool(self.num_delays) * (len(kernel._variants) - num_variants)
            return outputs

        return launch


@pytest.mark.parametrize(
    ("scenario", "late"),
    [(PAGES, "write"), (PAGES, "copy"), (STATES, "write_state"), (STATES, "copy")],
    ids=["write", "copy of a page", "write_state", "copy of a state"],
)
def test_a_kernel_that_is_overtaken_is_caught(monkeypatch, scenario, late):
    UnorderedGPU(monkeypatch, late)
    check, *arguments = scenario
    with pytest.raises(compare.KernelMismatch, match="without waiting"):
        check(Backend.METAL, *arguments)


@pytest.mark.parametrize("scenario", [PAGES, STATES], ids=["pages", "states"])
def test_order_is_checked_only_after_everything_is_compiled(monkeypatch, scenario):
    gpu = UnorderedGPU(monkeypatch, late=None)
    check, *arguments = scenario
    assert check(Backend.METAL, *arguments) < 1e-4
    assert gpu.num_delays > 0
    assert gpu.num_late_compiles == 0
