"""Attention pages in a slab, served by the shaders."""

import mlx.core as mx

from metal_plugin.kernels.addresses import Addresses, metadata
from metal_plugin.kernels.attention import Attention, can_write, plan_attention
from metal_plugin.kernels.interface import PageFormat, Scoring, Unwritten
from metal_plugin.kernels.shaders import Launch, Launcher, Slab, page_template


class ShaderPages:
    holds_scores = False

    def __init__(self, launcher: Launcher, slab: Slab, layout: PageFormat, block_size: int) -> None:
        self._launcher, self._slab, self.layout = launcher, slab, layout
        self._width = layout.key_size + layout.value_size
        self._template = page_template(layout, block_size)

    def write(self, keys: mx.array, values: mx.array, at: Addresses, span: int | None) -> None:
        layout, name, threads = self.layout, "write", self._width
        if layout.bits:
            key_group, value_group = layout.groups
            name, threads = (
                "quantize",
                layout.key_size // key_group + layout.value_size // value_group,
            )
        grid = (threads, layout.num_heads, keys.shape[0])
        launch = Launch(name, self._slab.page_words, self._template, grid)
        keys, values = self._typed(keys, values)
        values = values if values.size else keys  # An empty array has no buffer.
        self._launcher.on_slab(self._slab, launch, keys, values, at.plan(_slots, span))

    def gather(self, at: Addresses, span: int, start: int, stop: int) -> tuple[mx.array, mx.array]:
        layout, length = self.layout, stop - start
        outputs = [
            ((1, layout.num_heads, length, max(size, 1)), layout.dtype)
            for size in (layout.key_size, layout.value_size)
        ]
        grid = (self._width, length, layout.num_heads)
        launch = Launch("gather", self._slab.page_words, self._template, grid, outputs)
        run = mx.array([int(at.table_starts[span]), start, length])
        keys, values = self._launcher.on_slab(self._slab, launch, at.flat_tables, run)
        return keys, values if layout.value_size else values[..., :0]

    def attend(
        self,
        queries: mx.array,
        at: Addresses,
        scoring: Scoring,
        sinks: mx.array | None,
        unwritten: Unwritten | None = None,
    ) -> mx.array:
        if unwritten and not (at.batch.only_decodes and can_write(self.layout, scoring)):
            self.write(*unwritten, at, None)
            unwritten = None
        plans = at.plan(
            plan_attention, self.layout, self._slab.page_words, scoring, bool(unwritten)
        )
        outputs = [
            self._run(plan, queries, sinks, unwritten)
            if isinstance(plan, Attention)
            else self._gather_and_attend(queries, at, plan, scoring, sinks)
            for plan in plans
        ]
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def _typed(self, keys: mx.array, values: mx.array) -> Unwritten:
        """The shaders read both as one type, and a float32 norm widens only one of them."""
        return keys.astype(self.layout.dtype), values.astype(self.layout.dtype)

    def _run(
        self, plan: Attention, queries: mx.array, sinks: mx.array | None, new: Unwritten | None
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
        self, queries: mx.array, at: Addresses, span: int, scoring: Scoring, sinks: mx.array | None
    ) -> mx.array:
        """Prefill through MLX's fused attention, which has Apple's tuning for each chip."""
        position, length, *_ = at.batch.spans[span]
        row = int(at.batch.cu_rows[span])
        output = mx.fast.scaled_dot_product_attention(
            queries[row : row + length].swapaxes(0, 2),
            *self.gather(at, span, scoring.first_visible(position), position + length),
            scale=scoring.scale,
            mask="causal",
            window_size=scoring.window or -1,
            sinks=sinks,
            # Left to itself, MLX would hold all the scores for heads this large.
            force_fused=self.layout.key_size > 128 and mx.default_device() == mx.gpu,
        )
        return output.swapaxes(0, 2)


def _slots(at: Addresses, span: int | None) -> mx.array:
    return metadata(at.new_slots(span))
