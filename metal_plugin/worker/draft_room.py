"""Limits the rows that the scheduler reserves for the default drafts to those that a step spares.

vLLM reserves one width for every decoder, whether or not it drafts, and takes those rows from the
step's budget. It can look the width up by the number of requests in the previous step.
"""

from itertools import groupby

from vllm.config import VllmConfig

from metal_plugin.cache.layers import StateLayer
from metal_plugin.cache.profile import MemoryProfile

STEP_SHARE = 4  # Drafts reserve at most one in this many of a step's rows.


def fit_draft_widths(vllm_config: VllmConfig, profile: MemoryProfile) -> None:
    """Set the width for each number of requests, once the plan has settled the step's limits."""
    scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
    spec_config = vllm_config.speculative_config
    step = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    is_recurrent = any(isinstance(layer, StateLayer) for layer in profile.layers)
    unit = cache.block_size if is_recurrent and cache.enable_prefix_caching else 0

    def width(num_reqs: int) -> int:
        free = step - num_reqs
        if free <= 0 or num_reqs >= profile.draft_rows:
            return 0
        # A prefill's chunk that fits beside plain decodes must also fit beside their drafts. A
        # recurrent model's ends with a block, so a few rows could cost it a block or its turn.
        chunks = [profile.min_step_tokens]
        if num_reqs > 1:
            whole_blocks = free - free % unit if unit else 0
            threshold = scheduler.long_prefill_token_threshold
            chunks.append(threshold if 0 < threshold <= free else whole_blocks)
        longest = max((chunk for chunk in chunks if chunk <= free), default=0)
        rows = min(step // STEP_SHARE, free - longest)
        return min(spec_config.num_speculative_tokens, rows // num_reqs)

    runs = groupby(range(1, scheduler.max_num_seqs + 1), width)
    spec_config.num_speculative_tokens_per_batch_size = [
        (counts[0], counts[-1], num_drafts)
        for num_drafts, counts in ((key, list(run)) for key, run in runs)
    ]


def has_draft_room(vllm_config: VllmConfig) -> bool:
    """Return whether `fit_draft_widths` has left any step rows for drafts."""
    widths = vllm_config.speculative_config.num_speculative_tokens_per_batch_size or ()
    return any(num_drafts for _, _, num_drafts in widths)
