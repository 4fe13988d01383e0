"""Converts tensors between torch and MLX through DLPack, and maps their dtypes."""

import mlx.core as mx
import torch
from torch.utils.dlpack import DLDeviceType

from shim_torch.device import default_device, synchronize


def to_torch(array: mx.array, device: torch.device | None = None) -> torch.Tensor:
    """Evaluate `array` and return it as a torch tensor on `device`, or on the default device.

    A CPU tensor shares its memory with the array, so the caller must not write to it.
    """
    array = mx.contiguous(array)  # torch does not accept negative strides.
    mx.eval(array)
    # On a Mac, MLX exports a Metal buffer unless it is asked for a CPU one, and torch never asks.
    capsule = array.__dlpack__(dl_device=(DLDeviceType.kDLCPU, 0))
    return torch.from_dlpack(capsule).to(device or default_device())


def to_mlx(tensor: torch.Tensor) -> mx.array:
    """Return a copy of `tensor`, which may be on any device, as an MLX array."""
    if tensor.device.type != "cpu":
        synchronize()
    return mx.from_dlpack(tensor.detach().cpu().contiguous(), copy=True)


def mlx_dtype(dtype: torch.dtype) -> mx.Dtype:
    """Return the MLX dtype that corresponds to a torch dtype."""
    return mx.bool_ if dtype == torch.bool else getattr(mx, str(dtype).removeprefix("torch."))


def torch_dtype(dtype: mx.Dtype) -> torch.dtype:
    """Return the torch dtype that corresponds to an MLX dtype."""
    return getattr(torch, str(dtype).removeprefix("mlx.core."))
