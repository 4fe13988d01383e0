"""Checks each shader and each of their plain-MLX twins against a NumPy reference."""

import mlx.core as mx
import numpy as np
import psutil
import pytest

from metal_plugin.input_batch import Span
from metal_plugin.kernels import jobs
from metal_plugin.kernels.interface import AttentionParams, DeltaRule, PageFormat, StateFormat
from metal_plugin.kernels.jobs import MAX_TAIL_TOKENS, PARTITION
from metal_plugin.kernels.metadata import StateIndices
from metal_plugin.kernels.storage import make_storage
from tests.support.backends import BACKENDS, SHADERS
from tests.support.pages import TOLERANCE, Contexts, build_attn_metadata, numpy_of

F32, F16, BF16 = mx.float32, mx.float16, mx.bfloat16
WIDE_WINDOW_WITH_SINKS = {"sliding_window": PARTITION + 1, "has_sinks": True}

# Each case has the fields of a `PageFormat` (of which `bits` is optional), the block size, the
# number of query heads, and any further fields of `AttentionParams`.
CASES = {
    "64-f32": (3, 64, 64, F32, 16, 9, {}),
    "64-f16": (2, 64, 64, F16, 16, 2, {}),
    "64-bf16": (3, 64, 64, BF16, 64, 9, {}),
    "80-f16": (1, 80, 80, F16, 24, 7, {}),
    "96-bf16": (2, 96, 96, BF16, 16, 2, {}),
    "128-f32": (1, 128, 128, F32, 16, 16, {}),
    "128-f16": (1, 128, 128, F16, 528, 5, {}),
    "128-bf16": (2, 128, 128, BF16, 64, 8, {}),
    "256-f32": (1, 256, 256, F32, 16, 2, {}),
    "256-f16": (1, 256, 256, F16, 16, 4, {}),
    "256-bf16": (2, 256, 256, BF16, 16, 4, {}),
    "512": (1, 512, 512, BF16, 16, 2, {}),
    "unequal": (2, 192, 128, F32, 16, 4, {}),
    "window": (2, 16, 16, F32, 16, 6, {"sliding_window": 21}),
    "window-sinks": (2, 64, 64, F32, 16, 6, {"sliding_window": 40, "has_sinks": True}),
    "wide-window-sinks": (1, 32, 32, F32, 16, 3, WIDE_WINDOW_WITH_SINKS),
    "soft-cap": (2, 64, 64, F32, 16, 4, {"soft_cap": 1.5, "has_sinks": True}),
    "latent": (1, 512, 64, F16, 16, 4, {"latent": True}),
    "8-bit": (2, 128, 128, BF16, 8, 16, 8, {}),
    "8-bit-80": (1, 80, 48, F32, 8, 16, 3, {"sliding_window": 40}),
    "4-bit": (2, 128, 128, F32, 4, 16, 2, {}),
    "4-bit-256": (1, 256, 256, F16, 4, 16, 6, {}),
    "4-bit-latent": (1, 512, 64, F32, 4, 16, 4, {"latent": True}),
}


def random_extents(rng, block_size, count):
    """Return (num_computed_tokens, query_len) pairs at block, tile and partition boundaries."""
    edges = [0, 8, 32, block_size, 2 * block_size, PARTITION, 2 * PARTITION]
    extents = []
    for _ in range(count):
        query_len = int(rng.choice([1, 1, 1, 2, 8, 9, 17, 33]))
        edge = int(rng.choice(edges) + rng.integers(-1, 2))
        extents.append((max(0, edge - query_len * int(rng.integers(2))), query_len))
    return extents


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_attention(backend, case):
    *shape, block_size, num_heads, options = CASES[case]
    layout = PageFormat(*shape)
    attn_params = AttentionParams(num_heads, layout.head_size**-0.5, **options)
    rng = np.random.default_rng(list(CASES).index(case))
    batches = [
        [(0, 1)],
        [(PARTITION - 2, 1), (PARTITION - 1, 1), (PARTITION, 1), (block_size - 1, 1)],
        [(PARTITION - 4, 8), (2 * PARTITION + 17, 8), (3, 1), (50, 35)],
        [(3, 1), (7, 9), (20, MAX_TAIL_TOKENS + 1)],
        random_extents(rng, block_size, 5),
    ]
    for seed, extents in enumerate(batches):
        error = Contexts(backend, layout, block_size, extents, seed).attention_error(attn_params)
        assert error <= TOLERANCE[layout.dtype], extents


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_context_of_more_partitions_than_a_simd_group_has_lanes(backend):
    contexts = Contexts(backend, PageFormat(1, 16, 16, F32), 64, [(35 * PARTITION, 2), (0, 1)], 0)
    assert contexts.attention_error(AttentionParams(2, 0.25)) <= TOLERANCE[F32]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bits", [0, 8])
