"""Connects torch and MLX: it picks torch's device, converts tensors, and guards device calls."""

from shim_torch.device import default_device, guard_device_calls, synchronize
from shim_torch.exchange import mlx_dtype, to_mlx, to_torch, torch_dtype

__all__ = [
    "default_device",
    "guard_device_calls",
    "mlx_dtype",
    "synchronize",
    "to_mlx",
    "to_torch",
    "torch_dtype",
]
