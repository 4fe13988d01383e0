"""Tensors and dtypes between torch and MLX, through DLPack."""

import mlx.core as mx
import torch
from torch.utils.dlpack import DLDeviceType

from shim_torch.device import default_device, synchronize


def to_torch(array: mx.array, device: torch.device | None = None) -> torch.Tensor:
    """`array` on `device`, by default MPS. On the CPU the two share memory, so do not write."""
    array = mx.contiguous(array)  # torch takes no negative strides
    mx.eval(array)
    # On a Mac, MLX exports a Metal buffer unless it is asked for a CPU one, and torch never asks.
    capsule = array.__dlpack__(dl_device=(DLDeviceType.kDLCPU, 0))
    return torch.from_dlpack(capsule).to(device or default_device())


def to_mlx(tensor: torch.Tensor) -> mx.array:
    """A copy of `tensor`, from any device."""
    if tensor.device.type != "cpu":
        synchronize()
    return mx.from_dlpack(tensor.detach().cpu().contiguous(), copy=True)


def mlx_dtype(dtype: torch.dtype) -> mx.Dtype:
    return mx.bool_ if dtype == torch.bool else getattr(mx, str(dtype).removeprefix("torch."))


def torch_dtype(dtype: mx.Dtype) -> torch.dtype:
    return getattr(torch, str(dtype).removeprefix("mlx.core."))
