"""Chooses the implementation of `Storage` for a backend."""

from typing import cast

import mlx.core as mx

from metal_plugin.backend import Backend
from metal_plugin.kernels.emulator.kernel import EmulatedKernel
from metal_plugin.kernels.interface import Storage
from metal_plugin.kernels.portable import PortableStorage
from metal_plugin.kernels.shaders import Compiler
from metal_plugin.kernels.slabs import ShaderStorage
from metal_plugin.kernels.tuning import UNTUNED, Tuning


def make_storage(backend: Backend, num_blocks: int, tuning: Tuning = UNTUNED) -> Storage:
    """Return an empty storage, which allocates `num_blocks` pages as layers are added to it."""
    if backend is Backend.PORTABLE:
        return PortableStorage(num_blocks, tuning)
    if backend is Backend.METAL:
        # MLX's stubs say only that `metal_kernel` returns an object.
        return ShaderStorage(num_blocks, cast(Compiler, mx.fast.metal_kernel), tuning)
    return ShaderStorage(num_blocks, EmulatedKernel, tuning)
