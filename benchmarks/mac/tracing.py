"""Traces the steps of the real engine, and of mlx-lm, as lists of what each kernel has to do."""

import json
import math
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from vllm import SamplingParams

from metal_plugin.kernels.shaders import Launcher
from metal_plugin.layers.attention import patch_attention
from tests.support import dry

ELEMENTWISE = {
    *("Add", "Subtract", "Multiply", "Divide", "Negative", "Exp", "Sigmoid", "Tanh", "Power"),
    *("AsType", "Minimum", "Maximum", "LogAddExp"),
}
SORTED_FROM = 64  # From this many choices of experts on, mlx-lm sorts them by expert.


class Op(NamedTuple):
    name: str
    moved: float  # The bytes that it reads and writes.
    multiplies: float
    bound: dict  # The elements of each array that it binds, by the array's name.
    attention: dict | None = None  # The shapes of a call of MLX's attention, whose cost varies.


class Trace(NamedTuple):
    ops: list
    submissions: list  # The number of operations that have been submitted after each submission.
    num_tokens: int = 0


def _described(name, inputs, outputs, **facts):
    """Return the outputs of a kernel that only describes itself, in its source."""
    kernel = mx.fast.metal_kernel(
        name=name,
        input_names=[f"in{i}" for i in range(len(inputs))],
        output_names=[f"out{i}" for i in range(len(outputs))],
        source=f"//facts {json.dumps(facts)}\n",
    )
    shapes, dtypes = [x.shape for x in outputs], [x.dtype for x in outputs]
    one = (1, 1, 1)
    return kernel(
        inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, grid=one, threadgroup=one
    )


def _attention(queries, keys, values, *, mask=None, window_size=-1, force_fused=False, **_):
    (_, heads, rows, size), num_keys = queries.shape, keys.shape[2]
    facts = {"heads": heads, "rows": rows, "keys": num_keys, "size": size, "window": window_size}
    facts |= {"forced": force_fused, "array_mask": isinstance(mask, mx.array)}
    return _described("sdpa", [queries, keys, values], [queries], **facts)[0]


def _delta_rule(queries, keys, values, gates, betas, state, mask=None):
    inputs, multiplies = [queries, keys, values, gates, betas, state], 3 * state.size
    return _described("rule", inputs, [values, state], multiplies=multiplies * values.shape[1])


def _slab_work(launch, inputs):
    """Return the bytes that a launch moves in its slab, and its multiplications."""
    options = launch.options
    sizes, (_, tiles, depth) = dict(options["template"]), options["grid"]
    if launch.name == "attend":
        _, tokens, position, _, start, stop, *_ = np.array(inputs[4]).reshape(-1, 8).T
        start = np.maximum(start, position - (sizes["WINDOW"] or 2**30))
        num_keys = (np.minimum(stop, position + tokens) - start).sum() * tiles * depth
        per_key = 8 * sizes["FRAGMENTS"] * (sizes["KEY_SIZE"] + sizes["VALUE_SIZE"])
        return num_keys * sizes["ROW_BYTES"], num_keys * per_key
    if launch.name in ("delta", "delta_layer"):
        state = len(inputs[2]) * sizes["HEADS"] * sizes["VALUE_SIZE"] * sizes["KEY_SIZE"]
        return 2 * 4 * state, 3 * state * inputs[2].shape[1]
    # The others copy their inputs into the slab, or their outputs out of it.
    outputs = zip(options["output_shapes"], options["output_dtypes"], strict=True)
    return sum(x.nbytes for x in inputs) + sum(math.prod(s) * t.size for s, t in outputs), 0


