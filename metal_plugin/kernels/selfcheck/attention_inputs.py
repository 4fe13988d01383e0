"""Builds the steps with which the start-up check tests an attention layer.

Random queries spread their weight over hundreds of keys, so that one key too many or too few would
change the output by less than rounding does. The queries here are instead aimed at the keys on
both sides of each edge of the mask, so that each of those takes a large share if it is seen.
"""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.encoding import decode, encode
from metal_plugin.kernels.interface import AttentionParams, NewKV, PageFormat, Pages
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.selfcheck.compare import Step, random_array


def make_span(block_table: np.ndarray, position: int, query_len: int) -> Span:
    """Return the span of `query_len` tokens from `position` on, with one KV cache group."""
    return Span(position, query_len, [block_table], 0)


class AttentionSteps:
    """Makes steps on the pages of one layer. They must be run in the order in which they are made.

    It remembers the key that the steps so far leave in each slot, in order to aim queries at it.
    """

    def __init__(self, layout: PageFormat, block_size: int) -> None:
        self._layout, self._block_size = layout, block_size
        self._rng = np.random.default_rng(0)
        # Each slot's key and value, side by side as [num_kv_heads, head_size + head_size_v].
        self._rows: dict[int, np.ndarray] = {}

    def write(self, spans: Sequence[Span]) -> Step[Pages]:
        """Return a step that stores random keys and values for the tokens of `spans`."""
        attn_metadata = self._metadata(spans)
        keys, values = self._new_kv(attn_metadata)
        return Step(
            "writing keys and values",
            lambda cache: cache.store.write(keys, values, attn_metadata, None),
        )

    def copy(self, src: int, dst: int) -> Step[Pages]:
        """Return a step that copies the page of the block `src` to the block `dst`."""
        for offset in range(self._block_size):
            if (row := self._rows.get(src * self._block_size + offset)) is not None:
                self._rows[dst * self._block_size + offset] = row
        return Step("copying a page", lambda cache: cache.storage.copy([(src, dst)]))

    def gather(self, spans: Sequence[Span]) -> Step[Pages]:
        """Return a step that reads back the keys and values of the tokens of `spans`."""
        attn_metadata = self._metadata(spans)
        ranges = [(span.num_computed_tokens, span.query_len) for span in spans]
        return Step(
            "reading back keys and values",
            lambda cache: [
                array
                for index, (start, length) in enumerate(ranges)
                for array in cache.store.gather(attn_metadata, index, start, start + length)
            ],
        )

    def attend(
        self, spans: Sequence[Span], attn_params: AttentionParams, only_decodes: bool = False
    ) -> Step[Pages]:
        """Return a step that stores new keys and values for the tokens of `spans`, and attends.

        With `only_decodes`, every span has one token, and attend.metal may do the storing itself.
        """
        attn_metadata = self._metadata(spans, only_decodes)
        new_kv = self._new_kv(attn_metadata)
        # With this score, one key weighs about as much as all those that no query is aimed at.
        position = max(span.num_computed_tokens for span in spans)
        score = math.log(position + 1 - attn_params.first_visible(position)) + 1.5
        dtype = mx.float32 if attn_params.latent else self._layout.dtype
        queries = mx.array(self._aimed_queries(attn_metadata, attn_params, score)).astype(dtype)
        sinks = None
        if attn_params.has_sinks:
            sinks = random_array(self._rng, (attn_params.num_heads,), dtype) + (score + 1)
        extents = [(span.num_computed_tokens, span.query_len) for span in spans]
        return Step(
            f"attention for the (position, query_len) {extents} with {attn_params}",
            lambda cache: [cache.store.attend(queries, attn_metadata, attn_params, sinks, new_kv)],
        )

    def _metadata(self, spans: Sequence[Span], only_decodes: bool = False) -> AttentionMetadata:
        token_ids = mx.zeros(sum(span.query_len for span in spans), mx.int32)
        batch = InputBatch.pack(spans, token_ids, [0] * len(spans), has_new=not only_decodes)
        return AttentionMetadata(batch, 0, self._block_size)

    def _new_kv(self, attn_metadata: AttentionMetadata) -> NewKV:
        """Return random keys and values for the tokens of a step, and remember them."""
        layout, slots = self._layout, attn_metadata.slot_mapping(None)
        shape = (len(slots), layout.num_kv_heads, layout.head_size + layout.head_size_v)
        rows = self._rng.standard_normal(shape, np.float32)
        self._rows.update(zip(slots.tolist(), rows, strict=True))
        keys, values = (
            mx.array(part[:, :, None]).astype(layout.dtype)
            for part in np.split(rows, [layout.head_size], axis=-1)
        )
        if layout.bits:
            # Move the inputs onto the quantization levels. Otherwise the shader and its twin
            # could round an element that lies between two levels in opposite directions.
            keys, values = (
                decode(encode(part, layout.bits, group_size), layout.bits, group_size, layout.dtype)
                for part, group_size in zip((keys, values), layout.quant_group_sizes, strict=True)
            )
        return keys, values

    def _aimed_queries(
        self, attn_metadata: AttentionMetadata, attn_params: AttentionParams, score: float
    ) -> np.ndarray:
        """Return the queries of a step, as [num_tokens, num_heads, 1, query_size].

        Each gives about `score` to the first and the last key that it may see, to the keys just
        before and after those, and to the previous token's key, which is the newest in the cache.
        """
        layout, num_heads = self._layout, attn_params.num_heads
        query_size = layout.head_size + attn_params.latent * layout.head_size_v
        shape = (attn_metadata.batch.num_tokens, num_heads, query_size)
        # This part gives every key a score of about unit size, which differs from head to head.
        queries = self._rng.standard_normal(shape, np.float32) / math.sqrt(query_size)
        token = 0
        for index, span in enumerate(attn_metadata.batch.spans):
            stop = span.num_computed_tokens + span.query_len
            for position in range(span.num_computed_tokens, stop):
                first = attn_params.first_visible(position)
                targets = [first - 1, first, position - 1, position, position + 1]
                edges = np.unique(np.clip(targets, 0, stop - 1))
                slots = attn_metadata.slots_of(index, edges).tolist()
                keys = np.sum([self._rows[slot][:, :query_size] for slot in slots], axis=0)
                # A key's product with itself is about `query_size`, and with another about 0.
                queries[token] += keys.repeat(num_heads // len(keys), 0) * (score / query_size)
                token += 1
        if attn_params.soft_cap:
            # Every other query gets scores of three times the cap. The cap makes those nearly
            # equal, whereas without it the largest would take all the weight.
            is_odd = np.add.outer(np.arange(len(queries)), np.arange(num_heads)) % 2 == 1
            queries[is_odd] *= 3 * attn_params.soft_cap / score
        return queries[:, :, None] / attn_params.scale
