"""What the paper Mac's reports share: the models, the fitted constants and the missed counts."""

import math
import statistics
from dataclasses import replace

from benchmarks.mac import estimate
from benchmarks.mac.estimate import CHIPS, Host
from benchmarks.mac.tracing import mlx_lm_steps, tracer
from metal_plugin.kernels.tuning import ALL_FUSED
from tests.support import dry
from tests.support.real_shapes import GPT_OSS_MXFP4, MODELS, QWEN_30B

A3B, DENSE_HYBRID, GEMMA, GPT_OSS = "Qwen3.5-35B-A3B", "Qwen3.5-27B", "Gemma 4 31B", "gpt-oss-20b"
CONFIGS = {name: MODELS[name][0] for name in (A3B, DENSE_HYBRID, GEMMA)} | {GPT_OSS: GPT_OSS_MXFP4}
HYBRIDS = (A3B, DENSE_HYBRID)
LENGTHS = (1000, 32_000, 100_000)
# What the tuner would choose with and without tensor units, if the estimate's costs are right.
TUNINGS = {
    True: replace(ALL_FUSED, piece_scale=8),
    False: replace(ALL_FUSED, unfused_head_sizes=frozenset([256])),
}
# These are mlx-lm's own figures for an M4 Max, from its BENCHMARKS.md: the model, its bits and
# group size, and tokens a second in a prompt of 2,048 and after it. The first three are fitted.
QWEN_4B = MODELS["Qwen3-4B"][0]
PUBLISHED = [
    (QWEN_4B, 8, 64, 1606.573, 86.907),
    (QWEN_4B, 4, 64, 1622.27, 134.52),
    (QWEN_30B, 4, 64, 1753.90, 113.33),
    (QWEN_4B, 16, 0, 1780.63, 52.47),
    (QWEN_4B, 6, 64, 1576.73, 104.68),
    (QWEN_4B, 5, 32, 1570.80, 110.29),
    (QWEN_4B, 5, 64, 1584.33, 116.39),
    (QWEN_4B, 4, 32, 1610.03, 126.00),
    (QWEN_30B, 8, 64, 1719.47, 83.16),
    (QWEN_30B, 6, 64, 1667.45, 94.14),
    (QWEN_30B, 5, 64, 1664.24, 101.00),
]
NUM_FITTED = 3
missed = []


def count(title, value, is_met, target):
    print(f"  {title}: {value} (target {target}){'' if is_met else '  MISSED'}", flush=True)
    missed.extend([] if is_met else [title])


def mlx_lm_host(config):
    def launches():
        with dry.dry_device() as device:
            return dry.mlx_lm_launches(device, config, 600).total()

    num_launches = dry.in_export(launches)
    return Host(num_launches, num_launches * estimate.BUILD_SECONDS)


def speeds(steps, side, chip, constants):
    """Return the tokens a second of a prefill and of the decode after it, and the GPU's idle."""
    chunks, decode = steps
    seconds, idle = estimate.decode_step(decode, side, chip, constants)
    num_tokens = sum(chunk.num_tokens for chunk in chunks)
    return num_tokens / estimate.gpu_seconds(chunks, chip, constants), 1 / seconds, idle


def calibrate(checks=True):
    """Return the fitted constants. With `checks`, count their error on the other figures."""
    rows, hosts = [], {id(config): mlx_lm_host(config) for config in (QWEN_4B, QWEN_30B)}
    for config, bits, group_size, *published in PUBLISHED[: None if checks else NUM_FITTED]:
        quantization = {"bits": bits, "group_size": group_size} if group_size else None
        with tracer() as traced:
            module = dry.hollow_module(config | {"quantization": quantization})
            rows.append((mlx_lm_steps(*traced, module, 2048), hosts[id(config)], published))

    def errors(constants, rows):
        return [
            math.log(ours / theirs)
            for steps, side, published in rows
            for ours, theirs in zip(
                speeds(steps, side, CHIPS["M4 Max"], constants), published, strict=False
            )
        ]

    constants = estimate.fit(lambda constants: errors(constants, rows[:NUM_FITTED]))
    print(f"Fitted to {2 * NUM_FITTED} of mlx-lm's published figures: {constants}")
    if not checks:
        return constants
    others = [abs(math.expm1(error)) for error in errors(constants, rows[NUM_FITTED:])]
    value = f"{statistics.mean(others):.1%} on average, {max(others):.1%} at most"
    count(f"Error on the other {len(others)}", value, max(others) <= 0.2, "20%")
    return constants
