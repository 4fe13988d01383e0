"""Replays a traced graph under the rule by which MLX's Metal backend holds memory.

A command buffer keeps the inputs of its operations until it completes. It is committed after 50
operations or 50 Mi bound elements, and the host encodes until more than ten are in flight. The
replay assumes the worst: the GPU finishes a buffer only when the host has to wait for it.
"""

import math
from collections import Counter, deque
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_lm.models import gated_delta

from metal_plugin.backend import Backend
from metal_plugin.cache.pool import KVPool, Placement
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.interception import watching
from metal_plugin.layers import recurrent
from tests.support.dry import VIEWS, dry_device

MAX_OPS, MAX_ELEMENTS, MAX_IN_FLIGHT = 50, 50 * 2**20, 10
# These write over an input of the same size, if nothing else holds it.
IN_PLACE = {"Add", "Subtract", "Multiply", "Divide", "Sigmoid", "Tanh", "Exp", "Power", "Softmax"}
WAIT = "ArcTan"  # No model uses this operation, so it marks where the host waits for the GPU.


def peak_bytes(events):
    """Return the most that a graph's intermediate arrays take at once."""
    nodes = [event for event in events if event["type"] == "primitive"]
    owner, size, elements = {}, {}, {}  # A view's owner is the array whose buffer it shares.
    uses = Counter()
    for node in nodes:
        for name, shape, _ in node["inputs"]:
            elements.setdefault(owner.setdefault(name, name), math.prod(shape))
        for name, shape, dtype in node["outputs"]:
            owner[name] = owner[node["inputs"][0][0]] if node["name"] in VIEWS else name
            if node["name"] not in VIEWS:
                elements[name], size[name] = math.prod(shape), math.prod(shape) * dtype.size
        uses.update({owner[name] for name, *_ in node["inputs"] if node["name"] not in VIEWS})

    live, in_flight, held, num_ops, peak = set(), deque(), set(), 0, 0
    for node in (node for node in nodes if node["name"] not in VIEWS):
        inputs = {owner[name] for name, *_ in node["inputs"]}
        uses.subtract(inputs)
        first = node["outputs"][0][0]
        if node["name"] in IN_PLACE:
            free = (x for x in inputs & live if not uses[x] and size[x] == size[first])
            live.discard(next((x for x in free if not any(x in b for b in (held, *in_flight))), 0))
        live |= {name for name, *_ in node["outputs"]}
        peak = max(peak, sum(size[name] for name in live))
        held, num_ops = held | inputs, num_ops + 1
        if num_ops > MAX_OPS or sum(elements[name] for name in held) > MAX_ELEMENTS:
            in_flight.append(held)
            held, num_ops = set(), 0
        if node["name"] == WAIT:
            in_flight, held, num_ops = deque(), set(), 0
        if len(in_flight) > MAX_IN_FLIGHT:
            in_flight.popleft()
        if not held:
            live = {x for x in live if uses[x] or any(x in buffer for buffer in (held, *in_flight))}
    return peak


def _delta_kernel(q, k, v, g, beta, state=None, mask=None):
    """On Metal the gated delta rule is one kernel, and on a CPU a loop over the tokens."""
    return mx.softmax(mx.depends(v, [q, k, g, beta]), -1), mx.softmax(state, -1)


def prefill_peak(model, num_tokens, wait_after_blocks=False):
    """Return the replayed peak of a first prefill, for a model that may have real shapes."""
    layouts = [layer.layout for layer in model.layers]
    page_bytes = max(getattr(x, "token_bytes", 0) * 64 or x.offsets[-1] for x in layouts)
    places = [Placement(0, 0, page_bytes)] * len(layouts)  # Nothing runs, so one slab will do.
    span, events = Span(0, num_tokens, [np.ones(-(-num_tokens // 64), np.int32)], 0), []
    pool = KVPool(Backend.METAL, 2, [64], model.layers, places)

    def mark_wait(block, *args, **kwargs):
        output = block(*args, **kwargs)
        if isinstance(output, tuple):
            return mx.arctan(output[0]), *output[1:]
        return mx.arctan(output)

    def step(token_ids):
        context = ForwardContext(skip_compiled=True)
        return model.forward(InputBatch.pack([span], token_ids, [0]), pool, context)

    mx.disable_compile()  # The exporter cannot describe compiled kernels.
    try:
        with (
            dry_device(),
            mock.patch.multiple(gated_delta, **dict.fromkeys(recurrent.DELTA_RULES, _delta_kernel)),
            mock.patch.object(mx, "contiguous", lambda x: mx.softmax(x, -1)),
            watching((block, mark_wait) for block in model.module.layers if wait_after_blocks),
        ):
            mx.export_function(events.append, step, mx.zeros(num_tokens, mx.int32))
    finally:
        mx.enable_compile()
    return peak_bytes(events)
