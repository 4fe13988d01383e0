"""What the runner asks of anything that keeps state for some of its requests."""

from typing import Protocol

from vllm.v1.core.sched.output import SchedulerOutput

from metal_plugin.input_batch import InputBatch


class Feature(Protocol):
    def update(self, step: SchedulerOutput) -> None:
        """Hears of every step, even an empty one."""

    def prepare(self, batch: InputBatch, request_ids: list[str]) -> InputBatch:
        """The batch for the model's next call. `request_ids` are those of its spans."""
