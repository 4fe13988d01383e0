"""Gemma 2 caps its attention scores, which mlx-lm computes by hand from the keys."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma2

from metal_plugin.hooks import hookimpl
from metal_plugin.layers.attention import PagedCache, WindowMask


@hookimpl
def metal_adapt_module(module: nn.Module) -> Callable[..., mx.array] | None:
    return _attention if isinstance(module, gemma2.Attention) else None


def _attention(
    module: nn.Module, x: mx.array, mask: WindowMask | None, cache: PagedCache
) -> mx.array:
    queries, keys, values = (
        project(x).reshape(x.shape[0], -1, 1, module.head_dim)
        for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    cache.update_and_fetch(module.rope(keys, offset=cache.offset), values)
    output = cache.attend(
        module.rope(queries, offset=cache.offset),
        scale=module.scale,
        mask=mask,
        soft_cap=module.attn_logit_softcapping,
    )
    return module.o_proj(output.reshape(x.shape[0], 1, -1))
