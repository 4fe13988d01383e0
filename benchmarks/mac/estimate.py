"""Estimates the time of traced steps on a Mac. Nothing here was measured on one."""

from collections import deque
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
MAX_IN_FLIGHT = 10
# Without tensor units, MLX's fused kernel for heads over 128 is reported to be this much slower.
FUSED_PENALTY = 1.2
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


def op_seconds(op, chip, constants):
    """Return an operation's time on the GPU, without that of launching it."""
    bandwidth = chip.bandwidth * constants.bandwidth_share
    matrix_rate = (chip.tensor_multiplies or chip.multiplies) * constants.multiply_share
    if op.attention is None:
        rate = matrix_rate if op.name in MATRIX_OPS else chip.multiplies * constants.multiply_share
        return max(op.moved / bandwidth, op.multiplies / rate)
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


def decode_step(trace, host, chip, constants):
    """Return the seconds of a decode step, and the share of them in which the GPU is idle.

    The host builds the step up to a submission, and encodes that into command buffers. It waits
    whenever more than ten full ones are in flight, and at the end for the previous step.
    """
    share = host.num_launches / len(trace.ops)
    max_ops, max_elements = host.limits or (chip.buffer_limit,) * 2
    costs = [op_seconds(op, chip, constants) + share * constants.launch_seconds for op in trace.ops]
    now, gpu_free, in_flight, ends = 0.0, 0.0, deque(), [0.0]
    for _ in range(6):
        for start, stop in zip([0, *trace.submissions], trace.submissions, strict=False):
            now += host.build_seconds * (stop - start) / len(trace.ops)
            first, bound = start, {}
            for index in range(start, stop):
                now, bound = now + share * ENCODE_SECONDS, bound | trace.ops[index].bound
                is_full = (index - first) * share >= max_ops or sum(
                    bound.values()
                ) >> 20 > max_elements
                if is_full or index == stop - 1:
                    gpu_free = max(gpu_free, now) + BUFFER_SECONDS + sum(costs[first : index + 1])
                    first, bound = index + 1, {}
                    in_flight += [gpu_free] * is_full
                    if len(in_flight) > MAX_IN_FLIGHT:
                        now = max(now, in_flight.popleft())
        now = max(now, ends[-1])
        ends.append(gpu_free)
    seconds = (ends[-1] - ends[-3]) / 2
    return seconds, 1 - sum(costs) / seconds


def fit(errors):
    """Return the constants that minimize `errors(constants)`, a list of logarithms of ratios."""
    start = np.array([0.8, 0.8, 2e-6])
    result = least_squares(lambda x: errors(Constants(*x * start)), np.ones(3), diff_step=1e-2)
    return Constants(*(result.x * start).tolist())
