"""Decides which backend serves. The shaders do only if they have just passed their check."""

from collections.abc import Sequence
from importlib.metadata import version

import mlx.core as mx

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.kernels.selfcheck.pages import check_pages
from metal_plugin.kernels.selfcheck.states import check_states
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
