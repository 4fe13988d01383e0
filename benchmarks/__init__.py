"""Speed measurements. They run vLLM as the tests do."""

import os

import tests  # noqa: F401

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
