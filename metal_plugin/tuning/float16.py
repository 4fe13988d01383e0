"""Finds out whether a model would prefill faster in float16, on chips that emulate bfloat16."""

import re
from functools import partial

import mlx.core as mx

from metal_plugin.models.families.overflow import overflows_float16
from metal_plugin.tuning import timing

_NUM_TOKENS, _SIZE = 512, 4096
_MAX_SECONDS = 3


def float16_gain(chip: str, model_type: str, dtype: mx.Dtype) -> float | None:
    """Return how many times as fast float16 multiplies, or None unless it is worth suggesting."""
    is_old_chip = re.match(r"Apple M[12]\b", chip)
    if not is_old_chip or dtype != mx.bfloat16 or overflows_float16(model_type):
        return None
    workloads = {"bfloat16": _workload(mx.bfloat16), "float16": _workload(mx.float16)}
    seconds = timing.race(workloads, timing.now() + _MAX_SECONDS)
    if timing.winner(seconds, "bfloat16") != "float16":
        return None
    return seconds["bfloat16"] / seconds["float16"]


def _workload(dtype: mx.Dtype) -> timing.Workload:
    """Return one projection of a prefill, with weights of 4 bits."""
    weights = mx.quantize(mx.random.normal((_SIZE, _SIZE), dtype))
    return partial(mx.quantized_matmul, mx.random.normal((_NUM_TOKENS, _SIZE), dtype), *weights)
