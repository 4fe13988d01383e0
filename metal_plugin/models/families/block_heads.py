"""mlx-vlm's DFlash and DSpark drafters, with their context in the pool.

Such a drafter's keys and values at a position are a projection of the target's hidden states there.
It drafts a *block* in one pass: the last token and some mask tokens, which attend to that context
and to each other. The block's own keys go to the slots that the next step fills with the context's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cache.pool import KVPool
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.interception import ModuleCall, Order, intercept
from metal_plugin.kernels.interface import AttentionParams, NewKV, PageFormat, Pages, Storage
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.pieces import attend_in_pieces

Rope = Callable[..., mx.array]
_USUAL_BLOCK = 8  # A drafter with a larger block also runs at this size, when no more is wanted.


class _BlockCache(NamedTuple):
    """The stand-in for one layer's cache, while a batch of blocks is drafted."""

    storage: Storage
    pages: Pages
    attn_params: AttentionParams
    offset: mx.array  # [num_blocks], the position of each block's first row
    rows: AttentionMetadata  # This has a span for each block.
    queries: AttentionMetadata  # The same if the layer is causal, or else each block's last row.


class BlockHead:
    """Block sizes are mlx-vlm's: they count the last token, and so are one more than the drafts."""

    def __init__(self, module: nn.Module, max_drafts: int, dtype: mx.Dtype) -> None:
        self.module, self._dtype = module, dtype
        largest = min(module.config.block_size, 1 + max_drafts)
        self.block_sizes = sorted({min(_USUAL_BLOCK, largest), largest})
        self._attentions = [layer.self_attn for layer in module.layers]
        self.layers = [self._cache_layer(attention) for attention in self._attentions]
        for attention in self._attentions:
            attention.v_proj = attention.get("v_proj")  # mlx-vlm reads it even where there is none.
            parts = (attention.q_proj, attention.q_norm, _kv_modules(attention), attention.o_proj)
            sinks = attention.attention_sink_bias
            intercept(attention, partial(_attend, *parts, sinks), Order.OVERRIDE)

    def num_rows(self, block_size: int) -> int:
        """Return the rows of a block. Where the last token's row drafts too, it needs one fewer."""
        return block_size - getattr(self.module.config, "sample_from_anchor", False)

    def write_context(self, batch: InputBatch, target_states: mx.array, pool: KVPool) -> None:
        """Store the context of a step's rows, given the target's hidden states side by side."""
        module, pool = self.module, pool.last_layers(len(self.layers))
        x = module.hidden_norm(module.fc(target_states.astype(self._dtype)))
        stores = zip(module.layers, pool.stores, pool.build_attn_metadata(batch), strict=True)
        for layer, pages, attn_metadata in stores:
            rope = module.rope if getattr(layer, "use_rope", True) else _no_rope
            new_kv = _keys_and_values(_kv_modules(layer.self_attn), x, rope, batch.positions)
            cast(Pages, pages).write(*new_kv, attn_metadata, None)

    def draft(
        self, spans: Sequence[Span], last_token_ids: mx.array, block_size: int, pool: KVPool
    ) -> mx.array:
        """Return [num_spans, block_size - 1] drafts. Each span has the rows of one block."""
        pool, num_rows = pool.last_layers(len(self.layers)), self.num_rows(block_size)
        last_rows = [
            span._replace(num_computed_tokens=span.num_computed_tokens + num_rows - 1, query_len=1)
            for span in spans
        ]
        rows, last = (pool.build_attn_metadata(_batch(each)) for each in (spans, last_rows))
        offset = mx.array([span.num_computed_tokens for span in spans])
        caches = [
            _BlockCache(
                pool.storage,
                cast(Pages, pool.stores[index]),
                self._attn_params(attention, block_size),
                offset,
                rows[index],
                (rows if attention.is_causal else last)[index],
            )
            for index, attention in enumerate(self._attentions)
        ]
        # mlx-vlm projects these into new context, which our attention leaves unevaluated.
        width = len(self.module.config.target_layer_ids) * self.module.config.hidden_size
        no_context = mx.zeros((1, 1, width), self._dtype)
        choose = partial(mx.argmax, axis=-1)
        return self.module.draft_block(last_token_ids, no_context, caches, block_size, choose)

    def _window(self, attention: nn.Module) -> int:
        """Return how many keys the block's first row sees, its own included, or 0 for all."""
        kept = self.module.config.draft_window_size
        return min(filter(None, (attention.sliding_window, kept and kept + 1)), default=0)

    def _attn_params(self, attention: nn.Module, block_size: int) -> AttentionParams:
        """Rows that all see the same keys attend as the heads of one token, the block's last."""
        window, has_sinks = self._window(attention), attention.attention_sink_bias is not None
        count = 1 if attention.is_causal else self.num_rows(block_size)
        return AttentionParams(
            count * attention.n_heads,
            attention.scale,
            window and window + count - 1,
            has_sinks=has_sinks,
            single_token=not attention.is_causal,
        )

    def _cache_layer(self, attention: nn.Module) -> AttentionLayer:
        return AttentionLayer(
            PageFormat(attention.n_kv_heads, attention.head_dim, attention.head_dim, self._dtype),
            sliding_window=self._window(attention),
            attn_variants=frozenset(self._attn_params(attention, n) for n in self.block_sizes),
            is_draft_context=True,
        )


