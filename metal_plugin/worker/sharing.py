"""Sets vLLM's scheduler to keep the running requests decoding while a long prompt is prefilled.

By default each step takes as much of the prompt as fits, and the others get one token for every
such step. With these settings the prompt comes in short chunks, with steps of only decodes between
them. vLLM applies neither to a lone request.
"""

import math

from vllm.config import VllmConfig

from metal_plugin.options import SHARE

# A chunk of this many tokens comes once in this many steps. Over a long prompt, a decode step takes
# about as long as 4 tokens of prefill, so the decodes get about a quarter of the GPU's time.
_DENSE = (128, 12)
_MOE = (256, 28)  # A mixture of experts needs longer chunks, to have some rows for each expert.


def share_steps(vllm_config: VllmConfig, min_step_tokens: int) -> None:
    """Set the two limits, if the server has left them to us. An image may need a longer chunk."""
    scheduler, model_config = vllm_config.scheduler_config, vllm_config.model_config
    can_share = scheduler.enable_chunked_prefill and model_config.runner_type == "generate"
    if not (can_share and vllm_config.additional_config.get(SHARE)):
        return
    usual, interval = _MOE if model_config.is_moe else _DENSE
    chunk = min(max(usual, min_step_tokens), scheduler.max_num_batched_tokens)
    if chunk < model_config.max_model_len:
        scheduler.long_prefill_token_threshold = chunk
        scheduler.prefill_schedule_interval = math.ceil(interval * chunk / usual)
