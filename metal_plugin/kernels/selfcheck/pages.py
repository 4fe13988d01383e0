"""The start-up check of the shaders that serve an attention layer."""

from collections.abc import Collection

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.kernels import routes
from metal_plugin.kernels.attention import can_fuse_write, merge_launch
from metal_plugin.kernels.interface import AttentionParams, PageFormat, Pages, Storage
from metal_plugin.kernels.jobs import (
    MAX_DECODE_TOKENS,
    MAX_TAIL_TOKENS,
    MAX_VERIFY_TOKENS,
    PREFILL_TOKENS,
    keys_per_partition,
)
from metal_plugin.kernels.metadata import shader_ints
from metal_plugin.kernels.portable import PortablePages
from metal_plugin.kernels.routes import Route, Tiling, router
from metal_plugin.kernels.selfcheck.attention_inputs import AttentionSteps, make_span
from metal_plugin.kernels.selfcheck.compare import (
    Cache,
    Step,
    compare_steps,
    random_array,
    require_close,
)
from metal_plugin.kernels.slabs import ShaderStorage
from metal_plugin.kernels.storage import make_storage
from metal_plugin.kernels.tuning import UNTUNED, Tuning

# The far edge of a window or a block is checked only if it is at most this many tokens away, which
# bounds the time and the memory of the check.
_MAX_REACH = 8192
_TAIL_LEN = PREFILL_TOKENS + 3  # A tail of this length ends in a partial tile of rows.
_PREFILL_LEN = MAX_TAIL_TOKENS + 3  # A prefill of this length is too long to be a tail.
_SHORT_CONTEXT = 5  # The number of tokens that the short sequence has before each step.
# merge.metal is checked on this many partitions, which is more than a SIMD group has lanes.
_NUM_PARTITIONS = 35


def check_pages(
    backend: Backend,
    layout: PageFormat,
    block_size: int,
    attn_variants: Collection[AttentionParams],
    page_bytes: int = 0,
    tuning: Tuning = UNTUNED,
) -> float:
    """Check the shaders that write, copy, gather and attend to an attention layer's pages.

    Return the largest relative error. Raise if a shader fails to compile, and raise
    `KernelMismatch` if one disagrees with its twin. `page_bytes` is the padded size of a page in
    the real pool, or 0 for no padding.
    """
    steps, num_blocks = _steps(layout, block_size, sorted(attn_variants), tuning)
    storage = make_storage(backend, num_blocks, tuning)
    pages = storage.pages(0, page_bytes or layout.token_bytes * block_size, layout, block_size)
    cache: Cache[Pages] = Cache(storage, pages)
    twin = twin_pages(layout, block_size, num_blocks)
    errors = [compare_steps(backend, steps, cache, twin, str(layout))]
    errors += [_check_merge(storage, layout, attn_params) for attn_params in attn_variants]
    return max(errors)


def check_prefill(
    backend: Backend,
    layout: PageFormat,
    attn_params: AttentionParams,
    block_size: int,
    page_bytes: int,
    tuning: Tuning,
) -> float:
    """Check a tail and a longer prefill under `tuning`. Return and raise as `check_pages` does."""
    position = min(attn_params.sliding_window, _MAX_REACH) + _SHORT_CONTEXT
    page, query_lens = (block_size, page_bytes), (_TAIL_LEN, _PREFILL_LEN)
    return _check_spans(backend, layout, attn_params, page, tuning, position, query_lens)


def check_gathered_drafts(
    backend: Backend,
    layout: PageFormat,
    attn_params: AttentionParams,
    block_size: int,
    page_bytes: int,
    tuning: Tuning,
) -> float:
    """Check spans with drafts on a context that is long enough for `tuning` to gather it."""
    page, query_lens = (block_size, page_bytes), (MAX_DECODE_TOKENS, MAX_VERIFY_TOKENS)
    position = routes.MIN_GATHERED_KEYS + _SHORT_CONTEXT
    return _check_spans(backend, layout, attn_params, page, tuning, position, query_lens)


def _check_spans(
    backend: Backend,
    layout: PageFormat,
    attn_params: AttentionParams,
    page: tuple[int, int],
    tuning: Tuning,
    position: int,
    query_lens: Collection[int],
) -> float:
    """Check a span of each of `query_lens` at `position`. `page` is a block's size and bytes."""
    block_size, page_bytes = page
    num_blocks = (position + max(query_lens)) // block_size + 1
    block_table, make = np.arange(num_blocks, dtype=np.int32), AttentionSteps(layout, block_size)
    steps = [make.write([make_span(block_table, 0, position)])]
    for query_len in query_lens:
        steps.append(make.attend([make_span(block_table, position, query_len)], attn_params))
    storage = make_storage(backend, num_blocks, tuning)
    cache: Cache[Pages] = Cache(storage, storage.pages(0, page_bytes, layout, block_size))
    twin = twin_pages(layout, block_size, num_blocks)
    return compare_steps(backend, steps, cache, twin, str(layout))


def twin_pages(layout: PageFormat, block_size: int, num_blocks: int) -> Cache[Pages]:
    """Return the twin of a layer's pages. It computes in float32, to add no rounding of its own."""
    storage = make_storage(Backend.PORTABLE, num_blocks)
    pages = storage.pages(0, 0, layout._replace(dtype=mx.float32), block_size)
    assert isinstance(pages, PortablePages)
    # MLX's decode kernels take up to 1,024 threads, which an M1 or M2 can refuse for large heads.
    # The shaders never use those kernels, and must not be blamed for such a failure.
    pages.spells_out_attention = True
    return Cache(storage, pages)


