"""The list of the report's checks, and the record that each returns.

This module imports nothing heavy, so that the command still works where MLX or vLLM is broken.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Status = Literal["passed", "failed", "not run"]


class Outcome(NamedTuple):
    """What one check found. `figures` holds its measurements, ready for JSON."""

    status: Status
    summary: str
    figures: Mapping[str, object] = {}


NO_GPU = Outcome("not run", "it needs the metal backend")


def verdict(has_passed: bool, summary: str, figures: Mapping[str, object]) -> Outcome:
    return Outcome("passed" if has_passed else "failed", summary, figures)


# For each check, in the order in which they run, the module of this package that defines it. A
# check is the function `check_NAME(model)`, which returns an `Outcome`.
CHECKS = {
    "memory": "device_checks",
    "doctor": "device_checks",
    "fused_attention": "attention_checks",
    "attention_pieces": "attention_checks",
    "torch": "device_checks",
    "engine": "engine_checks",
    "activations": "engine_checks",
    "wiring": "engine_checks",
    "capture": "engine_checks",
    "row_cost": "engine_checks",
    "two_workers": "engine_checks",
    "bench": "engine_checks",
}

# The report lists what it cannot check, each with the reason.
OUT_OF_REACH = {
    "jaccl": "RDMA needs two Macs and a Thunderbolt 5 cable between them",
    "mtp_acceptance": "it needs a model with an MTP head; see `bench --speculative-config`",
}
