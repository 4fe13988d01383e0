"""Compares the shaders with their twins, on the shapes that a model is about to use."""

from collections.abc import Callable, Collection
from typing import Any

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.encoding import decode, encode
from metal_plugin.kernels.interface import AttentionParams, NewKV, PageFormat, StateFormat, Storage
from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS, PARTITION
from metal_plugin.kernels.metadata import AttentionMetadata, StateIndices
from metal_plugin.kernels.storage import make_storage

# Of the largest value. In float32, the newest chips multiply matrices with 10-bit mantissas.
_TOLERANCE = 0.03
# (position, length) of each step's spans. Between them they launch each variant of each kernel:
# one row and several, one partition and more, and a prefill.
_STEPS = (
    [(0, 1)],
    [(1, MAX_DECODE_TOKENS)],
    [(1, 2)],
    [(1, 4)],
    [(PARTITION + 3, 1)],
    [(PARTITION, 2)],
    [(PARTITION, 4)],
    [(PARTITION + 4, MAX_DECODE_TOKENS), (9, 19)],
)
_HISTORY = PARTITION + 3


class KernelMismatch(RuntimeError):
    pass


def check_pages(
    backend: Backend,
    layout: PageFormat,
    block_size: int,
    attn_variants: Collection[AttentionParams],
    page_bytes: int = 0,
) -> None:
    """Raises if a kernel fails to compile or disagrees with its twin."""
    columns = (_HISTORY + 32) // block_size + 1

    def run(storage: Storage, draw: Callable[..., mx.array]) -> list[mx.array]:
        pages = storage.pages(0, page_bytes or layout.token_bytes * block_size, layout, block_size)
        table = np.arange(columns, 0, -1, dtype=np.int32)

        def step(runs: list[tuple[int, int]]) -> tuple[AttentionMetadata, NewKV]:
            spans = [Span(position, length, [table], 0) for position, length in runs]
            rows = sum(span.query_len for span in spans)
            batch = InputBatch.pack(
                spans, mx.zeros(rows, mx.int32), [0] * len(spans), has_new=False
            )
            keys = draw((rows, layout.num_kv_heads, 1, layout.head_size), layout.dtype)
            values = draw((rows, layout.num_kv_heads, 1, layout.head_size_v), layout.dtype)
            if layout.bits:  # Onto the levels, or rounding could send the two sides a level apart.
                keys, values = (
                    decode(encode(x, layout.bits, group), layout.bits, group, x.dtype)
                    for x, group in zip((keys, values), layout.groups, strict=True)
                )
            return AttentionMetadata(batch, 0, block_size), (keys, values)

        attn_metadata, new = step([(0, _HISTORY)])
        pages.write(*new, attn_metadata, None)
        storage.copy([(columns, columns + 1)])
        table[0] = columns + 1
        results = []
        for runs in _STEPS:
            attn_metadata, new = step(runs)
            for attn_params in attn_variants:
                size = layout.head_size + attn_params.latent * layout.head_size_v
                dtype = mx.float32 if attn_params.latent else layout.dtype
                queries = draw(
                    (len(attn_metadata.batch.positions_np), attn_params.num_heads, 1, size), dtype
                )
                sinks = draw((attn_params.num_heads,), dtype) if attn_params.has_sinks else None
                # Scores of about unit size, which 16-bit rounding leaves comparable.
                queries = queries / (attn_params.scale * size**0.5)
                results.append(pages.attend(queries, attn_metadata, attn_params, sinks, new))
                if attn_metadata.batch.only_decodes:  # and the variant that does not write
                    results.append(pages.attend(queries, attn_metadata, attn_params, sinks))
            if not attn_variants:
                pages.write(*new, attn_metadata, None)
            # No wait between steps: a write must land before the next step's read.
            storage.submit(*results)
        return [*results, *pages.gather(attn_metadata, 0, 0, _HISTORY)]

    _compare(backend, columns + 2, run, f"attention over {layout}")


def check_states(backend: Backend, layout: StateFormat, page_bytes: int = 0) -> None:
    def run(storage: Storage, draw: Callable[..., mx.array]) -> list[mx.array]:
        states = storage.states(0, page_bytes or layout.offsets[-1], layout)
        arrays = range(len(layout.shapes))
        for i in arrays:
            states.write(
                StateIndices([-1, -1], [2, 1]), i, draw((2, *layout.shapes[i]), layout.dtypes[i])
            )
        storage.submit()
        storage.copy([(2, 3)])
        results = []
        if rule := layout.delta:
            heads, value_size, key_size = layout.shapes[rule.array]
            key, gate = (rule.key_heads, key_size), (heads, rule.gates)[: 1 + (rule.gates > 1)]
            shapes = (key, key, (heads, value_size), gate, (heads,))
            for length, state_indices in (
                (1, StateIndices([1], [1])),
                (3, StateIndices([-1, 2, 1], [0, 3, -1])),
            ):
                inputs = [
                    draw((len(state_indices.src), length, *shape), dtype) * key_size**-0.5
                    for shape, dtype in zip(shapes, rule.dtypes, strict=True)
                ]
                results.append(states.delta_rule(state_indices, inputs))
        return results + [states.read(StateIndices([1, -1, 3], [-1] * 3), i) for i in arrays]

    _compare(backend, 4, run, f"recurrent state {layout}")


def _compare(backend: Backend, num_blocks: int, run: Callable[..., Any], what: str) -> None:
    def results(backend: Backend) -> list[mx.array]:
        rng = np.random.default_rng(0)
        return run(
            make_storage(backend, num_blocks),
            lambda shape, dtype: mx.array(rng.standard_normal(shape, np.float32)).astype(dtype),
        )

    for actual, expected in zip(results(backend), results(Backend.PORTABLE), strict=True):
        if not expected.size:
            continue
        expected = expected.astype(mx.float32)
        error = (mx.abs(actual - expected).max() / mx.abs(expected).max()).item()
        if not error <= _TOLERANCE:
            raise KernelMismatch(f"{what} is off by {error:.2g} of its scale")
