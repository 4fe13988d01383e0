"""The step on a pipeline stage. The last stage samples, and broadcasts its tokens to the others.

The tokens go through vLLM's gloo group. MLX's group delivers in order, so there they would hold up
the activations of the steps that follow.
"""

from collections.abc import Collection

import mlx.core as mx
import torch
import torch.distributed as dist
from vllm.v1.core.sched.output import GrammarOutput

from metal_plugin.arrays import int_list
from metal_plugin.sampling.sampler import SamplerOutput
from metal_plugin.step import Step
from metal_plugin.worker.async_output import AsyncOutput
from metal_plugin.worker.model_runner import MetalModelRunner


class PipelineModelRunner(MetalModelRunner):
    def sample_step(self, grammar_output: GrammarOutput | None) -> AsyncOutput:
        if dist.get_rank() == _last_rank():
            output = super().sample_step(grammar_output)
            _broadcast(torch.tensor(int_list(output.in_flight.token_ids)))
            return output
        state = self._take_execute_model_state()
        self._unsettled.append(_ReceivedOutput(state.step, state.pool.storage.submit()))
        return self._unsettled[-1]

    def needs_hidden_states(self, step: Step) -> bool:
        """Every stage but the last sends them on."""
        return dist.get_rank() != _last_rank() or super().needs_hidden_states(step)

    def _num_overlapping_steps(self, req_ids: Collection[str]) -> int:
        """A step waits only for its own requests' tokens, so that every stage has work."""
        count = 0
        for output in reversed(self._unsettled):
            if any(request.req_id in req_ids for request in output.in_flight.rows):
                break
            count += 1
        return min(count, dist.get_world_size())


class _ReceivedOutput(AsyncOutput):
    """The output of a stage that does not sample. Its tokens arrive from the last stage."""

    def __init__(self, step: Step, done: mx.array) -> None:
        super().__init__(step, SamplerOutput.empty(), done)
        self._received = torch.zeros(len(step.sampling_states), dtype=torch.int64)
        self._receiving = _broadcast(self._received)

    def _read_token_ids(self) -> list[int]:
        if self._receiving is not None:
            self._receiving.wait()
        return self._received.tolist()


def _last_rank() -> int:
    return dist.get_world_size() - 1


def _broadcast(token_ids: torch.Tensor) -> dist.Work | None:
    return dist.broadcast(token_ids, _last_rank(), async_op=True) if len(token_ids) else None
