"""Attention pages in a slab, served by the shaders."""

import mlx.core as mx

from metal_plugin.kernels.attention import Attention, attention_launches, can_write
from metal_plugin.kernels.interface import AttentionParams, NewKV, PageFormat
from metal_plugin.kernels.metadata import AttentionMetadata, shader_ints
from metal_plugin.kernels.shaders import Launch, Launcher, Slab, page_template


class ShaderPages:
    holds_scores = False

    def __init__(self, launcher: Launcher, slab: Slab, layout: PageFormat, block_size: int) -> None:
        self._launcher, self._slab, self.layout = launcher, slab, layout
        self._width = layout.head_size + layout.head_size_v
        self._template = page_template(layout, block_size)

    def write(
        self, keys: mx.array, values: mx.array, attn_metadata: AttentionMetadata, span: int | None
    ) -> None:
        layout, name, threads = self.layout, "write", self._width
        if layout.bits:
            key_group, value_group = layout.groups
            name, threads = (
                "quantize",
                layout.head_size // key_group + layout.head_size_v // value_group,
            )
        grid = (threads, layout.num_kv_heads, keys.shape[0])
        launch = Launch(name, self._slab.page_words, self._template, grid)
        keys, values = self._typed(keys, values)
        values = values if values.size else keys  # An empty array has no buffer.
        self._launcher.on_slab(self._slab, launch, keys, values, attn_metadata.cached(_slots, span))

    def gather(
        self, attn_metadata: AttentionMetadata, span: int, start: int, stop: int
    ) -> tuple[mx.array, mx.array]:
        layout, length = self.layout, stop - start
        outputs = [
            ((1, layout.num_kv_heads, length, max(size, 1)), layout.dtype)
            for size in (layout.head_size, layout.head_size_v)
        ]
        grid = (self._width, length, layout.num_kv_heads)
        launch = Launch("gather", self._slab.page_words, self._template, grid, outputs)
        run = mx.array([int(attn_metadata.block_table_starts[span]), start, length])
        keys, values = self._launcher.on_slab(
            self._slab, launch, attn_metadata.flat_block_tables, run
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
        if new_kv and not (
            attn_metadata.batch.only_decodes and can_write(self.layout, attn_params)
        ):
            self.write(*new_kv, attn_metadata, None)
            new_kv = None
        plans = attn_metadata.cached(
            attention_launches, self.layout, self._slab.page_words, attn_params, bool(new_kv)
        )
        outputs = [
            self._run(plan, queries, sinks, new_kv)
            if isinstance(plan, Attention)
            else self._gather_and_attend(queries, attn_metadata, plan, attn_params, sinks)
            for plan in plans
        ]
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def _typed(self, keys: mx.array, values: mx.array) -> NewKV:
        """The shaders read both as one type, and a float32 norm widens only one of them."""
        return keys.astype(self.layout.dtype), values.astype(self.layout.dtype)

    def _run(
        self, plan: Attention, queries: mx.array, sinks: mx.array | None, new: NewKV | None
    ) -> mx.array:
        attend, inputs, unused, merge, parts = plan
        outputs, weights = self._launcher.on_slab(
            self._slab,
            attend,
            queries,
            *(self._typed(*new) if new else (unused, unused)),
            *inputs,
            unused if sinks is None else sinks,
        )
        return self._launcher.off_slab(merge, outputs, weights, parts)[0] if merge else outputs

    def _gather_and_attend(
        self,
        queries: mx.array,
        attn_metadata: AttentionMetadata,
        span: int,
        attn_params: AttentionParams,
        sinks: mx.array | None,
    ) -> mx.array:
        """Prefill through MLX's fused attention, which has Apple's tuning for each chip."""
        position, length, *_ = attn_metadata.batch.spans[span]
        row = int(attn_metadata.batch.query_start_loc[span])
        output = mx.fast.scaled_dot_product_attention(
            queries[row : row + length].swapaxes(0, 2),
            *self.gather(
                attn_metadata, span, attn_params.first_visible(position), position + length
            ),
            scale=attn_params.scale,
            mask="causal",
            window_size=attn_params.sliding_window or -1,
            sinks=sinks,
            # Left to itself, MLX would hold all the scores for heads this large.
            force_fused=self.layout.head_size > 128 and mx.default_device() == mx.gpu,
        )
        return output.swapaxes(0, 2)


def _slots(attn_metadata: AttentionMetadata, span: int | None) -> mx.array:
    return shader_ints(attn_metadata.slot_mapping(span))
