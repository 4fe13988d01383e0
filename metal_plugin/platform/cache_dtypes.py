"""Tells vLLM the names of our quantized KV formats."""

import functools

from metal_plugin.options import KV_BITS


@functools.cache
def register_cache_dtypes() -> None:
    import torch
    from vllm.config.cache import register_kv_cache_dtype
    from vllm.v1.kv_cache_interface import KVQuantMode

    class Handler:
        def torch_dtype(self) -> torch.dtype:
            return torch.uint8

        def quant_mode(self) -> KVQuantMode:
            return KVQuantMode.CUSTOM

    for name in KV_BITS:
        register_kv_cache_dtype(name)(type("Handler", (Handler,), {"name": name}))
