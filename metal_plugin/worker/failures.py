"""Fails single requests from inside the engine, and leaves the others running.

vLLM gives a worker no way to do that: an exception ends the engine, and a step's output has no
field for an error. So our output has one, and a mixin for vLLM's scheduler acts on it. The mixin
ends a request as an abort does, and changes no scheduling.
"""

from collections.abc import Mapping

import torch
from vllm.config import SchedulerConfig
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from metal_plugin.errors import NOT_FINITE, OutputWithErrors, refusal
from metal_plugin.log import logger


def let_requests_fail(scheduler_config: SchedulerConfig) -> None:
    """Add the mixin to the scheduler that vLLM or the user has chosen, before it is built."""
    chosen = scheduler_config.get_scheduler_cls()
    if not issubclass(chosen, _FailsRequests):
        members = {"__module__": __name__}
        scheduler_config.scheduler_cls = type(chosen.__name__, (_FailsRequests, chosen), members)


class _FailsRequests:
    """Its methods run with `self` as a `Scheduler`."""

    _unschedulable: Mapping[str, RequestError] = {}

    def add_request(self: Scheduler, request: Request) -> None:
        super().add_request(request)  # type: ignore[misc]
        if error := _why_never_scheduled(self, request):
            self._unschedulable = {**self._unschedulable, request.request_id: error}

    def update_from_output(
        self: Scheduler, scheduler_output: SchedulerOutput, output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        errors, self._unschedulable = self._unschedulable, {}
        if isinstance(output, OutputWithErrors):
            errors = {**errors, **output.request_errors}
        failed = _finish(self, errors) if errors else ()
        outputs = super().update_from_output(scheduler_output, output)  # type: ignore[misc]
        for request in failed:
            to_client = outputs.setdefault(request.client_index, EngineCoreOutputs())
            to_client.outputs.append(_last_output(request, errors[request.request_id]))
        return outputs


def _finish(scheduler: Scheduler, errors: Mapping[str, RequestError]) -> list[Request]:
    """End the requests that are still running, and return them."""
    for req_id in errors.keys() & scheduler.requests.keys():
        logger.warning("Request %s failed: %s", req_id, errors[req_id].message)
        if errors[req_id].code != "validation_error":
            # A NaN at one position spreads to the earlier ones of its step, which other requests
            # may share.
            block_ids = scheduler.kv_cache_manager.get_block_ids(req_id)
            scheduler.kv_cache_manager.evict_blocks({i for ids in block_ids for i in ids})
    return scheduler.finish_requests(list(errors), RequestStatus.FINISHED_ERROR)


def _last_output(request: Request, error: RequestError) -> EngineCoreOutput:
    """The server raises `error`. `vllm.LLM` drops it, and so gets its message in `stop_reason`."""
    return EngineCoreOutput(
        request.request_id,
        new_token_ids=[],
        pooling_output=torch.tensor([torch.nan]) if request.pooling_params else None,
        finish_reason=FinishReason.ERROR,
        stop_reason=error.message,
        events=request.take_events(),
        trace_headers=request.trace_headers,
        num_nans_in_logits=int(error == NOT_FINITE),
        error=error,
    )


def _why_never_scheduled(scheduler: Scheduler, request: Request) -> RequestError | None:
    """Refuse a multimodal item that fits in no step, and so would wait for ever.

    The front end cannot tell, since it never learns the size of a step from the memory plan.
    """
    if not request.mm_features or scheduler.is_encoder_decoder:
        return None
    config, step = scheduler.scheduler_config, scheduler.max_num_scheduled_tokens
    step = min(step, config.long_prefill_token_threshold or step)
    for feature in request.mm_features:
        position = feature.mm_position
        is_too_long = config.disable_chunked_mm_input and position.length > step
        if is_too_long or position.get_num_embeds() > scheduler.max_num_encoder_input_tokens:
            return refusal(
                f"The request's {feature.modality} of {position.length} tokens must be read in one "
                f"step, which has {step}. Lower its size in mm_processor_kwargs, or start the "
                "server with a larger --max-num-batched-tokens."
            )
    return None
