"""mlx-vlm's draft heads, run on packed rows: MTP layers, and Gemma 4's assistant."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from metal_plugin import upstream
from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.pool import KVPool
from metal_plugin.input_batch import InputBatch
from metal_plugin.kernels.interface import AttentionParams, PageFormat, Pages
from metal_plugin.layers.attention import PagedCache, WindowMask
from metal_plugin.models.seam import DecoderModel

# From embeddings, hidden states, token ids and caches to the next hidden states.
_Forward = Callable[[mx.array, mx.array, mx.array, list[PagedCache]], mx.array]


class MtpHead:
    """A head with attention layers of its own. It uses the target's embeddings and output head.

    It reads the target's hidden states after the final norm, and its own output follows a norm
    too. `embedding` is the name of the embeddings in the target's backbone.
    """

    def __init__(
        self, module: nn.Module, target: DecoderModel, dtype: mx.Dtype, embedding: str
    ) -> None:
        self.module, self._target, self._embedding = module, target, embedding
        self.layers = [
            _attention_layer(module, inner, dtype)
            for inner in module.modules()
            if "k_proj" in inner or "embed_q" in inner
        ]
        self._forward = self._find_forward()

    def forward(
        self, batch: InputBatch, next_token_ids: mx.array, hidden_states: mx.array, pool: KVPool
    ) -> mx.array:
        """Given each row's hidden state and the token after it, predict that token's state."""
        pool = pool.last_layers(len(self.layers))
        pages = cast(list[Pages], pool.stores)
        caches = list(map(PagedCache, self.layers, pages, pool.build_attn_metadata(batch)))
        embeds = self._target.trace.backbone[self._embedding](next_token_ids)
        return self._forward(embeds, hidden_states, next_token_ids, caches)

    def compute_logits(self, hidden_states: mx.array) -> mx.array:
        return self._target.compute_logits(hidden_states, np.arange(len(hidden_states)))

    def _find_forward(self) -> _Forward:
        # These heads take positions from their caches, and return the same states twice.
        forward = upstream.autoregressive_mtp_states(self.module)
        return lambda *arguments: forward(*arguments)[0]


class QwenMtpHead(MtpHead):
    """Qwen's head, which must be given its positions."""

    def _find_forward(self) -> _Forward:
        forward = upstream.mtp_hidden_states(self.module)
        return lambda embeds, hidden_states, token_ids, caches: forward(
            embeds, hidden_states, caches, caches[0].offset[:, None]
        )


def _attention_layer(head: nn.Module, attn: nn.Module, dtype: mx.Dtype) -> AttentionLayer:
    """Describe the cache of one of a head's attention modules, all of which are alike."""
    text = head.config.text_config
    if "embed_q" in attn:
        # The stand-in of a latent layer scales the queries itself.
        params = AttentionParams(text.num_attention_heads, 1.0, latent=True)
        layout = PageFormat(1, text.kv_lora_rank, text.qk_rope_head_dim, dtype)
    else:
        slides = getattr(head, "layer_type", None) == "sliding_attention"
        window = text.sliding_window if slides else 0
        params = AttentionParams(text.num_attention_heads, attn.scale, window)
        layout = PageFormat(text.num_key_value_heads, attn.head_dim, attn.head_dim, dtype)
    return AttentionLayer(
        layout, params.sliding_window, latent=params.latent, attn_variants=frozenset([params])
    )


class AssistantHead:
    """A head that caches nothing. It attends to the target's last sliding and last full layer."""

    def __init__(self, module: nn.Module, target: DecoderModel) -> None:
        self.module, self._target = module, target
        clusters = module.masked_embedding
        self._clustered_logits = None if clusters is None else upstream.clustered_logits(clusters)
        layers = cast(list[AttentionLayer], target.layers)
        # For each layer type of the head, the index of the target's layer that it reads.
        self._sources = {
            "sliding_attention" if layer.sliding_window else "full_attention": index
            for index, layer in enumerate(layers)
        }
        # The scheduler keeps only the window of the next token, which starts one position later.
        self._masks = {
            kind: WindowMask(window - 1) if (window := layers[index].sliding_window) else None
            for kind, index in self._sources.items()
        }
        for attn in (layer.self_attn for layer in module.model.layers):
            index = self._sources.get(attn.layer_type, 0)
            layout, mask = layers[index].layout, self._masks.get(attn.layer_type)
            if attn.layer_type not in self._sources or (
                (attn.n_kv_heads, attn.head_dim) != (layout.num_kv_heads, layout.head_size)
            ):
                raise ValueError(
                    f"The assistant's {attn.layer_type} reads {attn.n_kv_heads} KV heads of "
                    f"{attn.head_dim}, which the model does not have. Use the assistant that was "
                    "released for this model."
                )
            # The start-up check must also compile the way in which the head attends.
            variant = AttentionParams(attn.n_heads, attn.scale, mask.size if mask else 0)
            variants = layers[index].attn_variants | {variant}
            layers[index] = replace(layers[index], attn_variants=variants)

    def forward(
        self, batch: InputBatch, hidden_states: mx.array, pool: KVPool
    ) -> tuple[mx.array, mx.array]:
        """Given the hidden state before each token of the batch, predict its state and logits."""
        module, backbone = self.module, self._target.trace.backbone
        caches = self._target.stand_ins(batch, pool)
        embeds = backbone.embed_tokens(batch.input_ids) * backbone.embed_scale
        x = module.pre_projection(mx.concatenate([embeds, hidden_states], axis=-1))
        for layer in module.model.layers:
            cache, mask = caches[self._sources[layer.layer_type]], self._masks[layer.layer_type]
            x, _, _ = layer(x, mask=mask, shared_kv=(cache, cache), offset=batch.positions)
        x = module.model.norm(x)
        return module.post_projection(x), self._logits(x)[:, 0]

    def _logits(self, x: mx.array) -> mx.array:
        module, embedding = self.module, self.module.model.embed_tokens
        if self._clustered_logits is None:
            return module.lm_head(x) if "lm_head" in module else embedding.as_linear(x)
        # This head scores only the likeliest clusters of tokens. mlx-vlm's public call for that
        # would wait for the device.
        ids, scores = self._clustered_logits(x, _EmbeddingRows(embedding))
        logits = mx.full((len(x), 1, len(embedding.weight)), -mx.inf, scores.dtype)
        return mx.put_along_axis(logits, ids.reshape(scores.shape), scores, axis=-1)


class _EmbeddingRows:
    """Can be indexed like an embedding's weight, even if the embedding is quantized."""

    def __init__(self, embedding: nn.Module) -> None:
        self._embedding = embedding

    def __getitem__(self, ids: mx.array) -> mx.array:
        return self._embedding(ids)
