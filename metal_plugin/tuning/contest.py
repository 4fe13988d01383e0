"""A contest is one choice that the tuner makes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import mlx.core as mx

from metal_plugin.kernels.tuning import Tuning
from metal_plugin.tuning.timing import Workload


class Contest(ABC):
    """Several ways to compute the same thing, at the shapes of one model."""

    # This says what is timed, and on which shapes. Models with equal names share a result.
    name: str
    candidates: Sequence[str]  # The first is the default.

    @abstractmethod
    def apply(self, candidate: str, tuning: Tuning) -> Tuning:
        """Return `tuning` with a candidate, other than the default, chosen."""

    @abstractmethod
    def check(self, candidate: str) -> None:
        """Raise unless a candidate, other than the default, agrees with its twin."""

    @abstractmethod
    def workload(self, tuning: Tuning) -> Workload:
        """Return the work to time, as it runs under `tuning`."""

    def challengers(self, tuning: Tuning) -> Sequence[str]:
        """Return the candidates that are worth timing against the default on this Mac."""
        return self.candidates[1:]


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]
