"""Chooses torch's device, and makes the device calls of vLLM's shared code safe on a Mac."""

import torch


def default_device() -> torch.device:
    """Return torch's MPS device if it is available, and the CPU otherwise."""
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def synchronize() -> None:
    """Wait until torch has finished its queued work on the default device."""
    if default_device().type == "mps":
        torch.mps.synchronize()


def guard_device_calls() -> None:
    """Replace the `torch.accelerator` functions that vLLM calls at shutdown with safe ones.

    On a Mac, torch's `empty_cache` can fail an internal assertion (pytorch/pytorch#186430)
    and its `empty_host_cache` can crash the process (pytorch/pytorch#197561).
    """
    torch.accelerator.empty_cache = _empty_cache
    torch.accelerator.empty_host_cache = _empty_host_cache


def _empty_cache() -> None:
    if default_device().type == "mps":
        torch.mps.empty_cache()


def _empty_host_cache() -> None:
    """Do nothing, since with unified memory there is no cache of pinned host memory to empty."""
