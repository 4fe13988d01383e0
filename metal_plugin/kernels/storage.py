"""Picks the storage for a backend."""

import mlx.core as mx

from metal_plugin.backend import Backend
from metal_plugin.kernels.emulator.kernel import EmulatedKernel
from metal_plugin.kernels.interface import Storage
from metal_plugin.kernels.portable import PortableStorage
from metal_plugin.kernels.slabs import ShaderStorage


def make_storage(backend: Backend, num_blocks: int) -> Storage:
    if backend is Backend.PORTABLE:
        return PortableStorage(num_blocks)
    compiler = mx.fast.metal_kernel if backend is Backend.METAL else EmulatedKernel
    return ShaderStorage(num_blocks, compiler)
