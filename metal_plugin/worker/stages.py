"""The step on a pipeline's stage. The last one samples, and tells the others its tokens."""

import mlx.core as mx
import torch
import torch.distributed as dist
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from metal_plugin.sampling.sampler import SamplerOutput
from metal_plugin.worker.output import StepOutput
from metal_plugin.worker.runner import Runner


class _Tokens:
    """On their way from the last stage, through vLLM's gloo group: MLX's delivers in order, so
    there they would hold up the steps that follow.
    """

    def __init__(self, values: list[int]) -> None:
        self._values, last = torch.tensor(values), dist.get_world_size() - 1
        self._work = dist.broadcast(self._values, last, async_op=True) if values else None

    def tolist(self) -> list[int]:
        if self._work is not None:
            self._work.wait()
        return self._values.tolist()


class StageRunner(Runner):
    def sample(self, grammar: GrammarOutput | None) -> StepOutput:
        if dist.get_rank() == dist.get_world_size() - 1:
            output = super().sample(grammar)
            _Tokens(output.in_flight.tokens.tolist())
            return output
        assert self._forwarded is not None
        (packed, _), self._forwarded = self._forwarded, None
        tokens: mx.array = _Tokens([0] * len(packed.rows))
        done = self.pool.storage.submit()
        self._unsettled.append(StepOutput(packed, SamplerOutput(tokens, [], None), done, None))
        return self._unsettled[-1]

    def _may_stay(self, step: SchedulerOutput) -> int:
        """A step waits only for its own requests' tokens, so that every stage has work."""
        count = 0
        for output in reversed(self._unsettled):
            if any(request.id in step.num_scheduled_tokens for request in output.in_flight.rows):
                break
            count += 1
        return min(count, dist.get_world_size())
