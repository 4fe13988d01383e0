"""Estimates the time of traced steps on a Mac. Nothing here was measured on one."""

from collections import Counter, deque
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares


class Chip(NamedTuple):
    bandwidth: float  # Bytes a second, as Apple publishes it.
    multiplies: float  # A second, in the GPU's cores.
    tensor_multiplies: float  # A second, in its tensor units, or 0 if it has none.
    buffer_limit: int  # MLX's default for the operations and the Mi elements of a command buffer.


# The rates of multiplication are assumed, from the numbers of cores and their clocks.
CHIPS = {
    "M1 Max": Chip(400e9, 5.2e12, 0, 50),
    "M4 Max": Chip(546e9, 8.1e12, 0, 50),
    "M5 Pro": Chip(307e9, 4.1e12, 15e12, 40),
}
# These are assumed, and not fitted. The first two are the host's, for each of mlx-lm's launches.
BUILD_SECONDS = ENCODE_SECONDS = 2e-6
BUFFER_SECONDS = 20e-6  # The GPU pauses between command buffers.
WAKE_SECONDS = 150e-6  # The host takes this long to learn that the GPU has finished.
MAX_IN_FLIGHT = 10
# Without tensor units, MLX's fused kernel for heads over 128 is reported to be this much slower.
FUSED_PENALTY = 1.2
# A quantized matrix takes this many times as long for a few rows as for one. That is reported for
# 3 to 8 rows, and assumed for the rest of MLX's tile of 32.
FEW_ROWS, FEW_ROWS_COST = range(3, 33), 1.75
MATRIX_OPS = {"Matmul", "QuantizedMatmul", "AddMM", "GatherQMM"}


class Constants(NamedTuple):
    """These are fitted to published figures."""

    bandwidth_share: float
    multiply_share: float
    launch_seconds: float


class Host(NamedTuple):
    """How one side drives the GPU in a decode step."""

    num_launches: int  # Compiling makes these fewer than a trace's operations.
    build_seconds: float
    limits: tuple[int, int] | None = None  # A command buffer's, if they are not MLX's defaults.


def op_seconds(op, chip, constants, few_rows_cost=FEW_ROWS_COST):
    """Return an operation's time on the GPU, without that of launching it."""
    bandwidth = chip.bandwidth * constants.bandwidth_share
    matrix_rate = (chip.tensor_multiplies or chip.multiplies) * constants.multiply_share
    if op.attention is None:
        rate = matrix_rate if op.name in MATRIX_OPS else chip.multiplies * constants.multiply_share
        cost = few_rows_cost if op.rows in FEW_ROWS else 1
        return max(cost * op.moved / bandwidth, op.multiplies / rate)
    heads, rows, keys, size, window, forced, array_mask = op.attention.values()
    if rows <= 8:
        return op.moved / bandwidth
    is_large = size > 128
    by_itself = chip.tensor_multiplies and (size == 512 or (rows >= 1024 and not array_mask))
    is_fused = forced or not is_large or by_itself
    if is_fused and not array_mask:  # It skips the keys that the mask hides.
        keys = min(keys - rows / 2, window + 64 if window > 0 else keys)
    scores = heads * rows * keys
    seconds = op.moved / bandwidth + scores * 2 * size / matrix_rate
    with_scores = seconds + 6 * 2 * scores / bandwidth  # Three kernels write and read them.
    if not is_fused:
        return with_scores
    return FUSED_PENALTY * with_scores if is_large and not chip.tensor_multiplies else seconds


def gpu_seconds(traces, chip, constants):
    """Return the time of steps that are large enough to hide the host."""
    ops = (op for trace in traces for op in trace.ops)
    return sum(op_seconds(op, chip, constants) + constants.launch_seconds for op in ops)


