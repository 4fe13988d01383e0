"""Traces the steps of the real engine, and of mlx-lm, as lists of what each kernel has to do."""

import json
import math
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, chain, islice
from typing import NamedTuple
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from scipy.stats import binom
from vllm import SamplingParams

from metal_plugin.kernels.moe import ROWS_PER_LOAD
from metal_plugin.kernels.shaders import Launcher
from metal_plugin.layers.attention import patch_attention
from tests.support import dry

ELEMENTWISE = {
    *("Add", "Subtract", "Multiply", "Divide", "Negative", "Exp", "Sigmoid", "Tanh", "Power"),
    *("AsType", "Minimum", "Maximum", "LogAddExp"),
}
SORTS, SORT_BLOCK = {"Sort", "ArgSort", "Partition", "ArgPartition"}, 2048
SORTED_FROM = 64  # From this many choices of experts on, mlx-lm sorts them by expert.


class SlabWork(NamedTuple):
    """What a kernel does that its inputs and outputs do not show."""

    read: int = 0  # The bytes that it reads in its slab.
    written: int = 0
    multiplies: int = 0


class Event(NamedTuple):
    kind: str  # It is "submit", "wait", or whatever else has been added to the device's events.
    num_ops: int  # It takes this many of a trace's operations to make the event's arrays.


class Op(NamedTuple):
    name: str
    moved: float  # The bytes that it reads and writes.
    multiplies: float
    bound: dict  # The elements of each array that it binds, by the array's name.
    attention: dict | None = None  # The shapes of a call of MLX's attention, whose cost varies.
    rows: int = 0  # Those of a product with a quantized matrix.
    slab: SlabWork = SlabWork()
    output_bytes: int = 0


class Trace(NamedTuple):
    ops: list
    events: list
    num_tokens: int = 0

    @property
    def submissions(self):
        """The number of operations that have been submitted after each submission."""
        return list(accumulate((n for kind, n in self.events if kind == "submit"), max))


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


def _attention_work(sizes, grid, jobs, skips_padding):
    _, tokens, position, _, start, stop, *_ = np.array(jobs).reshape(-1, 8).T
    start = np.maximum(start, position - (sizes["WINDOW"] or 2**30))
    num_keys = (np.minimum(stop, position + tokens) - start) * grid[2]
    fragments = -(-tokens * sizes["GROUP"] // 8) if skips_padding else sizes["FRAGMENTS"] * grid[1]
    multiplies = (num_keys * 8 * fragments).sum() * (sizes["KEY_SIZE"] + sizes["VALUE_SIZE"])
    return SlabWork(num_keys.sum() * grid[1] * sizes["ROW_BYTES"], 0, multiplies)


def _slab_work(launch, inputs):
    options = launch.options
    sizes, grid = dict(options["template"]), options["grid"]
    if launch.name == "attend":
        return _attention_work(sizes, grid, inputs[4], skips_padding=False)
    if launch.name == "attend_rows":
        return _attention_work(sizes, grid, inputs[2], skips_padding=True)
    if launch.name in ("delta", "delta_layer"):
        size = sizes["HEADS"] * sizes["VALUE_SIZE"] * sizes["KEY_SIZE"]
        if launch.name == "delta":
            num_seqs, num_steps, page = len(inputs[2]), math.prod(inputs[2].shape[:2]), 4 * size
        else:  # Its page starts with the convolution's state, and its scratch has a row a step.
            num_seqs, num_steps = grid[2], options["output_shapes"][-1][0]
            page = 4 * (sizes["STATE_WORD"] + size)
        reads, writes = (np.array(inputs[0]).reshape(-1, 2)[:num_seqs] >= 0).sum(axis=0)
        return SlabWork(reads * page, writes * page, 3 * size * num_steps)
    # The others copy their outputs out of the slab, or their inputs into it.
    outputs = zip(options["output_shapes"], options["output_dtypes"], strict=True)
    return SlabWork(sum(math.prod(s) * t.size for s, t in outputs), sum(x.nbytes for x in inputs))


def _loads(choices_shape, num_experts):
    """Return how often the fused kernels load an expert, if the rows choose independently."""
    num_rows, *_, top_k = choices_shape
    counts = np.arange(num_rows + 1)
    return binom.pmf(counts, num_rows, top_k / num_experts) @ np.ceil(counts / ROWS_PER_LOAD)


def _touches_slab(node):
    return node["name"] == "CustomKernel" and "next_fence" in node["arguments"][1]


def arrays_of(tree):
    return [x for _, x in tree_flatten(tree) if isinstance(x, mx.array)]


class Tracer:
    """Runs steps with nothing evaluated, and describes them."""

    def __init__(self, device):
        # A traced launch on a slab is described only if it is still in this list, with its inputs.
        self._device, self.slab_launches = device, []

    def trace(self, step, kept, only_submissions=True):
        """Trace `step`. `kept` returns the arrays that the next step will start from."""
        exported, events = [], []
        self._device.events.clear()
        self.slab_launches.clear()

        def run(_):
            step()
            for kind, arrays in self._device.events:
                if kind == "submit" or not only_submissions:
                    events.append((kind, arrays_of(arrays)))
            return [x for _, arrays in events for x in arrays]

        mx.export_function(exported.append, run, mx.zeros(1))
        dry.forget_graphs(kept())
        ops, position = self._ops([e for e in exported if e["type"] == "primitive"])
        (outputs,) = (e["outputs"] for e in exported if e["type"] == "outputs")
        done = (position.get(name, 0) for name, *_ in outputs)
        return Trace(ops, [Event(k, max(islice(done, len(x)), default=0)) for k, x in events])

    def _ops(self, nodes):
        """Return the operations, and for each array how many of them it takes to make it."""
        ops, position, elementwise = [], {}, set()
        # The fence keeps the launches on slabs in order, so the recorded ones are the last.
        num_earlier = sum(map(_touches_slab, nodes)) - len(self.slab_launches)
        slab_launches = chain([None] * num_earlier, self.slab_launches)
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
            rows, slab = 0, SlabWork()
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
                rows *= name == "QuantizedMatmul"
            elif name in SORTS:  # MLX sorts blocks, and then merges them in pairs, with indices.
                num_merges = max(0, math.ceil(math.log2(inputs[0][1][-1] / SORT_BLOCK)))
                moved += num_merges * 2 * (ins[0] + 4 * math.prod(inputs[0][1]))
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
                    moved = sum(outs) + sum(stacks.values()) * _loads(inputs[1][1], experts)
                elif _touches_slab(node) and (recorded := next(slab_launches)):
                    launch, launch_inputs = recorded
                    assert launch.name == name, f"the graph has {name} in place of {launch.name}"
                    slab = _slab_work(launch, launch_inputs)
                    moved, multiplies = moved + slab.read + slab.written, slab.multiplies
            bound = {n: math.prod(shape) for n, shape, _ in (*inputs, *outputs)}
            ops.append(Op(name, moved, multiplies, bound, facts or None, rows, slab, sum(outs)))
            position |= {n: len(ops) for n, *_ in outputs}
        return ops, position


@contextmanager
def tracer():
    """MLX cannot export compiled kernels, so nothing is compiled meanwhile."""
    with ExitStack() as stack:
        device = stack.enter_context(dry.dry_device(_attention, _delta_rule))
        tracing, on_slab = Tracer(device), Launcher.on_slab

        def recording(launcher, slab, launch, *inputs):
            tracing.slab_launches.append((launch, inputs))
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
