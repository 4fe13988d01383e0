"""mlx-vlm's draft heads, run on packed rows: Qwen3.5's MTP layer and Gemma 4's assistant."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.pool import KVPool
from metal_plugin.input_batch import InputBatch
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.layers.attention import PagedCache, Window
from metal_plugin.models.seam import ServedModel


class MtpHead:
    """It has attention layers of its own, and shares the target's embeddings and output head."""

    def __init__(self, module: nn.Module, target: ServedModel, dtype: mx.Dtype) -> None:
        self.module, self._target = module, target
        self.layers: list[Any] = [
            AttentionLayer(
                PageFormat(own.num_key_value_heads, own.head_dim, own.head_dim, dtype),
                attn_variants=frozenset([AttentionParams(own.num_attention_heads, own.scale)]),
            )
            for own in (layer.self_attn for layer in module.layers)
        ]

    def __call__(
        self, batch: InputBatch, following: mx.array, hidden: mx.array, pool: KVPool
    ) -> mx.array:
        """From each row's hidden state and the token after it, that token's hidden state."""
        pool = pool.last(len(self.layers))
        caches = list(map(PagedCache, self.layers, pool.stores, pool.build_attn_metadata(batch)))
        embedded = self._target.trace.backbone.embed_tokens(following)
        return self.module._forward_hidden(embedded, hidden, caches, batch.positions[:, None])

    def logits(self, hidden: mx.array) -> mx.array:
        return self._target.head(hidden, np.arange(len(hidden)))


class AssistantHead:
    """It attends to the target's last sliding and last full layer, and caches nothing."""

    def __init__(self, module: nn.Module, target: ServedModel) -> None:
        self.module, self._target = module, target
        layers: list[Any] = target.layers
        self._sources = {
            "sliding_attention" if layer.sliding_window else "full_attention": index
            for index, layer in enumerate(layers)
        }
        # The scheduler keeps the window of the next token, which starts one later.
        self._masks = {
            kind: Window(layers[index].sliding_window - 1) if layers[index].sliding_window else None
            for kind, index in self._sources.items()
        }
        for own in (layer.self_attn for layer in module.model.layers):
            index = self._sources.get(own.layer_type, 0)
            layout, mask = layers[index].layout, self._masks.get(own.layer_type)
            if own.layer_type not in self._sources or (
                (own.n_kv_heads, own.head_dim) != (layout.num_kv_heads, layout.head_size)
            ):
                raise ValueError(
                    f"The assistant's {own.layer_type} reads {own.n_kv_heads} KV heads of "
                    f"{own.head_dim}, which the model does not have. Use the assistant that was "
                    "released for this model."
                )
            attn_params = AttentionParams(own.n_heads, own.scale, mask.size if mask else 0)
            layers[index] = replace(
                layers[index], attn_variants=layers[index].attn_variants | {attn_params}
            )

    def __call__(
        self, batch: InputBatch, hidden: mx.array, pool: KVPool
    ) -> tuple[mx.array, mx.array]:
        """From a hidden state and the batch's token after it, that token's state and logits."""
        module, backbone = self.module, self._target.trace.backbone
        caches = self._target.stand_ins(batch, pool)
        embedded = backbone.embed_tokens(batch.input_ids) * backbone.embed_scale
        x = module.pre_projection(mx.concatenate([embedded, hidden], axis=-1))
        for layer in module.model.layers:
            cache, mask = caches[self._sources[layer.layer_type]], self._masks[layer.layer_type]
            x, _, _ = layer(x, mask=mask, shared_kv=(cache, cache), offset=batch.positions)
        x = module.model.norm(x)
        return module.post_projection(x), self._logits(x)[:, 0]

    def _logits(self, x: mx.array) -> mx.array:
        module, embedding = self.module, self.module.model.embed_tokens
        if module.masked_embedding is None:
            return module.lm_head(x) if "lm_head" in module else embedding.as_linear(x)
        # It scores only the likeliest clusters of tokens. Its own call would wait for the device.
        ids, scores = module.masked_embedding._selected_logits(x, _Rows(embedding))
        logits = mx.full((len(x), 1, len(embedding.weight)), -mx.inf, scores.dtype)
        return mx.put_along_axis(logits, ids.reshape(scores.shape), scores, axis=-1)


class _Rows:
    """Indexes as an embedding's weight does, even if that is quantized."""

    def __init__(self, embedding: nn.Module) -> None:
        self._embedding = embedding

    def __getitem__(self, ids: mx.array) -> mx.array:
        return self._embedding(ids)
