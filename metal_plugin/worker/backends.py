"""Runs the start-up checks of the shaders, which serve only if they have just passed them."""

from collections.abc import Sequence
from importlib.metadata import version

import mlx.core as mx

from metal_plugin.backend import VARIABLE, Backend
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.cache.pool import KVPool
from metal_plugin.kernels.paged import ShaderPages
from metal_plugin.kernels.selfcheck.last_block import check_last_page, check_last_state
from metal_plugin.kernels.selfcheck.pages import check_pages
from metal_plugin.kernels.selfcheck.states import check_states
from metal_plugin.kernels.slabs import ShaderStates, ShaderStorage
from metal_plugin.log import logger


def checked_backend(
    backend: Backend, layers: Sequence[Layer], pages: Sequence[tuple[int, int]]
) -> Backend:
    """Return `backend`, or the portable one if the shaders that these layers need do not work.

    `pages` has each layer's block size and page bytes, for which the shaders are compiled.
    """
    if backend is Backend.PORTABLE:
        return backend
    try:
        for layer, (block_size, page_bytes) in dict.fromkeys(zip(layers, pages, strict=True)):
            if isinstance(layer, AttentionLayer):
                check_pages(backend, layer.layout, block_size, layer.attn_variants, page_bytes)
            else:
                check_states(backend, layer.layout, page_bytes)
    except (RuntimeError, ValueError) as error:
        if backend is Backend.EMULATED:  # Its only purpose is to run the shaders.
            raise
        logger.error(
            "THE METAL SHADERS FAILED THEIR START-UP CHECK. Falling back to the portable backend: "
            "answers stay right, but long contexts are slower. Please report this, on %s with "
            "MLX %s: %s",
            mx.device_info()["device_name"],
            version("mlx"),
            error,
        )
        return Backend.PORTABLE
    return backend


def check_pool(pool: KVPool, layers: Sequence[Layer]) -> None:
    """Raise if the shaders cannot use the last block of a new pool. The pool stays all zeros.

    A failure ends start-up. It is too late to fall back, because vLLM has been promised this
    pool's number of blocks, and the portable backend may need more memory for as many.
    """
    storage = pool.storage
    if not isinstance(storage, ShaderStorage):
        return
    # Like layers run the same kernels at the same offsets, so one of each kind is checked.
    kinds = {
        (layer, pool.block_sizes[group], store.slab.page_words): store
        for layer, group, store in zip(layers, pool.groups, pool.stores, strict=True)
        if isinstance(store, ShaderPages | ShaderStates)
    }
    for (layer, block_size, _), store in kinds.items():
        try:
            if isinstance(layer, AttentionLayer):
                assert isinstance(store, ShaderPages)
                check_last_page(storage, store, block_size, layer.attn_variants)
            else:
                assert isinstance(store, ShaderStates)
                check_last_state(storage, store, layer.layout)
        except RuntimeError as error:
            raise RuntimeError(
                "The Metal shaders failed their check on the last block of the KV cache, "
                f"{store.slab.memory.nbytes / 2**30:.1f} GiB into its buffer. Start with "
                f"{VARIABLE}=portable, or with a smaller cache (--kv-cache-memory-bytes). Please "
                f"report this, on {mx.device_info()['device_name']} with MLX {version('mlx')}: "
                f"{error}"
            ) from error
