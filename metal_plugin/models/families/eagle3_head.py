"""mlx-vlm's EAGLE-3 drafter, run on packed rows as an MTP head is."""

from typing import cast

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.pool import KVPool
from metal_plugin.input_batch import InputBatch
from metal_plugin.kernels.interface import AttentionParams, PageFormat, Pages
from metal_plugin.layers.attention import PagedCache


class Eagle3Head:
    def __init__(self, module: nn.Module, dtype: mx.Dtype) -> None:
        self.module, self._dtype = module, dtype
        self.layers = [
            AttentionLayer(
                PageFormat(attn.n_kv_heads, attn.head_dim, attn.head_dim, dtype),
                attn_variants=frozenset([AttentionParams(attn.n_heads, attn.scale)]),
            )
            for attn in (layer.self_attn for layer in module.layers)
        ]

    def combine(self, target_states: mx.array) -> mx.array:
        """Return the hidden state to draft from, given those of the target side by side."""
        x, norm = target_states.astype(self._dtype), self.module.input_norm
        return self.module.fc(x if norm is None else norm(x))

    def forward(
        self, batch: InputBatch, next_token_ids: mx.array, hidden_states: mx.array, pool: KVPool
    ) -> mx.array:
        """Given each row's hidden state and the token after it, predict that token's state."""
        pool = pool.last_layers(len(self.layers))
        pages = cast(list[Pages], pool.stores)
        caches = map(PagedCache, self.layers, pages, pool.build_attn_metadata(batch))
        first, *others = self.module.layers
        embeds = self.module.embed_tokens(next_token_ids)
        x = first(embeds, hidden_states, None, next(caches), batch.positions)
        for layer, cache in zip(others, caches, strict=True):
            x = layer(x, None, cache, batch.positions)
        return x

    def compute_logits(self, hidden_states: mx.array) -> mx.array:
        """Return logits over the drafter's own vocabulary, which may be a part of the target's."""
        return self.module.lm_head(self.module.norm(hidden_states))[:, 0]

    def target_ids(self, draft_ids: mx.array) -> mx.array:
        return draft_ids if self.module.d2t is None else draft_ids + self.module.d2t[draft_ids]
