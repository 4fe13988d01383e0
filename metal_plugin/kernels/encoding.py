"""Affine quantization of keys and values in plain MLX operations.

`encode` is the twin of quantize.metal, and `decode` is the twin of `load_four` in common.metal.
"""

import mlx.core as mx

# Scales and biases are stored as float16. These are its largest and its smallest normal value.
_FLOAT16_MAX, _MIN_SCALE = 65504.0, 2.0**-14


def encode(x: mx.array, bits: int, group_size: int) -> mx.array:
    """Quantize the last axis of `x` in groups, and return it packed into uint32 words.

    Each group becomes its `bits`-wide codes, followed by one word with its scale and bias.
    """
    max_code, groups = 2**bits - 1, mx.unflatten(x.astype(mx.float32), -1, (-1, group_size))
    clipped = mx.clip(groups, -_FLOAT16_MAX, _FLOAT16_MAX)
    bias = clipped.min(-1, keepdims=True).astype(mx.float16)
    scale = mx.maximum((clipped.max(-1, keepdims=True) - bias) / max_code, _MIN_SCALE)
    scale = scale.astype(mx.float16)
    codes = mx.clip(mx.round((groups - bias) / scale), 0, max_code).astype(mx.uint32)
    words = (mx.unflatten(codes, -1, (-1, 32 // bits)) << _shifts(bits)).sum(-1)
    scale_and_bias = mx.concatenate([scale, bias], axis=-1).view(mx.uint32)
    return mx.concatenate([words, scale_and_bias], axis=-1).flatten(-2)


def decode(words: mx.array, bits: int, group_size: int, dtype: mx.Dtype) -> mx.array:
    """Dequantize the output of `encode`: each element is `code * scale + bias`."""
    words = mx.unflatten(words, -1, (-1, 1 + group_size * bits // 32))
    scale, bias = mx.split(words[..., -1:].view(mx.float16).astype(mx.float32), 2, axis=-1)
    codes = (words[..., :-1, None] >> _shifts(bits)) & (2**bits - 1)
    return (codes.flatten(-2) * scale + bias).flatten(-2).astype(dtype)


def _shifts(bits: int) -> mx.array:
    """Return the bit offset of each code within a 32-bit word."""
    return mx.arange(0, 32, bits, dtype=mx.uint32)