class _KvModules(NamedTuple):
    k_proj: nn.Module
    k_norm: nn.Module
    v_proj: nn.Module | None  # Without this, the values are the projection of the keys.
    num_kv_heads: int


def _kv_modules(attention: nn.Module) -> _KvModules:
    v_proj = attention.get("v_proj")
    return _KvModules(attention.k_proj, attention.k_norm, v_proj, attention.n_kv_heads)


def _batch(spans: Sequence[Span]) -> InputBatch:
    token_ids = mx.zeros(sum(span.query_len for span in spans), mx.int32)
    return InputBatch.pack(spans, token_ids, [0] * len(spans))


def _no_rope(x: mx.array, offset: mx.array) -> mx.array:
    return x


def _as_rows(x: mx.array) -> mx.array:
    """Turn [num_spans, heads, query_len, size] into [num_tokens, heads, 1, size]."""
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], 1, x.shape[3])


def _keys_and_values(modules: _KvModules, x: mx.array, rope: Rope, offset: mx.array) -> NewKV:
    """Return those of `x`, which is [num_spans, query_len, hidden_size], as a step's rows."""
    keys = modules.k_proj(x).reshape(*x.shape[:2], modules.num_kv_heads, -1)
    values = keys if modules.v_proj is None else modules.v_proj(x).reshape(keys.shape)
    keys = rope(modules.k_norm(keys).swapaxes(1, 2), offset=offset)
    return _as_rows(keys), _as_rows(values.swapaxes(1, 2))


def _attend(
    q_proj: nn.Module,
    q_norm: nn.Module,
    kv_modules: _KvModules,
    o_proj: nn.Module,
    sinks: mx.array | None,
    original: ModuleCall,
    x: mx.array,
    new_context: mx.array,
    rope: Rope,
    cache: _BlockCache,
    projected_context: object = None,
) -> mx.array:
    """Run in place of mlx-vlm's attention, which joins the context to the block in a copy."""
    (num_blocks, num_rows, _), pages = x.shape, cache.pages
    head_size = pages.layout.head_size
    queries = q_norm(q_proj(x).reshape(num_blocks, num_rows, -1, head_size)).swapaxes(1, 2)
    queries = rope(queries, offset=cache.offset)
    pages.write(*_keys_and_values(kv_modules, x, rope, cache.offset), cache.rows, None)
    if cache.queries is cache.rows:
        output = attend_in_pieces(pages, _as_rows(queries), cache.rows, cache.attn_params, sinks)
    else:
        sinks = None if sinks is None else mx.repeat(sinks, num_rows)
        queries = queries.reshape(num_blocks, -1, 1, head_size)
        output = attend_in_pieces(pages, queries, cache.queries, cache.attn_params, sinks)
        output = output.reshape(num_blocks, -1, num_rows, head_size).swapaxes(1, 2)
    cache.storage.submit_early(wait=False)  # The GPU has been idle since the last step was read.
    return o_proj(output.reshape(num_blocks, num_rows, -1))
