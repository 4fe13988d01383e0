"""Replays a traced graph under the rule by which MLX's Metal backend holds memory.

A command buffer keeps the inputs of its operations until it completes. It is committed at a
submission or at its limits, and the host encodes until more than ten are in flight. The replay
assumes the worst: the GPU finishes a buffer only when the host has to wait for it.
"""

import math
from collections import Counter, deque
from unittest import mock

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.cache.pool import KVPool, Placement
from metal_plugin.forward_context import ForwardContext
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.interception import watching
from metal_plugin.layers.submission import COMMAND_BUFFER_LIMITS
from tests.support.dry import VIEWS, dry_device

MAX_OPS, MAX_MI_ELEMENTS = COMMAND_BUFFER_LIMITS.values()
MAX_IN_FLIGHT = 10
# These write over an input of the same size, if nothing else holds it.
IN_PLACE = {"Add", "Subtract", "Multiply", "Divide", "Sigmoid", "Tanh", "Exp", "Power", "Softmax"}
# No model uses these operations. They mark where the host submits, where it submits and waits for
# the previous submission, and where it waits for everything.
SUBMIT, SUBMIT_AND_WAIT, WAIT = "ArcSin", "ArcCos", "ArcTan"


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
    is_counted, num_new = deque(), 0  # The latter counts the buffers of the current submission.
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
        is_full = num_ops > MAX_OPS or sum(elements[name] for name in held) >> 20 > MAX_MI_ELEMENTS
        if is_full or node["name"] in (SUBMIT, SUBMIT_AND_WAIT):
            in_flight.append(held)
            is_counted.append(is_full)  # MLX does not count a buffer that a submission has ended.
            held, num_ops, num_new = set(), 0, num_new + 1
        num_kept = {SUBMIT_AND_WAIT: num_new, WAIT: 0}.get(node["name"], len(in_flight))
        while len(in_flight) > num_kept or sum(is_counted) > MAX_IN_FLIGHT:
            in_flight.popleft(), is_counted.popleft()
        if node["name"] in (SUBMIT, SUBMIT_AND_WAIT, WAIT):
            held, num_ops, num_new = set(), 0, 0
        if not held:
            live = {x for x in live if uses[x] or any(x in buffer for buffer in (held, *in_flight))}
    return peak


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

    def mark_submission(wait):
        launcher = pool.storage.launcher
        marker = (mx.arccos if wait else mx.arcsin)(launcher.fence.view(mx.float32))
        launcher.fence = marker.view(mx.uint32)
        submitted.append(launcher.fence)

    def step(token_ids):
        context = ForwardContext(skip_compiled=True)
        output = model.forward(InputBatch.pack([span], token_ids, [0]), pool, context)
        return *submitted, output

    pool.storage.submit_early, submitted = mark_submission, []

    mx.disable_compile()  # The exporter cannot describe compiled kernels.
    try:
        with (
            dry_device(),
            mock.patch.object(mx, "contiguous", lambda x: mx.softmax(x, -1)),
            watching((block, mark_wait) for block in model.module.layers if wait_after_blocks),
        ):
            mx.export_function(events.append, step, mx.zeros(num_tokens, mx.int32))
    finally:
        mx.enable_compile()
    return peak_bytes(events)