def _steps(
    layout: PageFormat, block_size: int, attn_variants: list[AttentionParams], tuning: Tuning
) -> tuple[list[Step[Pages]], int]:
    """Return steps that launch every variant of every kernel, and how many blocks they use.

    They run a short sequence, whose context is a single partition, and a long one.
    """
    partition_size = keys_per_partition(layout.num_kv_heads)
    windows = [attn_params.sliding_window for attn_params in attn_variants]
    window = max((size for size in windows if size <= _MAX_REACH), default=0)
    # The long sequence's steps lie across this position, which is the first start of a partition
    # at which the window has left some keys behind.
    boundary = ((window + 1) // partition_size + 1) * partition_size
    # Its steps of one token also see a cached key past the first block, even if blocks are large.
    last_position = max(boundary, block_size + 1 if block_size <= _MAX_REACH else 0)

    # Block 0 is left empty and block 1 is for a copy. The others are used in descending order.
    num_short = (_SHORT_CONTEXT + _TAIL_LEN) // block_size + 1
    num_blocks = 2 + num_short + (last_position + _PREFILL_LEN) // block_size + 1
    short, long = np.split(np.arange(num_blocks - 1, 1, -1, dtype=np.int32), [num_short])
    make = AttentionSteps(layout, block_size)
    steps = [
        make.write([make_span(short, 0, _SHORT_CONTEXT), make_span(long, 0, last_position + 1)]),
        make.copy(int(long[0]), 1),
    ]
    long = np.array([1, *long[1:]], np.int32)
    # The keys that are read back lie on both sides of the end of the copied block.
    block_end = min(block_size, last_position)
    read_back = [make_span(short, 1, 2), make_span(long, max(block_end - 2, 0), 3)]
    steps.append(make.gather(read_back))

    for attn_params in attn_variants:
        decode = make_span(short, _SHORT_CONTEXT, 1)
        fuses_write = can_fuse_write(layout, attn_params, tuning)
        for query_len, route in _query_lens(layout, attn_params, tuning):
            # The first token of several sees none of the keys in the last partition.
            spans = [decode, make_span(long, boundary - (query_len > 1), query_len)]
            steps.append(make.attend(spans, attn_params))
            if route is Route.FEW_ROWS:  # Only that route has variants for a single partition.
                spans = [make_span(short, _SHORT_CONTEXT, query_len)]
                steps.append(make.attend(spans, attn_params))
        if fuses_write or last_position > boundary:
            for spans in ([decode, make_span(long, last_position, 1)], [decode]):
                steps.append(make.attend(spans, attn_params, only_decodes=True))
                steps.append(make.gather(spans))
        if attn_params.single_token:
            continue
        # A prefill has no partitions, so it needs a long context only to reach a window's edge.
        position = boundary - 1 if 0 < attn_params.sliding_window <= window else _SHORT_CONTEXT
        spans = [
            make_span(short, _SHORT_CONTEXT, _TAIL_LEN),
            make_span(long, position, _PREFILL_LEN),
        ]
        steps.append(make.attend(spans, attn_params))
    # If the first write or the copy comes late in a replay, these keys are read back instead.
    return [*steps, make.write(read_back)], num_blocks


def _query_lens(
    layout: PageFormat, attn_params: AttentionParams, tuning: Tuning
) -> list[tuple[int, Route]]:
    """Return a query length, with its route, for each tiling that attends in partitions.

    Each is the shortest of several tokens that has its tiling, or 1 if there is no such length.
    """
    choices, table = router(layout, attn_params, tuning), np.zeros(0, np.int32)
    longest = 1 if attn_params.single_token else tuning.max_paged_len
    query_lens: dict[tuple[Route, Tiling], int] = {}
    for query_len in (*range(2, longest + 1), 1):
        route = choices.route(make_span(table, 0, query_len))
        query_lens.setdefault((route, choices.tiling(route, query_len)), query_len)
    return [(query_len, route) for (route, _), query_len in query_lens.items()]


def _check_merge(storage: Storage, layout: PageFormat, attn_params: AttentionParams) -> float:
    """Check merge.metal alone, on more partitions than the steps can afford keys for."""
    assert isinstance(storage, ShaderStorage)
    rng, num_heads = np.random.default_rng(0), attn_params.num_heads
    head_size = layout.head_size if attn_params.latent else layout.head_size_v
    partials = random_array(rng, (_NUM_PARTITIONS, num_heads, 1, head_size), mx.float32)
    # Later partitions weigh more, and the exponential of any of these would overflow.
    lse = random_array(rng, (_NUM_PARTITIONS, num_heads), mx.float32)
    lse += mx.linspace(100, 104, _NUM_PARTITIONS)[:, None]
    merge_table = shader_ints(np.array([0, 1, _NUM_PARTITIONS]))
    launch = merge_launch(layout.dtype, 1, num_heads, head_size)
    results = storage.launcher.off_slab(launch, partials, lse, merge_table)
    expected = (mx.softmax(lse, axis=0)[..., None, None] * partials).sum(0, keepdims=True)
    return require_close(results, [expected], f"merging {_NUM_PARTITIONS} partitions in {layout}")
