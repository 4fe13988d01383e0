"""Settles which backend serves: on Metal, only shaders that have just been checked."""

from collections.abc import Sequence

import mlx.core as mx

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.kernels.selfcheck import check_pages, check_states
from metal_plugin.log import logger


def checked_backend(
    backend: Backend, layers: Sequence[Layer], block_sizes: Sequence[int]
) -> Backend:
    """`backend`, or the portable one if the shaders that these layers need do not work."""
    if backend is Backend.PORTABLE:
        return backend
    try:
        for layer, block_size in dict.fromkeys(zip(layers, block_sizes, strict=True)):
            if isinstance(layer, AttentionLayer):
                check_pages(backend, layer.layout, block_size, layer.scorings)
            else:
                check_states(backend, layer.layout)
    except (RuntimeError, ValueError) as error:
        if backend is Backend.EMULATED:  # which exists only to run the shaders
            raise
        logger.error(
            "THE METAL SHADERS FAILED THEIR START-UP CHECK. Falling back to the portable backend: "
            "answers stay right, but long contexts are slower. Please report this, on %s with "
            "MLX %s: %s",
            mx.device_info()["device_name"],
            mx.__version__,
            error,
        )
        return Backend.PORTABLE
    return backend
