"""The start-up check, which compares the shaders with their plain-MLX twins on random inputs.

It uses the shapes of the model that is about to be served, so it also compiles the kernels before
the first request.
"""

from collections.abc import Callable, Collection
from typing import cast

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.encoding import decode, encode
from metal_plugin.kernels.interface import AttentionParams, NewKV, PageFormat, StateFormat, Storage
from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS, PARTITION
from metal_plugin.kernels.metadata import AttentionMetadata, StateIndices
from metal_plugin.kernels.storage import make_storage

# The largest error allowed, relative to the largest expected value. It is loose because the newest
# chips multiply even float32 matrices with 10-bit mantissas.
_TOLERANCE = 0.03
# The (num_computed_tokens, query_len) of each span of each step. Together the steps launch every
# variant of every kernel: decodes of one token and of several, contexts of one partition and of
# more, and a prefill.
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
_CONTEXT_LEN = PARTITION + 3  # This many tokens are written to the cache before the first step.

# Returns a random array of the given shape and dtype.
_Random = Callable[[tuple[int, ...], mx.Dtype], mx.array]
# Runs some operations on a storage, and returns the arrays to compare between two backends.
_Scenario = Callable[[Storage, _Random], list[mx.array]]


class KernelMismatch(RuntimeError):
    """A shader's result differs from that of its plain-MLX twin by more than the tolerance."""


def check_pages(
    backend: Backend,
    layout: PageFormat,
    block_size: int,
    attn_variants: Collection[AttentionParams],
    page_bytes: int = 0,
) -> None:
    """Check the shaders that write, copy, gather and attend to an attention layer's pages.

    Raise if one fails to compile, and raise `KernelMismatch` if one disagrees with its twin.
    `page_bytes` is the padded size of a page in the real pool, or 0 for no padding.
    """
    blocks_per_seq = (_CONTEXT_LEN + 32) // block_size + 1

    def scenario(storage: Storage, random: _Random) -> list[mx.array]:
        pages = storage.pages(0, page_bytes or layout.token_bytes * block_size, layout, block_size)
        block_table = np.arange(blocks_per_seq, 0, -1, dtype=np.int32)

        def make_step(extents: list[tuple[int, int]]) -> tuple[AttentionMetadata, NewKV]:
            spans = [Span(position, query_len, [block_table], 0) for position, query_len in extents]
            num_tokens = sum(span.query_len for span in spans)
            batch = InputBatch.pack(
                spans, mx.zeros(num_tokens, mx.int32), [0] * len(spans), has_new=False
            )
            keys = random((num_tokens, layout.num_kv_heads, 1, layout.head_size), layout.dtype)
            values = random((num_tokens, layout.num_kv_heads, 1, layout.head_size_v), layout.dtype)
            if layout.bits:
                # Move the inputs onto the quantization levels. Otherwise the shader and its twin
                # could round an element that lies between two levels in opposite directions.
                keys, values = (
                    decode(encode(x, layout.bits, group_size), layout.bits, group_size, x.dtype)
                    for x, group_size in zip((keys, values), layout.quant_group_sizes, strict=True)
                )
            return AttentionMetadata(batch, 0, block_size), (keys, values)

        attn_metadata, new_kv = make_step([(0, _CONTEXT_LEN)])
        pages.write(*new_kv, attn_metadata, None)
        # The steps read the sequence's first block through a copy, which checks the copy too.
        storage.copy([(blocks_per_seq, blocks_per_seq + 1)])
        block_table[0] = blocks_per_seq + 1
        results = []
        for extents in _STEPS:
            attn_metadata, new_kv = make_step(extents)
            num_tokens = len(attn_metadata.batch.positions_np)
            for attn_params in attn_variants:
                query_size = layout.head_size + attn_params.latent * layout.head_size_v
                dtype = mx.float32 if attn_params.latent else layout.dtype
                queries = random((num_tokens, attn_params.num_heads, 1, query_size), dtype)
                sinks = random((attn_params.num_heads,), dtype) if attn_params.has_sinks else None
                # Keep the scores near unit size, where 16-bit rounding stays within the tolerance.
                queries = queries / (attn_params.scale * query_size**0.5)
                results.append(pages.attend(queries, attn_metadata, attn_params, sinks, new_kv))
                if attn_metadata.batch.only_decodes:
                    # Decodes have a second kernel variant, which does not write keys and values.
                    results.append(pages.attend(queries, attn_metadata, attn_params, sinks))
            if not attn_variants:
                pages.write(*new_kv, attn_metadata, None)
            # Nothing waits between steps, so this checks that the fence orders reads after writes.
            storage.submit(*results)
        return [*results, *pages.gather(attn_metadata, 0, 0, _CONTEXT_LEN)]

    _compare_with_twin(backend, blocks_per_seq + 2, scenario, f"attention over {layout}")


def check_states(backend: Backend, layout: StateFormat, page_bytes: int = 0) -> None:
    """Check the shaders that write, copy, update and read a recurrent layer's state.

    Raise if one fails to compile, and raise `KernelMismatch` if one disagrees with its twin.
    `page_bytes` is the padded size of a page in the real pool, or 0 for no padding.
    """

    def scenario(storage: Storage, random: _Random) -> list[mx.array]:
        states = storage.states(0, page_bytes or layout.offsets[-1], layout)
        arrays = range(len(layout.shapes))
        for array in arrays:
            state = random((2, *layout.shapes[array]), layout.dtypes[array])
            states.write(StateIndices([-1, -1], [2, 1]), array, state)
        storage.submit()
        storage.copy([(2, 3)])
        results = []
        if rule := layout.delta:
            num_heads, value_size, key_size = layout.shapes[rule.array]
            key_shape = (rule.key_heads, key_size)
            gate_shape = (num_heads, rule.gates) if rule.gates > 1 else (num_heads,)
            # These are the shapes per token of the queries, keys, values, gates and betas.
            shapes = (key_shape, key_shape, (num_heads, value_size), gate_shape, (num_heads,))
            for query_len, state_indices in (
                (1, StateIndices([1], [1])),
                (3, StateIndices([-1, 2, 1], [0, 3, -1])),
            ):
                inputs = [
                    random((len(state_indices.src), query_len, *shape), dtype) * key_size**-0.5
                    for shape, dtype in zip(shapes, rule.dtypes, strict=True)
                ]
                results.append(states.delta_rule(state_indices, inputs))
        read_indices = StateIndices([1, -1, 3], [-1] * 3)
        return results + [states.read(read_indices, array) for array in arrays]

    _compare_with_twin(backend, 4, scenario, f"recurrent state {layout}")


def _compare_with_twin(
    backend: Backend, num_blocks: int, scenario: _Scenario, description: str
) -> None:
    """Run `scenario` with the same inputs on `backend` and on the portable one, and compare."""

    def run_on(backend: Backend) -> list[mx.array]:
        rng = np.random.default_rng(0)
        return scenario(
            make_storage(backend, num_blocks),
            lambda shape, dtype: mx.array(rng.standard_normal(shape, np.float32)).astype(dtype),
        )

    for actual, expected in zip(run_on(backend), run_on(Backend.PORTABLE), strict=True):
        if not expected.size:
            continue
        expected = expected.astype(mx.float32)
        error = cast(float, (mx.abs(actual - expected).max() / mx.abs(expected).max()).item())
        if not error <= _TOLERANCE:  # The negation also catches an error of NaN.
            raise KernelMismatch(f"{description} is off by {error:.2g} of its scale")
