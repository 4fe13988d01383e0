"""A stand-in for `mx.fast.metal_kernel` that runs the same source on the host."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from metal_plugin.kernels.emulator.compiler import ShaderError, build

_metal_kernel = mx.fast.metal_kernel  # Bound now, since this class may be put in its place.
_MAX_THREADS = 1024
_STACK_BYTES = 32 * 1024 + 64  # The 64 keeps the stacks' tops out of each other's cache sets.
_GUARD_BYTES = 256
_POISON = 0xFF  # NaN in every float type


class Meter(ctypes.Structure):
    """As `EmulatedKernel.meter`, counts the bytes that kernels load between two addresses."""

    _fields_ = [(name, ctypes.c_size_t) for name in ("begin", "end", "bytes")]


class EmulatedKernel:
    """Takes the arguments of `mx.fast.metal_kernel`, and is called like what that returns.

    MLX itself writes the signature, so small inputs turn `constant` here as they do on a
    Mac. Unlike the real thing it runs at once, which says nothing about the order of kernels.
    """

    meter: "Meter | None" = None

    def __init__(self, **definition: Any) -> None:
        self._name = definition["name"]
        self._real = _metal_kernel(**definition)
        self._variants: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *, inputs: Sequence[Any], **launch: Any) -> list[mx.array]:
        grid, group = launch["grid"], launch["threadgroup"]
        if math.prod(group) > _MAX_THREADS or 0 in grid:
            raise ShaderError(f"{self._name}: cannot launch {grid} in threadgroups of {group}")
        arrays = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        variant = (
            tuple((x.dtype, x.ndim == 0, x.size < 8) for x in arrays),
            repr((launch.get("template"), launch["output_dtypes"])),
            self.meter is None,
        )
        if variant not in self._variants:
            self._variants[variant] = self._compile(arrays, launch)

        # Like MLX, copy a strided input and bind a contiguous one where it lies.
        mx.eval(arrays)
        buffers = [_bytes_of(x) for x in arrays]
        layouts = list(zip(launch["output_shapes"], launch["output_dtypes"], strict=True))
        outputs = [
            np.full(math.prod(shape) * dtype.size + _GUARD_BYTES, _POISON, np.uint8)
            for shape, dtype in layouts
        ]
        pointers = [x.ctypes.data for x in (*buffers, *outputs)]
        library, watched = self._variants[variant]
        if self.meter is not None:
            watched.begin, watched.end, watched.bytes = self.meter.begin, self.meter.end, 0
        failure = library.dispatch(
            (ctypes.c_void_p * len(pointers))(*pointers),
            (ctypes.c_uint * 3)(*grid),
            (ctypes.c_uint * 3)(*group),
            ctypes.c_void_p(_stacks().ctypes.data),
            ctypes.c_size_t(_STACK_BYTES),
        )
        if self.meter is not None:
            self.meter.bytes += watched.bytes
        if failure:
            raise ShaderError(f"{self._name}: {failure.decode()}")
        if any(x[-_GUARD_BYTES:].min() != _POISON for x in outputs):
            raise ShaderError(f"{self._name}: wrote past the end of an output")
        return [
            mx.array(x[:-_GUARD_BYTES]).view(dtype).reshape(shape)
            for x, (shape, dtype) in zip(outputs, layouts, strict=True)
        ]

    def _compile(self, arrays: list[mx.array], launch: dict[str, Any]) -> Any:
        events: list[dict[str, Any]] = []
        mx.export_function(events.append, lambda *xs: self._real(inputs=xs, **launch), *arrays)
        (node,) = (event for event in events if event.get("name") == "CustomKernel")
        source = node["arguments"][1]
        signature = source.rpartition("[[kernel]] void ")[2]
        if signature.count("[[buffer(") != len(arrays) + len(launch["output_shapes"]):
            raise ShaderError(f"{self._name}: shape and stride buffers are not emulated")
        # PyDLL holds the GIL, which keeps two threads off the shared stacks.
        library = ctypes.PyDLL(str(build(source, self.meter is not None)))
        library.dispatch.restype = ctypes.c_char_p
        return library, Meter.in_dll(library, "watched")


def _bytes_of(array: mx.array) -> np.ndarray:
    if array.dtype == mx.bfloat16:  # which NumPy lacks
        array = array.view(mx.uint16)
    return np.ascontiguousarray(array)


@functools.cache
def _stacks() -> np.ndarray:
    return np.empty(_MAX_THREADS * _STACK_BYTES, np.uint8)
