"""Reads a GGUF tensor into MLX's arrays, a few rows at a time.

MLX cannot read a range of such a file lazily. So a weight starts as a lazy view of a buffer that
does not exist yet. A model can be sized, cast and sharded with it as with any other. Just before it
is evaluated, `fill` allocates the buffer and writes to it through NumPy, so nothing is held twice.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod

import gguf
import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Type

from metal_plugin.hooks import Weights
from metal_plugin.models.gguf.blocks import convert
from metal_plugin.models.gguf.header import damaged
from metal_plugin.models.gguf.layout import Weight

_PIECE = 2**20  # A thread converts about this many weights at a time, in under 20 MB.
_MAX_THREADS = 12
_TYPES = {mx.float32: Type.F32, mx.float16: Type.F16, mx.bfloat16: Type.BF16}


class UnreadWeight:
    """The arrays of one weight: itself, and if it is quantized, its scales and any biases."""

    def __init__(self, path: str, weight: Weight, dtype: mx.Dtype) -> None:
        self._weight, self._dtype = weight, mx.float32 if weight.is_float32 else dtype
        *rows, length = weight.shape
        parts = {path: (length, self._dtype)}
        if layout := weight.layout:
            layer, num_groups = path.removesuffix(".weight"), length // layout.group_size
            parts = {path: (length * layout.bits // 32, mx.uint32)}
            if layout.mode == "affine":
                parts |= {f"{layer}.{part}": (num_groups, dtype) for part in ("scales", "biases")}
            else:
                parts[f"{layer}.scales"] = (num_groups, mx.uint8)
        # These bytes are NaN in every float type, so a weight that was never filled cannot pass.
        self._buffers = [
            mx.full((*rows, size * kind.size), 255, mx.uint8) for size, kind in parts.values()
        ]
        self.arrays: Weights = {
            name: buffer.view(kind)
            for (name, (_, kind)), buffer in zip(parts.items(), self._buffers, strict=True)
        }

    def fill(self) -> None:
        """Give the arrays their values. A second call does nothing."""
        buffers, self._buffers, self.arrays = self._buffers, [], {}
        if not buffers:
            return
        mx.eval(buffers)
        rows, (_, length) = self._weight.rows(), self._weight.row_shape
        outputs = [np.array(buffer, copy=False).reshape(len(rows), -1) for buffer in buffers]
        step = max(8, _PIECE // length // 8 * 8)
        pieces = [slice(start, start + step) for start in range(0, len(rows), step)]
        with (
            self._weight.tensor.file.open("rb") as stream,
            ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads,
        ):
            list(threads.map(partial(self._fill_piece, stream.fileno(), rows, outputs), pieces))

    def _fill_piece(
        self, file: int, rows: np.ndarray, outputs: list[np.ndarray], at: slice
    ) -> None:
        weight, data = self._weight, self._read_rows(file, rows[at])
        kind, wanted = Type(weight.tensor.type_id), _TYPES[self._dtype]
        if weight.layout:
            parts = convert(kind, data)
        elif restore := weight.stored.restore:
            parts = [restore(gguf.dequantize(data, kind))]
        else:
            parts = [data if kind == wanted else _dequantize(data, kind)]
        for part, output in zip(parts, outputs, strict=True):
            if part.dtype != np.uint8:
                part = gguf.quantize(part.reshape(1, -1), wanted).view(np.uint8)
            if (order := weight.stored.column_order) is not None:
                part = part.reshape(len(data), len(order), -1)[:, order]
            output[at] = part.reshape(len(data), -1)

    def _read_rows(self, file: int, rows: np.ndarray) -> np.ndarray:
        tensor, (_, length) = self._weight.tensor, self._weight.row_shape
        (size,) = gguf.quant_shape_to_byte_shape((length,), Type(tensor.type_id))
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        data = b"".join(
            os.pread(file, len(run) * size, tensor.offset + int(run[0]) * size) for run in runs
        )
        if len(data) < prod(shape := (len(rows), size)):
            raise damaged(tensor.file, f"it ends within {self._weight.stored.name}")
        return np.frombuffer(data, np.uint8).reshape(shape)


def _dequantize(data: np.ndarray, kind: Type) -> np.ndarray:
    return gguf.dequantize(data.reshape(1, -1), kind)