def test_keys_and_values_of_another_type_are_stored_in_the_pages_type(backend, bits):
    """A norm that a checkpoint keeps in float32 gives keys and values different types."""
    contexts = Contexts(backend, PageFormat(2, 64, 64, F16, bits), 16, [(20, 1)], 0)
    pages, attn_metadata = contexts.pages, contexts.attn_metadata
    attn_params = AttentionParams(4, 0.125)
    queries, keys, values = (contexts.draw(1, heads, 1, 64) for heads in (4, 2, 2))
    pages.write(keys, values, attn_metadata, None)
    expected = pages.attend(queries, attn_metadata, attn_params, None)
    mx.eval(expected)
    for new in [(keys.astype(F32), values), (keys, values.astype(F32))]:
        pages.write(-keys, -values, attn_metadata, None)
        assert mx.array_equal(
            pages.attend(queries, attn_metadata, attn_params, None, new), expected
        )
        pages.write(*new, attn_metadata, None)
        assert mx.array_equal(pages.attend(queries, attn_metadata, attn_params, None), expected)


@pytest.mark.parametrize("backend", SHADERS)
def test_a_decode_does_not_depend_on_its_batch_mates(backend):
    contexts = Contexts(backend, PageFormat(3, 64, 64, F32), 16, [(70, 1), (600, 1)], 0)
    queries, attn_params = contexts.draw(2, 9, 1, 64), AttentionParams(9, 0.125)
    together = contexts.pages.attend(queries, contexts.attn_metadata, attn_params, None)
    for row, span in enumerate(contexts.spans):
        alone = contexts.pages.attend(
            queries[row : row + 1], build_attn_metadata([span], 16), attn_params, None
        )
        assert mx.array_equal(alone[0], together[row])


def test_decode_jobs_leave_the_cached_table_unchanged():
    """All the engines of a process share that table, so a step must write to a copy of it."""
    block_tables = [np.arange(1, dtype=np.int32)]
    jobs._partitioned.cache_clear()
    for position in (5, 6):
        attn_metadata = build_attn_metadata([Span(position, 1, block_tables, 0)], 16)
        table = jobs.partition_jobs(attn_metadata, slice(0, 1), 0, [PARTITION], False).table
        assert table[2].item() == position
    assert jobs._partitioned(((1, 1, PARTITION, 0, 0),), False, 0, 0).table[2] == 0
    assert jobs._partitioned.cache_info().misses == 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "shape",
    [(2, 64, 64, F32), (1, 3, 2, BF16), (3, 256, 128, F16), (1, 8, 0, F32), (2, 64, 96, F32, 4)],
)
def test_gather_returns_what_was_written_and_copied(backend, shape):
    rng = np.random.default_rng(0)
    contexts = Contexts(backend, PageFormat(*shape), 16, random_extents(rng, 16, 6), 0)
    block_table = contexts.spans[0].block_tables[0]
    contexts.storage.copy([(int(block_table[0]), 0)])
    block_table[0] = 0
    attn_metadata = build_attn_metadata(contexts.spans, 16)
    for index, (span, written) in enumerate(zip(contexts.spans, contexts.history, strict=True)):
        stop = span.num_computed_tokens + span.query_len
        for start in (0, span.num_computed_tokens, stop - 1):
            gathered = contexts.pages.gather(attn_metadata, index, start, stop)
            for actual, expected in zip(gathered, written, strict=True):
                np.testing.assert_array_equal(
                    numpy_of(actual), numpy_of(expected)[start:].swapaxes(0, 2)
                )


