"""Traces an engine's passes once they repeat, with the part of the pass that each kernel serves."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import mlx.core as mx
import numpy as np
from vllm import SamplingParams

from benchmarks.mac.tracing import Event, arrays_of
from metal_plugin.features.interface import Speculator
from tests.support import dry
from tests.support.engine import prompt

TARGET, HEAD, SAMPLER, DRAFTER, END = "target", "output head", "sampler", "drafter", "end"
ATTENTION, RECURRENT, EXPERTS, WEIGHTS = "attention", "recurrent", "experts", "target weights"
PARTS = (WEIGHTS, EXPERTS, ATTENTION, RECURRENT, HEAD, DRAFTER, SAMPLER)
# The part that each of the target's kernels belongs to. Its norms and sums go with its weights.
_KERNELS = {
    ATTENTION: ("attend", "attend_rows", "merge", "write", "quantize", "gather", "sdpa"),
    RECURRENT: ("delta", "delta_layer", "rule", "read_state", "write_state"),
    EXPERTS: ("route", "experts_up", "experts_down", "GatherQMM"),
}
_PART_OF = {name: part for part, names in _KERNELS.items() for name in names}
_NUM_TIMED = 15


class Pass(NamedTuple):
    ops: list
    parts: list  # The part that each operation serves.
    events: list  # An event that needs none of this pass's operations has a count of 0 or less.
    host_shares: list  # The share of the host's time that comes just before each event.
    host_ratio: float  # The host's time, over that of a step of the reference.
    launches: Counter  # These are by part, with all of the target's together.


class _TimedEvents(list):
    """The device's events. Each has the time at which it came, in `times`."""

    def __init__(self):
        self.times = []

    def append(self, event):
        super().append(event)
        self.times.append(time.perf_counter())

    def clear(self):
        super().clear()
        self.times.clear()


class Passes:
    """Runs an engine's decodes, and adds an event to the device's at the end of each part."""

    def __init__(self, tracing, device, running):
        self._tracing, self._device, self._running = tracing, device, running
        self._depth, self._req_ids = 0, []
        device.events = _TimedEvents()

    def _mark(self, part, result=()):
        fence = self._running.runner.loaded.pool.storage.launcher.fence
        values = list(result.values()) if isinstance(result, dict) else result
        self._device.events.append((part, [*arrays_of(values), fence]))

    def _marked(self, part, original, *args, **kwargs):
        self._depth += 1
        result = original(*args, **kwargs)
        self._depth -= 1
        if not self._depth:  # The drafter also calls the target's output head.
            self._mark(part, result)
        return result

    @contextmanager
    def marking(self):
        running = self._running
        calls = [
            (running.model, "forward", TARGET),
            (running.model, "compute_logits", HEAD),
            (running.runner.sampler, "sample", SAMPLER),
        ]
        if speculator := running.feature(Speculator):
            calls += [(speculator, "propose", DRAFTER), (speculator, "observe", DRAFTER)]
        with ExitStack() as stack:
            for owner, name, part in calls:
                marked = partial(self._marked, part, getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, marked))
            yield self

    def _steps(self, count):
        for _ in range(count):
            self._tracing.slab_launches.clear()  # Only the last step is described.
            self._running.core.step_fn()
            self._mark(END)

    def _forget(self):
        dry.forget_graphs([self._device.events, dry.carried_over(self._running)])
        self._device.events.clear()

    def start(self, num_streams, context):
        """End the earlier streams, and bring new ones to their decodes."""
        engine, core = self._running.llm.llm_engine, self._running.core
        engine.abort_request(self._req_ids)
        params = SamplingParams(max_tokens=1000, temperature=0, ignore_eos=True, detokenize=False)
        self._req_ids = [f"{stream} of {num_streams} {context}" for stream in range(num_streams)]
        for stream, req_id in enumerate(self._req_ids):
            tokens = prompt([stream, num_streams, context], context)
            engine.add_request(req_id, {"prompt_token_ids": tokens}, params)
        requests = core.scheduler.requests.values()
        while any(request.num_output_tokens < 3 for request in requests):
            dry.in_export(partial(self._steps, 1))
            self._forget()

    def _count_launches(self):
        self._steps(3)
        events, launches = self._device.events, Counter()
        marks = [event for event in events if event[0] not in ("submit", "wait")]
        start = [index for index, (part, _) in enumerate(marks) if part == END][-2]
        totals = [
            dry.count_launches([arrays for _, arrays in marks[: stop + 1]]).total()
            for stop in range(start, len(marks))
        ]
        for (part, _), (before, after) in zip(marks[start + 1 :], pairwise(totals), strict=True):
            launches[part] += after - before
        self._forget()
        return launches

    def count_launches(self):
        """Return the launches of a pass by part. Compiling makes them fewer than its ops."""
        mx.enable_compile()
        try:
            return dry.in_export(self._count_launches)
        finally:
            mx.disable_compile()

    def _time(self, kinds, reference):
        """Return the median share of the host's time before each event, and that time's ratio."""
        events, rounds, ratios = self._device.events, [], []
        for _ in range(_NUM_TIMED):
            unit = reference()
            self._forget()
            started = time.perf_counter()
            self._steps(1)
            if [kind for kind, _ in events] == kinds:  # A pass at a block's end can differ.
                rounds.append(np.diff([started, *events.times]))
                ratios.append(rounds[-1].sum() / unit)
            self._forget()
        seconds = np.median(rounds, axis=0)
        return (seconds / seconds.sum()).tolist(), float(np.median(ratios))

    def trace(self, reference):
        """Trace a pass, and time its host beside `reference`, which returns a step's seconds."""
        kept = partial(dry.carried_over, self._running)
        trace = self._tracing.trace(partial(self._steps, 4), kept, only_submissions=False)
        *_, before, last = (i for i, event in enumerate(trace.events) if event.kind == END)
        start = max(event.num_ops for event in trace.events[: before + 1])
        events = [Event(kind, n - start) for kind, n in trace.events[before + 1 : last + 1]]
        ops, parts = trace.ops[start:], []
        for kind, num_ops in events:
            if kind not in ("submit", "wait"):
                for op in ops[len(parts) : max(num_ops, 0)]:
                    parts.append(_PART_OF.get(op.name, WEIGHTS) if kind == TARGET else kind)
        launches = self.count_launches()
        mx.enable_compile()
        try:
            timed = dry.in_export(partial(self._time, [kind for kind, _ in events], reference))
        finally:
            mx.disable_compile()
        return Pass(ops, parts, events, *timed, launches)