class Tracer:
    """Runs steps with nothing evaluated, and describes them."""

    def __init__(self, device):
        self._device, self.slab_work = device, []

    def trace(self, step, kept):
        """Trace `step`. `kept` returns the arrays that the next step will start from."""
        events, sizes = [], []
        self._device.events.clear()
        self.slab_work.clear()

        def run(_):
            step()
            submitted = [
                [x for _, x in tree_flatten(arrays) if isinstance(x, mx.array)]
                for kind, arrays in self._device.events
                if kind == "submit"
            ]
            sizes.extend(map(len, submitted))
            return [x for arrays in submitted for x in arrays]

        mx.export_function(events.append, run, mx.zeros(1))
        dry.forget_graphs(kept())
        ops, position = self._ops([e for e in events if e["type"] == "primitive"])
        (outputs,) = (e["outputs"] for e in events if e["type"] == "outputs")
        done = np.maximum.accumulate([position.get(name, 0) for name, *_ in outputs])
        return Trace(ops, done[np.cumsum(sizes) - 1].tolist())

    def _ops(self, nodes):
        """Return the operations, and for each array how many of them it takes to make it."""
        ops, position, elementwise, slab_work = [], {}, set(), iter(self.slab_work)
        size_of = {}  # A view takes no more bytes than the array that it views.
        for node in nodes:
            name, inputs, outputs = node["name"], node["inputs"], node["outputs"]
            ins, outs = (
                [min(size_of.get(n, math.inf), math.prod(s) * t.size) for n, s, t in arrays]
                for arrays in (inputs, outputs)
            )
            if name in dry.VIEWS:
                size_of |= {n: ins[0] for n, *_ in outputs}
                elementwise |= {n for n, *_ in outputs if inputs[0][0] in elementwise}
                position |= {n: len(ops) for n, *_ in outputs}
                continue
            moved, multiplies, facts = sum(ins) + sum(outs), 0, None
            products = math.prod(outputs[0][1]) * (inputs[0][1] or [0])[-1] if inputs else 0
            if name in ELEMENTWISE:  # Compiling keeps what they pass to each other in registers.
                fresh = [b for b, (n, *_) in zip(ins, inputs, strict=True) if n not in elementwise]
                moved = sum(fresh) + (sum(outs) if len(fresh) == len(ins) else 0)
                elementwise.add(outputs[0][0])
            elif name in ("Gather", "SliceUpdate"):
                moved = 2 * (sum(outs) if name == "Gather" else ins[1])
            elif name in ("Matmul", "QuantizedMatmul", "AddMM"):
                rows = math.prod(outputs[0][1][:-1])
                multiplies = products * (1 if rows <= 8 else math.ceil(rows / 32) * 32 / rows)
            elif name == "GatherQMM":
                experts, choices = inputs[1][1][0], math.prod(inputs[-1][1])
                is_sorted = choices >= SORTED_FROM
                read = experts * (1 - (1 - 1 / experts) ** choices) if is_sorted else choices
                moved -= sum(ins[1:-2]) * (1 - read / experts)
                # On average, half a tile of 32 rows is wasted for each expert.
                multiplies = products * (1 + is_sorted * 16 * read / choices)
            elif name == "CustomKernel":
                kernel, source = node["arguments"][:2]
                name = dry.kernel_name(kernel)
                if "//facts " in source:
                    facts = json.loads(source.partition("//facts ")[2].partition("\n")[0])
                    multiplies = facts.pop("multiplies", 0)
                elif name.startswith("experts_"):
                    stacks = {
                        n: b
                        for b, (n, s, _) in zip(ins, inputs, strict=True)
                        if s[1:2] != [1] and len(s) > 1
                    }
                    stacks.pop(inputs[0][0], None)
                    experts, choices = inputs[5][1][0], math.prod(inputs[1][1])
                    multiplies = sum(math.prod(s[1:]) for _, s, t in inputs[3:] if t == mx.uint32)
                    multiplies *= 8 * choices  # A word holds 8 weights.
                    moved = sum(outs) + sum(stacks.values()) * choices / experts
                elif name not in ("merge", "route"):
                    extra, multiplies = next(slab_work)
                    moved += extra
            bound = {n: math.prod(shape) for n, shape, _ in (*inputs, *outputs)}
            ops.append(Op(name, moved, multiplies, bound, facts or None))
            position |= {n: len(ops) for n, *_ in outputs}
        return ops, position


@contextmanager
def tracer():
    """MLX cannot export compiled kernels, so nothing is compiled meanwhile."""
    with ExitStack() as stack:
        device = stack.enter_context(dry.dry_device(_attention, _delta_rule))
        tracing, on_slab = Tracer(device), Launcher.on_slab

        def recording(launcher, slab, launch, *inputs):
            tracing.slab_work.append(_slab_work(launch, inputs))
            return on_slab(launcher, slab, launch, *inputs)

        stack.enter_context(mock.patch.object(Launcher, "on_slab", recording))
        stack.enter_context(mock.patch.object(mx, "contiguous", mx.softmax))  # It has no export.
        patch_attention()  # That leads mlx-lm's calls to `_attention` too.
        mx.disable_compile()
        stack.callback(mx.enable_compile)
        yield tracing, device


def mlx_lm_steps(tracing, device, module, length):
    """Return the steps of mlx-lm's `generate_step` up to the first token, and the one after."""
    cache, traces = make_prompt_cache(module), []

    def state():
        return [c.state if hasattr(c, "cache") else (c.keys, c.values) for c in cache]

    def run(num_tokens):
        logits = module(dry.hollow((1, num_tokens), mx.int32), cache=cache)
        device.submit(state() if len(traces) < len(chunks) else mx.argmax(logits[:, -1], axis=-1))

    chunks = [min(2048, length - 1 - start) for start in range(0, length - 1, 2048)]
    for num_tokens in (*chunks, 1, 1, 1):
        trace = tracing.trace(partial(run, num_tokens), state)
        traces.append(trace._replace(num_tokens=num_tokens))
    return traces[:-2], traces[-1]


class Stepper:
    """Traces the real engine's steps, one at a time."""

    def __init__(self, tracing, running):
        self._tracing, self._running, self._count = tracing, running, 0
        running.record()

    def add(self, token_ids):
        self._count += 1
        params = SamplingParams(max_tokens=300, temperature=0, ignore_eos=True, detokenize=False)
        request = {"prompt_token_ids": token_ids}
        self._running.llm.llm_engine.add_request(str(self._count), request, params)

    def step(self):
        running = self._running
        trace = self._tracing.trace(running.core.step_fn, partial(dry.carried_over, running))
        return trace._replace(num_tokens=running.steps[-1].total_num_scheduled_tokens)

    def prefill(self, token_ids):
        """Return the steps of a new request, up to its first token."""
        self.add(token_ids)
        traces = [self.step()]
        while any(r.is_prefill_chunk for r in self._running.core.scheduler.running):
            traces.append(self.step())
        return traces

    def finish(self):
        self._running.llm.llm_engine.abort_request([str(n + 1) for n in range(self._count)])
        while self._running.core.batch_queue or self._running.core.scheduler.has_requests():
            dry.in_export(self._running.core.step_fn)
        self._running.logits.clear()


def count_ops(traces):
    return Counter(op.name for trace in traces for op in trace.ops)
