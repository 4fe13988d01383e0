"""What loading has found out about a model, so that waking need not find it out again.

Waking builds new modules, because compiled functions and fused kernels hold on to the weights of
the old ones. It then takes each trace's result and each check's verdict from here.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import mlx.nn as nn

_T = TypeVar("_T")


class Findings(dict[str, Any]):
    """Results by name. They outlive the weights, so none may hold an array or a module."""

    def once(self, name: str, find: Callable[[], _T]) -> _T:
        """Return what `find` returned the first time. If it raises, nothing is kept."""
        if name not in self:
            self[name] = find()
        return self[name]


def module_paths(root: nn.Module) -> dict[int, str]:
    """Return the path of each module by its id. A path finds its like in a model built anew."""
    return {id(module): path for path, module in root.named_modules()}