class Queue:
    """Plays the host's submissions through MLX's command buffers.

    The host encodes a submission into buffers, and waits whenever more than ten full ones are in
    flight. `now` is the host's clock, and the GPU is free again at `gpu_free`.
    """

    def __init__(self, ops, costs, host, chip):
        """`costs` has the GPU's seconds for each of `ops`."""
        self._ops, self._costs, self._share = ops, costs, host.num_launches / len(ops)
        self._max_ops, self._max_elements = host.limits or (chip.buffer_limit,) * 2
        self._in_flight = deque()
        self.now = self.gpu_free = 0.0
        self.num_buffers = 0

    def submit(self, start, stop):
        first, bound = start, {}
        for index in range(start, stop):
            self.now += self._share * ENCODE_SECONDS
            bound |= self._ops[index].bound
            is_full = (index - first) * self._share >= self._max_ops
            is_full |= sum(bound.values()) >> 20 > self._max_elements
            if is_full or index == stop - 1:
                seconds = BUFFER_SECONDS + sum(self._costs[first : index + 1])
                self.gpu_free = max(self.gpu_free, self.now) + seconds
                first, bound, self.num_buffers = index + 1, {}, self.num_buffers + 1
                self._in_flight += [self.gpu_free] * is_full
                if len(self._in_flight) > MAX_IN_FLIGHT:
                    self.now = max(self.now, self._in_flight.popleft())


def decode_step(trace, host, chip, constants):
    """Return the seconds of a decode step, and the share of them in which the GPU is idle.

    The host builds the step up to each submission, and at the end waits for the previous step.
    """
    launch_seconds = constants.launch_seconds * host.num_launches / len(trace.ops)
    costs = [op_seconds(op, chip, constants) + launch_seconds for op in trace.ops]
    queue, ends = Queue(trace.ops, costs, host, chip), [0.0]
    for _ in range(6):
        for start, stop in pairwise([0, *trace.submissions]):
            queue.now += host.build_seconds * (stop - start) / len(trace.ops)
            queue.submit(start, stop)
        queue.now = max(queue.now, ends[-1])
        ends.append(queue.gpu_free)
    seconds = (ends[-1] - ends[-3]) / 2
    return seconds, 1 - sum(costs) / seconds


def drafting_pass(traced, host, chip, constants, few_rows_cost=FEW_ROWS_COST):
    """Return the seconds of a pass with drafts, by where they go.

    The host does what it was traced to do, and waits where it did. Its `build_seconds` are spread
    over the pass as its time was on this machine.
    """
    ops, seconds = traced.ops, Counter()
    costs = [op_seconds(op, chip, constants, few_rows_cost) for op in ops]
    for part, cost in zip(traced.parts, costs, strict=True):
        seconds[part] += cost
    launch_seconds = constants.launch_seconds * host.num_launches
    queue = Queue(ops, [cost + launch_seconds / len(ops) for cost in costs], host, chip)
    num_passes, submitted, ends = 6, 0, []
    done_at = {0: 0.0}  # This has the time at which the GPU ends each submission, by its last op.
    for first in range(0, num_passes * len(ops), len(ops)):
        for (kind, num_ops), share in zip(traced.events, traced.host_shares, strict=True):
            queue.now += share * host.build_seconds
            needed = first + num_ops
            if kind in ("submit", "wait") and needed > submitted:
                if submitted < first:  # The previous pass left these to be submitted with this.
                    queue.submit(submitted - first + len(ops), len(ops))
                queue.submit(max(submitted - first, 0), num_ops)
                submitted, done_at[needed] = needed, queue.gpu_free
            if kind == "wait":
                done = next(time for stop, time in done_at.items() if stop >= needed)
                queue.now = max(queue.now, done + WAKE_SECONDS)
        ends.append(queue.gpu_free)
    seconds["launches"] = launch_seconds + BUFFER_SECONDS * queue.num_buffers / num_passes
    seconds["host gap"] = max(0, (ends[-1] - ends[-3]) / 2 - seconds.total())
    return seconds


def fit(errors):
    """Return the constants that minimize `errors(constants)`, a list of logarithms of ratios."""
    start = np.array([0.8, 0.8, 2e-6])
    result = least_squares(lambda x: errors(Constants(*x * start)), np.ones(3), diff_step=1e-2)
    return Constants(*(result.x * start).tolist())
