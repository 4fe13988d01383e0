"""The interface for module overrides and checkpoint formats. docs/hooks.md describes it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import pluggy

__all__ = ["Conversion", "hookimpl"]

PROJECT = "metal_plugin"  # This is also the name of the entry-point group.
hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)

Weights = dict[str, mx.array]


class Conversion(NamedTuple):
    """Turns a checkpoint into one that mlx-lm loads."""

    config: dict[str, Any]  # The top-level keys to set in the config.
    weights: Callable[[Weights], Weights]  # It gets lazy arrays, before `sanitize` does.


@_hookspec(firstresult=True)
def metal_checkpoint_format(config: dict[str, Any]) -> Conversion | None:
    """Claim a checkpoint by its config, pass with None, or raise ValueError to refuse it."""


@_hookspec(firstresult=True)
def metal_adapt_module(module: nn.Module) -> Callable[..., mx.array] | None:
    """Offered every module of a model: return what to call in its place on a packed step.

    The replacement gets the module and then the module's own arguments.
    """
