"""Quantized keys and values in plain MLX operations: the twin of quantize.metal and its loader."""

import mlx.core as mx

_HALF_LIMIT, _LEAST_SCALE = 65504.0, 2.0**-14


def encode(x: mx.array, bits: int, group: int) -> mx.array:
    """The last axis as 32-bit words: each group's codes, and then its scale and bias."""
    levels, groups = 2**bits - 1, mx.unflatten(x.astype(mx.float32), -1, (-1, group))
    bounded = mx.clip(groups, -_HALF_LIMIT, _HALF_LIMIT)
    bias = bounded.min(-1, keepdims=True).astype(mx.float16)
    scale = mx.maximum((bounded.max(-1, keepdims=True) - bias) / levels, _LEAST_SCALE)
    scale = scale.astype(mx.float16)
    codes = mx.clip(mx.round((groups - bias) / scale), 0, levels).astype(mx.uint32)
    words = (mx.unflatten(codes, -1, (-1, 32 // bits)) << _shifts(bits)).sum(-1)
    scaling = mx.concatenate([scale, bias], axis=-1).view(mx.uint32)
    return mx.concatenate([words, scaling], axis=-1).flatten(-2)


def decode(words: mx.array, bits: int, group: int, dtype: mx.Dtype) -> mx.array:
    words = mx.unflatten(words, -1, (-1, 1 + group * bits // 32))
    scale, bias = mx.split(words[..., -1:].view(mx.float16).astype(mx.float32), 2, axis=-1)
    codes = (words[..., :-1, None] >> _shifts(bits)) & (2**bits - 1)
    return (codes.flatten(-2) * scale + bias).flatten(-2).astype(dtype)


def _shifts(bits: int) -> mx.array:
    return mx.arange(0, 32, bits, dtype=mx.uint32)
