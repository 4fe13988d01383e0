"""The shaders' twins in plain MLX operations: their reference, and the fallback.

MLX updates an array in place only if nothing unfinished reads it, and otherwise copies all
of it. So layers never share an array here, and a step waits for the last one's reads.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from metal_plugin.kernels.encoding import decode, encode
from metal_plugin.kernels.interface import AttentionParams, NewKV, PageFormat, StateFormat
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.portable_states import PortableStates, Stored


class PortablePages:
    holds_scores = True

    def __init__(
        self, num_blocks: int, layout: PageFormat, block_size: int, reads: list[mx.array]
    ) -> None:
        self._reads = reads  # of the latest layer to attend, which come after all the others
        self.layout, self._block_size = layout, block_size
        self._heads = layout.num_kv_heads
        # Keys, then values. Each is [slots * heads, size], so one gather gives any layout.
        blanks = [mx.zeros(size, layout.dtype) for size in (layout.head_size, layout.head_size_v)]
        self.arrays = [
            mx.zeros((num_blocks * block_size * layout.num_kv_heads, row.size), row.dtype)
            for row in self._encoded(blanks)
        ]
        mx.eval(self.arrays)

    def write(
        self, keys: mx.array, values: mx.array, attn_metadata: AttentionMetadata, span: int | None
    ) -> None:
        rows = attn_metadata.cached(_written_rows, self._heads, span)
        for array, new in zip(self.arrays, self._encoded([keys, values]), strict=True):
            if new.size:
                array[rows] = new

    def gather(
        self, attn_metadata: AttentionMetadata, span: int, start: int, stop: int
    ) -> tuple[mx.array, mx.array]:
        rows = _rows(attn_metadata.slots_of(span, np.arange(start, stop))[None], self._heads)
        keys, values = self._read(rows)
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
        self._reads.clear()
        for run in attn_metadata.cached(_runs, self._heads, attn_params.sliding_window):
            keys, values = self._read(run.stored)
            self._reads += (keys, values)
            if attn_params.latent:
                keys, values = mx.concatenate([keys, values], axis=-1), keys
            own = (
                queries if run.num_rows == queries.shape[0] else queries[run.row :][: run.num_rows]
            )
            if run.is_prefill:
                own = own.swapaxes(0, 2)
            output = _attention(own, keys, values, run.mask, attn_params, sinks).astype(
                values.dtype
            )
            outputs.append(output.swapaxes(0, 2) if run.is_prefill else output)
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def _encoded(self, pair: list[mx.array]) -> list[mx.array]:
        if not (bits := self.layout.bits):
            return pair
        return [encode(x, bits, group) for x, group in zip(pair, self.layout.groups, strict=True)]

    def _read(self, rows: mx.array) -> list[mx.array]:
        pair, layout = [array[rows] for array in self.arrays], self.layout
        if not layout.bits:
            return pair
        groups = zip(pair, layout.groups, strict=True)
        return [decode(x, layout.bits, group, layout.dtype) for x, group in groups]

    def block_rows(self, blocks: np.ndarray) -> mx.array:
        per_block = self._block_size * self._heads
        return mx.array(blocks[:, None] * per_block + np.arange(per_block))


class _Run(NamedTuple):
    """One call of attention: a span of several tokens, or neighbouring spans of one each."""

    row: int
    num_rows: int
    is_prefill: bool
    stored: mx.array  # [spans, heads, keys], rows of the arrays
    mask: mx.array | None  # broadcasts to [spans, heads, queries, keys]


def _runs(attn_metadata: AttentionMetadata, num_heads: int, window: int) -> list[_Run]:
    spans = attn_metadata.batch.spans
    extents = [
        (index, max(position - window + 1, 0) if window else 0, position + length)
        for index, (position, length, _, _) in enumerate(spans)
    ]

    def kind(extent: tuple[int, int, int]) -> int:
        # Decodes share a call if padding them at most doubles the work.
        index, start, stop = extent
        return (stop - start).bit_length() if spans[index].query_len == 1 else ~index

    runs = []
    for _, group in itertools.groupby(extents, kind):
        members = list(group)
        first, counts = members[0][0], {stop - start for _, start, stop in members}
        length = spans[first].query_len
        indices, start, stop = np.array(members).T[..., None]
        keys = start + np.arange(max(counts))
        # Padding repeats a real key: any other slot may hold NaN, which no mask removes.
        stored = _rows(attn_metadata.slots_of(indices, np.minimum(keys, stop - 1)), num_heads)
        mask = None
        if length > 1:
            own = mx.arange(spans[first].num_computed_tokens, members[0][2])[:, None]
            seen = mx.array(keys)
            mask = (seen <= own) & (seen > own - window) if window else seen <= own
        elif len(counts) > 1:
            mask = mx.array((keys < stop)[:, None, None])
        row = attn_metadata.batch.query_start_loc.item(first)
        runs.append(_Run(row, length * len(members), length > 1, stored, mask))
    return runs


def _written_rows(attn_metadata: AttentionMetadata, num_heads: int, span: int | None) -> mx.array:
    return _rows(attn_metadata.slot_mapping(span)[:, None], num_heads)


def _rows(slots: np.ndarray, num_heads: int) -> mx.array:
    return mx.array(slots[:, None, :] * num_heads + np.arange(num_heads, dtype=np.int32)[:, None])


def _attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    mask: mx.array | None,
    attn_params: AttentionParams,
    sinks: mx.array | None,
) -> mx.array:
    if not attn_params.soft_cap:
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=attn_params.scale, mask=mask, sinks=sinks
        )
    grouped = mx.unflatten(queries.astype(mx.float32), 1, (keys.shape[1], -1))
    scores = (grouped @ keys[:, :, None].swapaxes(-1, -2)).flatten(1, 2) * attn_params.scale
    scores = attn_params.soft_cap * mx.tanh(scores / attn_params.soft_cap)
    if mask is not None:
        scores = mx.where(mask, scores, -mx.inf)
    total = mx.logsumexp(scores, axis=-1, keepdims=True)
    if sinks is not None:
        total = mx.logaddexp(total, sinks[:, None, None])
    shares = mx.unflatten(mx.exp(scores - total), 1, (keys.shape[1], -1))
    return (shares @ values[:, :, None]).flatten(1, 2)


class PortableStorage:
    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._pages: list[PortablePages] = []
        self._states: dict[tuple[int, int], Stored] = {}
        self._unsubmitted: list[mx.array] = []
        self._reads: list[mx.array] = []
        self._submitted: list[Any] = []

    def pages(
        self, slab: int, page_bytes: int, layout: PageFormat, block_size: int
    ) -> PortablePages:
        self._pages.append(PortablePages(self._num_blocks, layout, block_size, self._reads))
        return self._pages[-1]

    def states(self, slab: int, page_bytes: int, layout: StateFormat) -> PortableStates:
        stored = [self._states.setdefault((slab, i), {}) for i in range(len(layout.shapes))]
        return PortableStates(stored, self._unsubmitted, layout)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        sources, targets = np.array(pairs, np.int32).T
        copies = [
            (array, pages.block_rows(targets), array[pages.block_rows(sources)])
            for pages in self._pages
            for array in pages.arrays
            if array.size
        ]
        mx.eval(self._submitted, [content for _, _, content in copies])
        for array, rows, content in copies:
            array[rows] = content
        for stored in self._states.values():
            stored.update({new: stored[old].alone() for old, new in pairs if old in stored})
            self._unsubmitted += [stored[new].batch for _, new in pairs if new in stored]

    def submit(self, *results: mx.array) -> mx.array:
        # In two parts, so that the next step need not wait for this one's output head.
        mx.eval(self._submitted)
        self._submitted = [*self._reads, *self._unsubmitted]
        mx.async_eval(self._submitted, [pages.arrays for pages in self._pages])
        mx.async_eval(results)
        self._reads.clear()
        self._unsubmitted.clear()
        return mx.array(0)  # The next call does the waiting.
