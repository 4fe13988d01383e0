"""Checks that the fence orders the kernels that touch a slab, in the graph that a Mac would run.

The graph is traced through the real `mx.fast.metal_kernel`, and is never evaluated.
"""

import itertools

import mlx.core as mx
import numpy as np
import pytest

from metal_plugin.backend import Backend
from metal_plugin.cache.pool import KVPool, Placement
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.shaders import Slab
from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.loading import build_module
from metal_plugin.models.probe import probe_model

# Each step has the (num_computed_tokens, query_len) of two sequences. The steps are two prefills,
# a mixed batch, and two decodes of which one spans two partitions.
STEPS = [[(0, 20), (0, 270)], [(20, 1), (270, 12)], [(21, 1), (282, 1)]]


def traced_steps(folder):
    """Return the events that MLX's exporter reports for running `STEPS` on a model."""
    model = probe_model(build_module(open_checkpoint(folder), mx.float32), "model", mx.float32)
    # All the layers share two slabs.
    places = [Placement(0, index % 2, 2**16) for index in range(len(model.layers))]
    pool = KVPool(Backend.METAL, 16, [64], model.layers, places)
    storage, block_tables = pool.storage, np.arange(1, 11, dtype=np.int32).reshape(2, 5)
    storage.submit_early = lambda wait: None  # An export cannot evaluate anything.
    slabs = list(storage.slabs.values())

    def steps(fence, *arrays):
        storage.launcher.fence = fence
        for slab, start, memory in zip(slabs, arrays[:2], arrays[2:], strict=True):
            slab.start, slab.memory = start, memory
        logits = []
        for extents in STEPS:
            storage.copy([(1, 12)])
            spans = [
                Span(*extent, [block_table], 0)
                for extent, block_table in zip(extents, block_tables, strict=True)
            ]
            tokens = mx.ones(sum(span.query_len for span in spans), mx.int32)
            logits.append(model.logits(InputBatch.pack(spans, tokens, [1, 1]), pool))
        return [storage.launcher.fence, *logits]

    events = []
    arrays = [*(slab.start for slab in slabs), *(slab.memory for slab in slabs)]
    mx.disable_compile()  # The exporter cannot describe compiled kernels.
    try:
        mx.export_function(events.append, steps, storage.launcher.fence, *arrays)
    finally:
        mx.enable_compile()
    return events


@pytest.mark.parametrize("model_type", ["llama", "lfm2", "gemma4", "llama4"])
def test_the_fence_orders_every_kernel_that_touches_a_slab(checkpoint, model_type):
    events = traced_steps(checkpoint(model_type, head_dim=64))
    fence, *arrays = next(event["inputs"] for event in events if event["type"] == "inputs")
    starts, memories = set(arrays[:2]), set(arrays[2:])
    nodes = [event for event in events if event["type"] == "primitive"]

    assert not any(memories & set(node["inputs"]) for node in nodes)
    touching = [node for node in nodes if starts & set(node["inputs"])]
    assert {node["name"] for node in touching} == {"CustomKernel"}
    launched = {node["arguments"][0].split("_")[3] for node in touching}
    assert launched >= {"write", "copy"} and launched & {"gather", "attend"}
    largest = max(np.prod(shape) for node in touching for _, shape, _ in node["inputs"][:1])
    assert largest == 16

    # The kernels form a single chain, from the first fence to the one that the step submits.
    assert fence in touching[0]["inputs"]
    for earlier, later in itertools.pairwise(touching):
        assert earlier["outputs"][0] in later["inputs"]
    results = next(event["outputs"] for event in events if event["type"] == "outputs")
    assert results[0] == touching[-1]["outputs"][0]


def test_a_slab_start_is_a_view_of_the_slab():
    slab = Slab(4, 4096)
    start, memory = np.asarray(slab.start), np.asarray(slab.memory)
    assert (start.ctypes.data, start.size) == (memory.ctypes.data, 16)
    assert start.flags.c_contiguous
