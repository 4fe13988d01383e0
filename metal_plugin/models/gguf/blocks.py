"""Converts the blocks of GGUF's quantized types to MLX's formats.

A block is a run of weights with its scales. MLX's affine format has a scale and a bias for each
group of 32 or 64 weights, and a weight is `integer * scale + bias`. All of this is NumPy, which
releases the GIL, so that threads can share the work.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)

# Each of the functions below takes [blocks, bytes]. It returns one uint8 for each weight, the
# scales, and in the affine format the biases.
Unpacked = tuple[np.ndarray, ...]


class Format(NamedTuple):
    """How one of GGUF's types is held in memory."""

    unpack: Callable[[np.ndarray], Unpacked]
    bits: int
    group_size: int = 32
    mode: str = "affine"

    @property
    def settings(self) -> dict[str, int | str]:
        """The arguments of `nn.quantize`."""
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    """Return the float16 at byte `start` of each block, as a float32 column."""
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Split bytes into fields. Each `run` of bytes gives its lowest fields, then its next ones."""
    data = np.ascontiguousarray(data)
    fields = [((data >> shift) & (2**bits - 1)).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).view(np.uint8).reshape(len(data), -1)


def _five_bits(data: np.ndarray) -> np.ndarray:
    return _fields(data[:, 4:], 4, 16) | np.unpackbits(data[:, :4], 1, bitorder="little") * 16


def _q4_0(blocks: np.ndarray) -> Unpacked:
    return _fields(blocks[:, 2:], 4, 16), (scales := _half(blocks, 0)), -8 * scales


def _q4_1(blocks: np.ndarray) -> Unpacked:
    return _fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: np.ndarray) -> Unpacked:
    return _five_bits(blocks[:, 2:]), (scales := _half(blocks, 0)), -16 * scales


def _q5_1(blocks: np.ndarray) -> Unpacked:
    return _five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)


def _q8_0(blocks: np.ndarray) -> Unpacked:
    return blocks[:, 2:] ^ 128, (scales := _half(blocks, 0)), -128 * scales


def _k_scales(blocks: np.ndarray) -> Unpacked:
    scales, minimums = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minimums


def _q4_k(blocks: np.ndarray) -> Unpacked:
    return _fields(blocks[:, 16:], 4, 32), *_k_scales(blocks)


def _q5_k(blocks: np.ndarray) -> Unpacked:
    return _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) * 16, *_k_scales(
        blocks
    )


def _mxfp4(blocks: np.ndarray) -> Unpacked:
    return _fields(blocks[:, 1:], 4, 16), blocks[:, :1]


def _q6_k(blocks: np.ndarray) -> Unpacked:
    """Q6_K has a scale for every 16 weights. Of each two, the larger keeps its integers."""
    integers = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * 16
    pairs = blocks[:, 192:208].view(np.int8).astype(np.float32).reshape(-1, 8, 2)
    larger = np.where(abs(pairs[..., 0]) >= abs(pairs[..., 1]), pairs[..., 0], pairs[..., 1])
    ratios = pairs / np.where(larger, larger, 1)[..., None]
    values = (integers.view(np.int8) - 32).reshape(-1, 16) * ratios.reshape(-1, 1)
    values += 32.5
    scales = _half(blocks, 208) * larger
    return np.minimum(values.astype(np.uint8), 63), scales, -32 * scales


# IQ4's 16 values are unevenly spaced. This is the grid of 64 even steps that comes closest to them,
# by the frequency of each in normally distributed weights.
_IQ4_STEP, _IQ4_START = 3.973, -125.61
_IQ4_ON_GRID = np.rint((np.array(gguf.quants.IQ4_NL.kvalues) - _IQ4_START) / _IQ4_STEP)


def _iq4(data: np.ndarray, scales: np.ndarray) -> Unpacked:
    integers = _IQ4_ON_GRID.astype(np.uint8).take(_fields(data, 4, 16))
    return integers, _IQ4_STEP * scales, _IQ4_START * scales


def _iq4_nl(blocks: np.ndarray) -> Unpacked:
    return _iq4(blocks[:, 2:], _half(blocks, 0))


def _iq4_xs(blocks: np.ndarray) -> Unpacked:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) * 16
    return _iq4(blocks[:, 8:], _half(blocks, 0) * (scales.view(np.int8) - 32))


def _round_again(group_size: int, num_steps: int, kind: Type, blocks: np.ndarray) -> Unpacked:
    """Round each group to even steps from its lowest weight to its highest."""
    # Eight rows make one batch of the `gguf` package's loop, whose overhead would otherwise rule.
    rows = blocks.reshape(np.gcd(len(blocks), 8), -1)
    # NumPy reduces far faster across rows than along short ones.
    columns = gguf.dequantize(rows, kind).reshape(-1, group_size).T.copy()
    lowest = columns.min(0)
    scales = (columns.max(0) - lowest) / num_steps
    columns -= lowest - scales / 2
    columns /= np.where(scales, scales, 1)
    return columns.astype(np.uint8).T, scales, lowest


def _rounded(bits: int, group_size: int, *kinds: Type, num_steps: int = 0) -> dict[Type, Format]:
    unpack = partial(_round_again, group_size, num_steps or 2**bits - 1)
    return {kind: Format(partial(unpack, kind), bits, group_size) for kind in kinds}


FORMATS = {
    Type.Q4_0: Format(_q4_0, 4),
    Type.Q4_1: Format(_q4_1, 4),
    Type.Q5_0: Format(_q5_0, 5),
    Type.Q5_1: Format(_q5_1, 5),
    Type.Q8_0: Format(_q8_0, 8),
    Type.Q4_K: Format(_q4_k, 4),
    Type.Q5_K: Format(_q5_k, 5),
    Type.MXFP4: Format(_mxfp4, 4, mode="mxfp4"),
    # The rest are rounded once more. docs/gguf.md has the error that this adds to each.
    Type.Q6_K: Format(_q6_k, 6),
    Type.IQ4_NL: Format(_iq4_nl, 6),
    Type.IQ4_XS: Format(_iq4_xs, 6),
    **_rounded(5, 64, Type.Q3_K, Type.IQ3_S, Type.IQ3_XXS),
    **_rounded(4, 64, Type.Q2_K, Type.IQ2_S, Type.IQ2_XS, Type.IQ2_XXS),
    **_rounded(3, 32, Type.IQ1_M),
    # A group of these has three evenly spaced values, which stay as they are.
    **_rounded(2, 32, Type.IQ1_S, num_steps=2),
    **_rounded(2, 128, Type.TQ1_0, Type.TQ2_0, num_steps=2),
}


def convert(kind: Type, rows: np.ndarray) -> list[np.ndarray]:
    """Return the packed bytes, the scales and any biases for [rows, bytes] of a quantized type."""
    layout, (_, block_bytes) = FORMATS[kind], gguf.GGML_QUANT_SIZES[kind]
    integers, *scaling = layout.unpack(rows.reshape(-1, block_bytes))
    return [part.reshape(len(rows), -1) for part in (_pack(integers, layout.bits), *scaling)]


def _pack(integers: np.ndarray, bits: int) -> np.ndarray:
    """Pack one uint8 for each weight into `bits` each, lowest bits first, as MLX does."""
    packed, width = np.ascontiguousarray(integers).reshape(-1), bits
    while width % 8:  # Each pass joins neighbours, until the fields fill whole bytes.
        half = 8 * packed.itemsize
        pairs = packed.view(f"u{2 * packed.itemsize}")
        packed, width = (pairs & (2**half - 1)) | (pairs >> half << width), 2 * width
    if width == 8:
        return packed.astype(np.uint8)
    used = packed.view(np.uint8).reshape(len(packed), -1)[:, : width // 8]
    return np.ascontiguousarray(used.view(f"V{width // 8}")).view(np.uint8)
