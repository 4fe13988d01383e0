"""The plugin's logger: a child of vLLM's, so that vLLM's format and flags apply to it."""

import logging

logger = logging.getLogger("vllm.metal_plugin")