@pytest.mark.parametrize("backend", BACKENDS)
def test_states_behave_as_an_array_of_blocks(backend):
    layout = StateFormat(((3, 5), (2, 4, 40), (1,)), (BF16, F32, mx.int32))
    storage = make_storage(backend, 12)
    states = storage.states(0, layout.offsets[-1] + 48, layout)
    rng = np.random.default_rng(0)
    # The extra last block stays zero, so that indexing with -1 gives a state of zeros.
    expected = [np.zeros((13, *shape)) for shape in layout.shapes]
    for count in (12, 1, 9, 2, 1):
        blocks = rng.permutation(12)[:count]
        new = [rng.integers(-99, 99, (count, *shape)) for shape in layout.shapes]
        for array, (state, dtype) in enumerate(zip(new, layout.dtypes, strict=True)):
            states.write(StateIndices(*[blocks.tolist()] * 2), array, mx.array(state).astype(dtype))
        source, target = rng.permutation(12)[:2].tolist()
        storage.copy([(source, target)])
        storage.submit()
        wanted = rng.integers(-1, 12, count)
        for array, (stored, written) in enumerate(zip(expected, new, strict=True)):
            actual = states.read(StateIndices(*[wanted.tolist()] * 2), array)
            stored[blocks] = written
            stored[target] = stored[source]
            np.testing.assert_array_equal(numpy_of(actual), stored[wanted])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("key_size", "gates", "dtype"), [(128, 1, F32), (40, 40, F32), (32, 1, BF16)]
)
def test_the_delta_rule_in_place(backend, key_size, gates, dtype):
    heads, key_heads, value_size = 4, 2, 6
    rule = DeltaRule(1, key_heads, gates, (dtype, dtype, dtype, F32, dtype))
    layout = StateFormat(((3,), (heads, value_size, key_size)), (BF16, F32), rule)
    states = make_storage(backend, 4).states(0, layout.offsets[-1], layout)
    rng = np.random.default_rng(0)
    # The extra last block stays zero, so that indexing with -1 gives a state of zeros.
    stored = np.zeros((5, *layout.shapes[1]))
    steps = [(2, [-1, -1], [1, 2]), (1, [1, 2], [1, 3]), (8, [3, 1, -1], [-1, 1, 0]), (1, [3], [3])]
    for query_len, src, dst in steps:
        key, gate = (key_heads, key_size), (heads, gates)[: 1 + (gates > 1)]
        inputs = [
            mx.array(rng.uniform(low, 1, (len(src), query_len, *shape)) * scale).astype(input_dtype)
            for shape, low, scale, input_dtype in zip(
                (key, key, (heads, value_size), gate, (heads,)),
                (-1, -1, -1, 0.5, 0),
                (1, key_size**-0.5, 1, 1, 1),
                rule.dtypes,
                strict=True,
            )
        ]
        actual = numpy_of(states.delta_rule(StateIndices(src, dst), inputs))
        queries, keys, values, decays, betas = map(numpy_of, inputs)
        queries, keys = (np.repeat(x, heads // key_heads, 2) for x in (queries, keys))
        state = stored[src]
        for t in range(query_len):
            state = state * decays[:, t].reshape(len(src), heads, 1, gates)
            error = values[:, t] - np.einsum("bhvk,bhk->bhv", state, keys[:, t])
            state = state + np.einsum("bhv,bh,bhk->bhvk", error, betas[:, t], keys[:, t])
            expected = np.einsum("bhvk,bhk->bhv", state, queries[:, t])
            assert np.abs(actual[:, t] - expected).max() <= TOLERANCE[dtype] * expected.max()
        stored[dst] = state
        stored[-1] = 0


@pytest.mark.skipif(psutil.virtual_memory().available < 10 * 2**30, reason="takes 4 GiB")
@pytest.mark.parametrize("backend", SHADERS)
def test_a_page_beyond_four_gigabytes(backend):
    layout = PageFormat(1, 64, 64, F16)
    storage = make_storage(backend, 66)
    pages = storage.pages(0, 2**26, layout, 16)
    contexts = Contexts(backend, layout, 16, [(0, 5)], 0)
    spans = [contexts.spans[0]._replace(block_tables=[np.array([b], np.int32)]) for b in (65, 1)]
    pages.write(*contexts.history[0], build_attn_metadata(spans[:1], 16), None)
    attn_metadata = build_attn_metadata(spans, 16)
    keys, _ = pages.gather(attn_metadata, 0, 0, 5)
    assert mx.array_equal(keys.swapaxes(0, 2), contexts.history[0][0])
    # A 32-bit offset of block 65 would wrap around to block 1, which must still be empty.
    wrapped_keys, _ = pages.gather(attn_metadata, 1, 0, 5)
    assert not wrapped_keys.any()
