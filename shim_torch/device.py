"""The torch device, and the device calls that vLLM's shared code makes."""

import torch


def default_device() -> torch.device:
    """MPS, or the CPU where there is none."""
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def synchronize() -> None:
    """Wait for torch's work on the default device."""
    if default_device().type == "mps":
        torch.mps.synchronize()


def guard_device_calls() -> None:
    """Answer the `torch.accelerator` calls that vLLM makes when it shuts down.

    On a Mac, torch's `empty_cache` can fail an internal assertion (pytorch/pytorch#186430)
    and its `empty_host_cache` can crash the process (pytorch/pytorch#197561).
    """
    torch.accelerator.empty_cache = _empty_cache
    torch.accelerator.empty_host_cache = _empty_host_cache


def _empty_cache() -> None:
    if default_device().type == "mps":
        torch.mps.empty_cache()


def _empty_host_cache() -> None:
    """Unified memory has no pinned host cache."""
