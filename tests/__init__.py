"""The environment for every run of vLLM in the tests and benchmarks."""

import os

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    METAL_PLUGIN_BACKEND="portable",
    MLX_ENABLE_TF32="0",
)
