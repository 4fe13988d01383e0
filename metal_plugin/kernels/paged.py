"""The KV cache of an attention layer on the shader backends."""

import math
from collections.abc import Sequence

import mlx.core as mx

from metal_plugin.kernels.attention import AttentionLaunch, attention_launches, can_fuse_write
from metal_plugin.kernels.host import HostPage, all_finite
from metal_plugin.kernels.interface import AttentionParams, NewKV, PageFormat
from metal_plugin.kernels.metadata import AttentionMetadata, shader_ints
from metal_plugin.kernels.prefill import attend_contiguous
from metal_plugin.kernels.shaders import Launch, Launcher, Slab, page_template
from metal_plugin.kernels.tuning import UNTUNED, Tuning


class ShaderPages:
    """Implements `Pages` with shaders, for an attention layer whose pages are in a slab."""

    holds_scores = False

    def __init__(
        self,
        launcher: Launcher,
        slab: Slab,
        layout: PageFormat,
        block_size: int,
        tuning: Tuning = UNTUNED,
    ) -> None:
        self._launcher, self.slab, self.layout, self.tuning = launcher, slab, layout, tuning
        self._kv_size = layout.head_size + layout.head_size_v
        self._template = page_template(layout, block_size)
        self._page_bytes = block_size * layout.token_bytes

    def host_pages(self, block_ids: Sequence[int], for_writing: bool) -> list[HostPage]:
        return [[self.slab.host[block_id, : self._page_bytes]] for block_id in block_ids]

    def is_finite(self, page: HostPage) -> bool:
        if not self.layout.bits:
            return all_finite(page[0], self.layout.dtype)
        rows = page[0].reshape(-1, self.layout.row_bytes)
        return all_finite(rows[:, self._kv_size * self.layout.bits // 8 :], mx.float16)

    def write(
        self, keys: mx.array, values: mx.array, attn_metadata: AttentionMetadata, span: int | None
    ) -> None:
        # write.metal takes a thread per element, and quantize.metal one per quantization group.
        layout, name, num_threads = self.layout, "write", self._kv_size
        if layout.bits:
            key_group_size, value_group_size = layout.quant_group_sizes
            name = "quantize"
            num_threads = (
                layout.head_size // key_group_size + layout.head_size_v // value_group_size
            )
        grid = (num_threads, layout.num_kv_heads, keys.shape[0])
        launch = Launch(name, self.slab.page_words, self._template, grid)
        keys, values = self._to_cache_dtype(keys, values)
        # Some layers cache only keys. An empty array has no buffer to bind, so bind the keys twice.
        values = values if values.size else keys
        slot_mapping = attn_metadata.cached(_slot_mapping_input, span)
        self._launcher.on_slab(self.slab, launch, keys, values, slot_mapping)

    def gather(
        self, attn_metadata: AttentionMetadata, span: int, start: int, stop: int
    ) -> tuple[mx.array, mx.array]:
        layout, num_keys = self.layout, stop - start
        # An empty output would have no buffer, so empty values get a size of 1 until the return.
        outputs = [
            ((1, layout.num_kv_heads, num_keys, max(size, 1)), layout.dtype)
            for size in (layout.head_size, layout.head_size_v)
        ]
        width = math.gcd(16 // layout.dtype.size, layout.head_size, layout.head_size_v)
        template = [*self._template, ("WIDTH", width)]
        grid = (self._kv_size // width, num_keys, layout.num_kv_heads)
        threadgroup = (min(grid[0], 256), min(num_keys, max(1, 256 // grid[0])), 1)
        launch = Launch("gather", self.slab.page_words, template, grid, outputs, threadgroup)
        key_range = mx.array([int(attn_metadata.block_table_starts[span]), start, num_keys])
        keys, values = self._launcher.on_slab(
            self.slab, launch, attn_metadata.flat_block_tables, key_range
        )
        return keys, values if layout.head_size_v else values[..., :0]

    def attend(
        self,
        queries: mx.array,
        attn_metadata: AttentionMetadata,
        attn_params: AttentionParams,
        sinks: mx.array | None,
        new_kv: NewKV | None = None,
    ) -> mx.array:
        # A new request can hit blocks that another request fills in the same step, so in general
        # all keys are written first. Only in a step of running decodes can attention write them.
        if new_kv and not (
            attn_metadata.batch.only_decodes
            and can_fuse_write(self.layout, attn_params, self.tuning)
        ):
            self.write(*new_kv, attn_metadata, None)
            new_kv = None
        launches = attn_metadata.cached(
            attention_launches,
            *(self.layout, self.slab.page_words, attn_params),
            *(bool(new_kv), self.tuning),
        )
        if len(launches) == 1 and isinstance(launches[0], AttentionLaunch):  # As in every decode.
            return self._attend_in_pages(launches[0], queries, sinks, new_kv)
        outputs = [
            self._attend_in_pages(launch, queries, sinks, new_kv)
            if isinstance(launch, AttentionLaunch)
            else self._gather_and_attend(queries, attn_metadata, launch, attn_params, sinks)
            for launch in launches
        ]
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def _to_cache_dtype(self, keys: mx.array, values: mx.array) -> NewKV:
        """Cast keys and values to the cache's dtype, which is how the shaders read both.

        They can arrive in different dtypes, since a norm with float32 weights widens only one.
        """
        dtype = self.layout.dtype
        if keys.dtype == dtype == values.dtype:
            return keys, values
        return keys.astype(dtype), values.astype(dtype)

    def _attend_in_pages(
        self,
        launch: AttentionLaunch,
        queries: mx.array,
        sinks: mx.array | None,
        new_kv: NewKV | None,
    ) -> mx.array:
        """Run an attention shader, and then merge.metal if its outputs are those of partitions."""
        attend, inputs, placeholder, merge, merge_table = launch
        if attend.name == "attend":
            kv = self._to_cache_dtype(*new_kv) if new_kv else (placeholder, placeholder)
            inputs = (*kv, *inputs)
        outputs, lse = self._launcher.on_slab(
            self.slab,
            attend,
            queries,
            *inputs,
            placeholder if sinks is None else sinks,
        )
        if merge_table is None:
            return outputs
        return self._launcher.off_slab(merge, outputs, lse, merge_table)[0]

    def _gather_and_attend(
        self,
        queries: mx.array,
        attn_metadata: AttentionMetadata,
        span_index: int,
        attn_params: AttentionParams,
        sinks: mx.array | None,
    ) -> mx.array:
        """Copy one span's context out of its pages, and run MLX's attention on it.

        MLX's kernels are preferred to attend.metal because they have Apple's tuning for each chip.
        """
        span = attn_metadata.batch.spans[span_index]
        position, query_len = span.num_computed_tokens, span.query_len
        query_start = int(attn_metadata.batch.query_start_loc[span_index])
        first_key = attn_params.first_visible(position)
        keys, values = self.gather(attn_metadata, span_index, first_key, position + query_len)
        queries = queries[query_start : query_start + query_len].swapaxes(0, 2)
        output = attend_contiguous(queries, keys, values, attn_params, sinks, self.tuning)
        return output.swapaxes(0, 2)


def _slot_mapping_input(attn_metadata: AttentionMetadata, span: int | None) -> mx.array:
    return shader_ints(attn_metadata.slot_mapping(span))
