"""Says where `idle_seconds` cannot work."""

import math

from vllm.config import VllmConfig

from metal_plugin.options import IDLE, IDLE_WATCHED, PLAN_ONLY


def idle_obstacle(config: VllmConfig) -> str | None:
    """Return why this engine cannot take its `idle_seconds`, or None if it can."""
    options, parallel = config.additional_config, config.parallel_config
    if type(seconds := options[IDLE]) not in (int, float) or not 0 < seconds < math.inf:
        return "it takes a number of seconds above 0"
    for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
        if (size := getattr(parallel, name)) > 1:
            return f"it does not work with --{name.replace('_', '-')} {size}"
    if not (options.get(IDLE_WATCHED) or options.get(PLAN_ONLY)):
        return "only `vllm serve` takes it; with `vllm.LLM`, call `sleep` and `wake_up`"
    return None
