"""The storage of the portable backend, written in plain MLX operations.

These are the twins of the shaders: the reference that they are checked against, and the fallback.

MLX updates an array in place only if no unfinished operation reads it, and otherwise copies the
whole array. To avoid such copies of the cache, attention layers never share an array here, and a
step is submitted only after the previous step's cache reads have finished.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from metal_plugin.kernels.encoding import decode, encode
from metal_plugin.kernels.host import HostPage, all_finite, host_bytes
from metal_plugin.kernels.interface import AttentionParams, NewKV, PageFormat, StateFormat
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.moe import Moe
from metal_plugin.kernels.portable_states import PortableStates, StatesByBlock
from metal_plugin.kernels.tuning import Tuning


class PortablePages:
    """Implements `Pages` with one MLX array for a layer's keys and one for its values."""

    holds_scores = True
    spells_out_attention = False  # If set, attention uses none of MLX's fused kernels.

    def __init__(
        self,
        num_blocks: int,
        layout: PageFormat,
        block_size: int,
        last_reads: list[mx.array],
        tuning: Tuning,
    ) -> None:
        # All layers share this list, which holds what the latest layer to attend has read. Those
        # reads depend on the earlier layers, so once they are evaluated, all reads have finished.
        self._last_reads = last_reads
        self.layout, self._block_size, self.tuning = layout, block_size, tuning
        self._num_kv_heads = layout.num_kv_heads
        # The key cache and the value cache are each [num_slots * num_kv_heads, row size]. With a
        # row per slot and head, a single gather yields the axes in whatever order is wanted.
        zeros = [mx.zeros(size, layout.dtype) for size in (layout.head_size, layout.head_size_v)]
        self.kv_caches = [
            mx.zeros((num_blocks * block_size * layout.num_kv_heads, row.size), row.dtype)
            for row in self._encode(zeros)
        ]
        mx.eval(self.kv_caches)

    def write(
        self, keys: mx.array, values: mx.array, attn_metadata: AttentionMetadata, span: int | None
    ) -> None:
        cache_rows = attn_metadata.cached(_rows_to_write, self._num_kv_heads, span)
        for cache, encoded in zip(self.kv_caches, self._encode([keys, values]), strict=True):
            if encoded.size:
                cache[cache_rows] = encoded

    def gather(
        self, attn_metadata: AttentionMetadata, span: int, start: int, stop: int
    ) -> tuple[mx.array, mx.array]:
        slots = attn_metadata.slots_of(span, np.arange(start, stop))
        keys, values = self._read(_cache_rows(slots[None], self._num_kv_heads))
        return keys, values

    def attend(
        self,
        queries: mx.array,
        attn_metadata: AttentionMetadata,
        attn_params: AttentionParams,
        sinks: mx.array | None,
        new_kv: NewKV | None = None,
    ) -> mx.array:
        if new_kv:
            self.write(*new_kv, attn_metadata, None)
        outputs = []
        self._last_reads.clear()
        for call in attn_metadata.cached(
            _attention_calls, self._num_kv_heads, attn_params.sliding_window
        ):
            keys, values = self._read(call.cache_rows)
            self._last_reads += (keys, values)
            if attn_params.latent:
                keys, values = mx.concatenate([keys, values], axis=-1), keys
            call_queries = queries
            if call.num_tokens != queries.shape[0]:
                call_queries = queries[call.query_start :][: call.num_tokens]
            if call.is_prefill:
                call_queries = call_queries.swapaxes(0, 2)
            attention = _spelled_out_attention if self.spells_out_attention else _attention
            output = attention(call_queries, keys, values, call.mask, attn_params, sinks)
            output = output.astype(values.dtype)
            outputs.append(output.swapaxes(0, 2) if call.is_prefill else output)
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def host_pages(self, block_ids: Sequence[int], for_writing: bool) -> list[HostPage]:
        size = self._block_size * self._num_kv_heads
        caches = [host_bytes(c).reshape(len(c) // size, -1) for c in self.kv_caches if c.size]
        return [[cache[block_id] for cache in caches] for block_id in block_ids]

    def is_finite(self, page: HostPage) -> bool:
        if not (bits := self.layout.bits):
            return all(all_finite(data, self.layout.dtype) for data in page)
        # Each group ends with its scale and its bias.
        groups = zip(page, self.layout.quant_group_sizes, strict=False)
        return all(
            all_finite(data.reshape(-1, size * bits // 8 + 4)[:, -4:], mx.float16)
            for data, size in groups
        )

    def _encode(self, kv: list[mx.array]) -> list[mx.array]:
        """Return [keys, values] as the cache stores them, which is quantized if it has `bits`."""
        if not (bits := self.layout.bits):
            return kv
        return [
            encode(array, bits, group_size)
            for array, group_size in zip(kv, self.layout.quant_group_sizes, strict=True)
        ]

    def _read(self, cache_rows: mx.array) -> list[mx.array]:
        """Return the dequantized [keys, values], each of shape [*cache_rows.shape, head_size]."""
        kv, layout = [cache[cache_rows] for cache in self.kv_caches], self.layout
        if not layout.bits:
            return kv
        return [
            decode(words, layout.bits, group_size, layout.dtype)
            for words, group_size in zip(kv, layout.quant_group_sizes, strict=True)
        ]

    def block_rows(self, block_ids: np.ndarray) -> mx.array:
        """Return the cache rows of whole blocks, as [num_blocks, block_size * num_kv_heads]."""
        rows_per_block = self._block_size * self._num_kv_heads
        return mx.array(block_ids[:, None] * rows_per_block + np.arange(rows_per_block))


class _AttentionCall(NamedTuple):
    """One call of MLX's attention, for one span of several tokens or adjacent spans of one each."""

    query_start: int  # The index in the step of the call's first token.
    num_tokens: int
    is_prefill: bool  # Whether the call is for one span of several tokens.
    cache_rows: mx.array  # The rows to read from the caches: [num_spans, num_kv_heads, num_keys].
    mask: mx.array | None  # The mask broadcasts to [num_spans, num_heads, query_len, num_keys].


def _attention_calls(
    attn_metadata: AttentionMetadata, num_kv_heads: int, sliding_window: int
) -> list[_AttentionCall]:
    """Group the spans of a step into calls of MLX's attention, in the order of their tokens."""
    spans = attn_metadata.batch.spans
    # The extent (index, start, stop) says that a span sees the keys at positions [start, stop).
    extents = [
        (
            index,
            max(span.num_computed_tokens - sliding_window + 1, 0) if sliding_window else 0,
            span.num_computed_tokens + span.query_len,
        )
        for index, span in enumerate(spans)
    ]

    def call_key(extent: tuple[int, int, int]) -> int:
        # Single-token spans share a call if padding their keys to one length at most doubles the
        # work. Any longer span gets a unique negative key, and with it a call to itself.
        index, start, stop = extent
        return (stop - start).bit_length() if spans[index].query_len == 1 else ~index

    calls = []
    for _, group in itertools.groupby(extents, call_key):
        members = list(group)
        first_span, _, first_seq_len = members[0]
        key_counts = {stop - start for _, start, stop in members}
        query_len = spans[first_span].query_len
        span_indices, starts, stops = np.array(members).T[..., None]
        key_positions = starts + np.arange(max(key_counts))
        # Padding repeats a span's last key, since an unused slot may hold NaN, which survives
        # any mask.
        slots = attn_metadata.slots_of(span_indices, np.minimum(key_positions, stops - 1))
        cache_rows = _cache_rows(slots, num_kv_heads)
        mask = None
        if query_len > 1:
            query_pos = mx.arange(spans[first_span].num_computed_tokens, first_seq_len)[:, None]
            key_pos = mx.array(key_positions)
            mask = key_pos <= query_pos
            if sliding_window:
                mask = mask & (key_pos > query_pos - sliding_window)
        elif len(key_counts) > 1:
            mask = mx.array((key_positions < stops)[:, None, None])
        query_start = attn_metadata.batch.query_start_loc.item(first_span)
        num_tokens = query_len * len(members)
        calls.append(_AttentionCall(query_start, num_tokens, query_len > 1, cache_rows, mask))
    return calls


def _rows_to_write(
    attn_metadata: AttentionMetadata, num_kv_heads: int, span: int | None
) -> mx.array:
    """Return the cache rows of the new tokens of a span or step: [num_tokens, num_kv_heads, 1]."""
    return _cache_rows(attn_metadata.slot_mapping(span)[:, None], num_kv_heads)


def _cache_rows(slots: np.ndarray, num_kv_heads: int) -> mx.array:
    """Turn [batch, num_keys] slots into [batch, num_kv_heads, num_keys] rows of the caches."""
    heads = np.arange(num_kv_heads, dtype=np.int32)[:, None]
    return mx.array(slots[:, None, :] * num_kv_heads + heads)


def _attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    mask: mx.array | None,
    attn_params: AttentionParams,
    sinks: mx.array | None,
) -> mx.array:
    """Run MLX's attention, or spell it out if there is a soft cap, which MLX lacks."""
    if attn_params.soft_cap:
        return _spelled_out_attention(queries, keys, values, mask, attn_params, sinks)
    return mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=attn_params.scale, mask=mask, sinks=sinks
    )


def _spelled_out_attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    mask: mx.array | None,
    attn_params: AttentionParams,
    sinks: mx.array | None,
) -> mx.array:
    """Compute attention from plain products, in float32."""
    grouped = mx.unflatten(queries.astype(mx.float32), 1, (keys.shape[1], -1))
    scores = (grouped @ keys[:, :, None].swapaxes(-1, -2)).flatten(1, 2) * attn_params.scale
    if attn_params.soft_cap:
        scores = attn_params.soft_cap * mx.tanh(scores / attn_params.soft_cap)
    if mask is not None:
        scores = mx.where(mask, scores, -mx.inf)
    lse = mx.logsumexp(scores, axis=-1, keepdims=True)
    if sinks is not None:
        lse = mx.logaddexp(lse, sinks[:, None, None])
    probs = mx.unflatten(mx.exp(scores - lse), 1, (keys.shape[1], -1))
    return (probs @ values[:, :, None]).flatten(1, 2)


class PortableStorage:
    """Implements `Storage` without shaders.

    Every attention layer gets arrays of its own, whichever slab it names. Recurrent layers that
    name the same slab do share their table of states.
    """

    is_in_place = False

    def __init__(self, num_blocks: int, tuning: Tuning) -> None:
        self._num_blocks, self.tuning, self.moe = num_blocks, tuning, Moe()
        self._pages: list[PortablePages] = []
        self._states: dict[tuple[int, int], StatesByBlock] = {}  # The key is (slab, array index).
        # The layers fill these two lists during a step, and `submit` empties them.
        self._unsubmitted_states: list[mx.array] = []
        self._last_reads: list[mx.array] = []
        # The reads and states of the last submitted step, which the next one has to wait for.
        self._in_flight: list[mx.array] = []

    def pages(
        self, slab: int, page_bytes: int, layout: PageFormat, block_size: int
    ) -> PortablePages:
        self._pages.append(
            PortablePages(self._num_blocks, layout, block_size, self._last_reads, self.tuning)
        )
        return self._pages[-1]

    def states(self, slab: int, page_bytes: int, layout: StateFormat) -> PortableStates:
        stored = [self._states.setdefault((slab, i), {}) for i in range(len(layout.shapes))]
        return PortableStates(stored, self._unsubmitted_states, layout, self.tuning)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        src_blocks, dst_blocks = np.array(pairs, np.int32).T
        copies = [
            (cache, pages.block_rows(dst_blocks), cache[pages.block_rows(src_blocks)])
            for pages in self._pages
            for cache in pages.kv_caches
            if cache.size
        ]
        # Finish every read of the caches first, so that MLX can do the writes in place.
        mx.eval(self._in_flight, [content for _, _, content in copies])
        for cache, dst_rows, content in copies:
            cache[dst_rows] = content
        for stored in self._states.values():
            stored.update({dst: stored[src].detached() for src, dst in pairs if src in stored})
            self._unsubmitted_states += [stored[dst].batch for _, dst in pairs if dst in stored]

    def submit(self, *results: mx.array) -> mx.array:
        mx.eval(self._in_flight)
        self._in_flight = [*self._last_reads, *self._unsubmitted_states]
        # The cache's work is submitted apart from the results, so that the next step, which waits
        # for the former, does not also wait for this step's output head.
        mx.async_eval(self._in_flight, [pages.kv_caches for pages in self._pages])
        mx.async_eval(results)
        self._last_reads.clear()
        self._unsubmitted_states.clear()
        return mx.array(0)  # The caller need not wait, because the next `submit` does.

    def submit_early(self, wait: bool) -> None:
        # Every submission here waits for the previous one, which a small step should be spared.
        if wait:
            self.submit()
