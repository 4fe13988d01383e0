"""Our decode kernel beside MLX's attention on contiguous keys, and the memory's bandwidth."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.bench.figures import spread
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.attention import shaders_attend
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.storage import make_storage

Launch = Callable[[mx.array], mx.array]


def time_attention(
    backend: Backend,
    layers: Sequence[Layer],
    block_size: int,
    rounds: int,
    contexts: Sequence[int] = (1024, 8192, 32768),
    footprint: int = 2**29,  # bytes that an evaluation reads: several times any chip's caches
) -> dict[str, Any]:
    plain = [
        x for x in layers if isinstance(x, AttentionLayer) and x.attn_variants and not x.latent
    ]
    plain = [layer for layer in plain if shaders_attend(layer.layout)]
    if not plain:
        return {"skipped": "the model has no attention that both kernels take"}
    layer = min(plain, key=lambda layer: layer.sliding_window)
    layout, attn_params = (
        layer.layout._replace(bits=0),
        AttentionParams(*min(layer.attn_variants)[:2]),
    )
    bandwidth, rows = _bandwidth(footprint, rounds), []
    for context in contexts:
        size = context * layout.token_bytes
        count = -(-footprint // size)
        chains = _chains(backend, layout, attn_params, block_size, context, count)
        queries = mx.random.normal((1, attn_params.num_heads, 1, layout.head_size), layout.dtype)
        ours, theirs = (chain[-1](queries).astype(mx.float32) for chain in chains.values())
        row = {"context": context, "launches": count}
        row["error"] = (mx.abs(ours - theirs).max() / mx.abs(theirs).max()).item()
        times: dict[str, list[float]] = {name: [] for name in chains}
        for index in range(1 + rounds):
            for name in sorted(chains, reverse=index % 2 == 1):
                times[name].append(_seconds(_chained(chains[name], queries)) / count)
        del chains
        figures = {
            name: {"us": spread(1e6 * t for t in kept), "gb_per_s": size / median(kept) / 1e9}
            for name, (_, *kept) in times.items()
        }
        rows.append(row | figures)
    heads = f"{attn_params.num_heads} heads over {layout.num_kv_heads} of {layout.head_size}"
    shape = f"{heads}, {str(layout.dtype).rpartition('.')[-1]}"
    return {"shape": shape, "bandwidth_gb_per_s": bandwidth / 1e9, "contexts": rows}


def _chains(
    backend: Backend,
    layout: PageFormat,
    attn_params: AttentionParams,
    block: int,
    context: int,
    count: int,
) -> dict[str, list[Launch]]:
    """For each kernel, a launch on each of `count` sequences. Ours lie in shuffled blocks."""
    num_blocks = count * -(-context // block)
    storage = make_storage(backend, 1 + num_blocks)
    pages = storage.pages(0, layout.token_bytes * block, layout, block)
    attend = mx.fast.scaled_dot_product_attention

    def attn_metadata(position: int, table: np.ndarray) -> AttentionMetadata:
        span = Span(position, context - position, [table], 0)
        return AttentionMetadata(
            InputBatch.pack([span], mx.zeros(span.query_len, mx.int32), [0]), 0, block
        )

    def paged(last: AttentionMetadata, queries: mx.array) -> mx.array:
        return pages.attend(queries, last, attn_params, None)

    chains: dict[str, list[Launch]] = {"paged": [], "contiguous": []}
    blocks = 1 + np.random.default_rng(0).permutation(num_blocks).astype(np.int32)
    for table in blocks.reshape(count, -1):
        keys, values = (
            mx.random.normal((1, layout.num_kv_heads, context, size), layout.dtype)
            for size in (layout.head_size, layout.head_size_v)
        )
        pages.write(keys.swapaxes(0, 2), values.swapaxes(0, 2), attn_metadata(0, table), 0)
        mx.eval(storage.submit(keys, values))
        chains["paged"].append(partial(paged, attn_metadata(context - 1, table)))
        chains["contiguous"].append(partial(attend, k=keys, v=values, scale=attn_params.scale))
    return chains


def _chained(launches: Sequence[Launch], queries: mx.array) -> mx.array:
    """Each launch waits for the last, as a model's layers do."""
    for launch in launches:
        output = launch(queries)
        queries = output if output.shape == queries.shape else queries + output[..., :1]
    return queries


def _bandwidth(footprint: int, rounds: int) -> float:
    """Bytes a second, in the fastest of several streaming reads."""
    matrix, passes = mx.random.uniform(shape=(-(-footprint // 2**14), 2**12)), 4
    mx.eval(matrix)
    reads = [matrix.sum, lambda: matrix @ matrix[0]] * (1 + rounds)
    return passes * matrix.nbytes / min(_seconds([read() for _ in range(passes)]) for read in reads)


def _seconds(graph: mx.array | list[mx.array]) -> float:
    mx.synchronize()
    started = time.perf_counter()
    mx.eval(graph)
    return time.perf_counter() - started
