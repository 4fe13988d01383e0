"""A replacement for `mx.fast.metal_kernel` that runs the same shader source on the CPU."""

import ctypes
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Unpack, cast

import mlx.core as mx
import numpy as np

from metal_plugin.kernels.emulator.compiler import ShaderError, build
from metal_plugin.kernels.shaders import Compiler, KernelDefinition, LaunchOptions

# MLX's function is bound at import, because tests put `EmulatedKernel` in its place.
_metal_kernel = cast(Compiler, mx.fast.metal_kernel)
_MAX_THREADS = 1024  # Metal allows at most this many threads in a threadgroup.
# Each emulated thread has a stack of this size. The extra 64 bytes keep the tops of the stacks
# from falling into the same sets of the CPU's cache.
_STACK_BYTES = 32 * 1024 + 64
_GUARD_BYTES = 256  # Each output is followed by this many bytes, to detect writes past its end.
_POISON = 0xFF  # Outputs and guards start filled with this byte, which is NaN in every float type.


class Meter(ctypes.Structure):
    """Counts in `bytes` how much the kernels load from the addresses [begin, end).

    To start counting, assign an instance to `EmulatedKernel.meter`.
    """

    _fields_ = [(name, ctypes.c_size_t) for name in ("begin", "end", "bytes")]


class _CompiledVariant(NamedTuple):
    """A kernel that is compiled for one template and one set of input and output types."""

    library: ctypes.PyDLL
    meter: Meter  # The library's variable `watched`, in which a counting build adds up its loads.


class EmulatedKernel:
    """A kernel that is defined and called like one from `mx.fast.metal_kernel`, but runs on a CPU.

    MLX itself generates the signature, so small inputs become `constant` here as they do on a Mac.
    Unlike a real kernel, this one runs as soon as it is called, so it cannot reveal a missing
    dependency between kernels.
    """

    meter: "Meter | None" = None

    def __init__(self, **definition: Unpack[KernelDefinition]) -> None:
        self._name = definition["name"]
        self._mlx_kernel = _metal_kernel(**definition)
        self._variants: dict[Hashable, _CompiledVariant] = {}

    def __call__(
        self, *, inputs: Sequence[mx.array | float], **options: Unpack[LaunchOptions]
    ) -> list[mx.array]:
        grid, threadgroup = options["grid"], options["threadgroup"]
        if math.prod(threadgroup) > _MAX_THREADS or 0 in grid:
            raise ShaderError(
                f"{self._name}: cannot launch {grid} in threadgroups of {threadgroup}"
            )
        arrays = [value if isinstance(value, mx.array) else mx.array(value) for value in inputs]
        # The key holds everything that changes the generated source or the way it is built.
        key = (
            tuple((array.dtype, array.ndim == 0, array.size < 8) for array in arrays),
            repr((options.get("template"), options["output_dtypes"])),
            self.meter is None,
        )
        if key not in self._variants:
            self._variants[key] = self._compile(arrays, options)

        mx.eval(arrays)
        buffers = [_as_buffer(array) for array in arrays]
        output_types = list(zip(options["output_shapes"], options["output_dtypes"], strict=True))
        outputs = [
            np.full(math.prod(shape) * dtype.size + _GUARD_BYTES, _POISON, np.uint8)
            for shape, dtype in output_types
        ]
        pointers = [buffer.ctypes.data for buffer in (*buffers, *outputs)]
        library, watched = self._variants[key]
        if self.meter is not None:
            watched.begin, watched.end, watched.bytes = self.meter.begin, self.meter.end, 0
        failure = library.dispatch(
            (ctypes.c_void_p * len(pointers))(*pointers),
            (ctypes.c_uint * 3)(*grid),
            (ctypes.c_uint * 3)(*threadgroup),
            ctypes.c_void_p(_stacks().ctypes.data),
            ctypes.c_size_t(_STACK_BYTES),
        )
        if self.meter is not None:
            self.meter.bytes += watched.bytes
        if failure:
            raise ShaderError(f"{self._name}: {failure.decode()}")
        if any(output[-_GUARD_BYTES:].min() != _POISON for output in outputs):
            raise ShaderError(f"{self._name}: wrote past the end of an output")
        return [
            mx.array(output[:-_GUARD_BYTES]).view(dtype).reshape(shape)
            for output, (shape, dtype) in zip(outputs, output_types, strict=True)
        ]

    def _compile(self, arrays: list[mx.array], options: LaunchOptions) -> _CompiledVariant:
        """Compile and load the source that MLX would hand to Apple's compiler for this launch."""
        # Without Metal, MLX generates that source only while it exports a function. It reports
        # the graph to the callback as untyped dicts.
        events: list[dict[str, Any]] = []
        mx.export_function(
            events.append, lambda *inputs: self._mlx_kernel(inputs=inputs, **options), *arrays
        )
        (node,) = (event for event in events if event.get("name") == "CustomKernel")
        source = node["arguments"][1]
        signature = source.rpartition("[[kernel]] void ")[2]
        if signature.count("[[buffer(") != len(arrays) + len(options["output_shapes"]):
            raise ShaderError(f"{self._name}: shape and stride buffers are not emulated")
        # PyDLL holds the GIL during a call, so two Python threads never use the stacks at once.
        library = ctypes.PyDLL(str(build(source, self.meter is not None)))
        library.dispatch.restype = ctypes.c_char_p
        return _CompiledVariant(library, Meter.in_dll(library, "watched"))


def _as_buffer(array: mx.array) -> np.ndarray:
    """Return a contiguous array's own memory, or a copy of a strided one, as MLX would bind it."""
    if array.dtype == mx.bfloat16:  # NumPy has no bfloat16.
        array = array.view(mx.uint16)
    return np.ascontiguousarray(array)


@functools.cache
def _stacks() -> np.ndarray:
    """Return the memory for the stacks of one threadgroup, which all kernels reuse."""
    return np.empty(_MAX_THREADS * _STACK_BYTES, np.uint8)
