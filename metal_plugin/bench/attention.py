"""Times our paged decode kernel against MLX's attention on contiguous keys and values.

Decode attention is bound by memory, so the memory's bandwidth is measured for comparison.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.bench.figures import spread
from metal_plugin.bench.results import ContextTiming, KernelResult, KernelTiming, Skipped
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.attention import shaders_support
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.storage import make_storage

Launch = Callable[[mx.array], mx.array]  # It attends to one sequence with the given queries.


def time_attention(
    backend: Backend,
    layers: Sequence[Layer],
    block_size: int,
    rounds: int,
    contexts: Sequence[int] = (1024, 8192, 32768),
    footprint: int = 2**29,
) -> KernelResult | Skipped:
    """Time both kernels at each context length, with the shape of one of the model's layers.

    Each timed evaluation attends to enough different sequences to read `footprint` bytes. The
    default is several times the size of any chip's caches, so that the reads go to memory.
    """
    candidates = [
        layer
        for layer in layers
        if isinstance(layer, AttentionLayer)
        and layer.attn_variants
        and not layer.latent
        and shaders_support(layer.layout)
    ]
    if not candidates:
        return {"skipped": "the model has no attention that both kernels take"}
    # A layer with full attention is preferred, and its `sliding_window` is 0.
    layer = min(candidates, key=lambda layer: layer.sliding_window)
    layout = layer.layout._replace(bits=0)
    attn_params = AttentionParams(*min(layer.attn_variants)[:2])
    bandwidth = _measure_bandwidth(footprint, rounds)
    timings: list[ContextTiming] = []
    for context in contexts:
        kv_bytes = context * layout.token_bytes
        num_seqs = -(-footprint // kv_bytes)
        launches = _make_launches(backend, layout, attn_params, block_size, context, num_seqs)
        queries = mx.random.normal((1, attn_params.num_heads, 1, layout.head_size), layout.dtype)
        output = launches["paged"][-1](queries).astype(mx.float32)
        expected = launches["contiguous"][-1](queries).astype(mx.float32)
        error = float(mx.abs(output - expected).max() / mx.abs(expected).max())
        seconds: dict[str, list[float]] = {name: [] for name in launches}
        for index in range(1 + rounds):
            # The kernels take turns at going first, so that neither gains from the order.
            for name in sorted(launches, reverse=index % 2 == 1):
                seconds[name].append(_time_eval(_chain(launches[name], queries)) / num_seqs)
        del launches  # This frees the keys and values before the next context's are made.
        timings.append(
            {
                "context": context,
                "launches": num_seqs,
                "error": error,
                "paged": _kernel_timing(seconds["paged"], kv_bytes),
                "contiguous": _kernel_timing(seconds["contiguous"], kv_bytes),
            }
        )
    heads = f"{attn_params.num_heads} heads over {layout.num_kv_heads} of {layout.head_size}"
    shape = f"{heads}, {str(layout.dtype).rpartition('.')[-1]}"
    return {"shape": shape, "bandwidth_gb_per_s": bandwidth / 1e9, "contexts": timings}


def _kernel_timing(seconds: Sequence[float], kv_bytes: int) -> KernelTiming:
    """Summarize a launch's time in each round. The first round is a warm-up, and is left out."""
    timed = seconds[1:]
    return {
        "us": spread(1e6 * value for value in timed),
        "gb_per_s": kv_bytes / median(timed) / 1e9,
    }


def _make_launches(
    backend: Backend,
    layout: PageFormat,
    attn_params: AttentionParams,
    block_size: int,
    context: int,
    num_seqs: int,
) -> dict[str, list[Launch]]:
    """Return, for each of the two kernels, one decode launch on each of `num_seqs` sequences.

    Both kernels get the same random keys and values. The paged kernel's lie in shuffled blocks.
    """
    num_blocks = num_seqs * -(-context // block_size)
    storage = make_storage(backend, 1 + num_blocks)
    pages = storage.pages(0, layout.token_bytes * block_size, layout, block_size)
    attend = mx.fast.scaled_dot_product_attention

    def metadata_from(position: int, block_table: np.ndarray) -> AttentionMetadata:
        """Describe a step that computes one sequence from `position` to the end of its context."""
        span = Span(position, context - position, [block_table], 0)
        return AttentionMetadata(
            InputBatch.pack([span], mx.zeros(span.query_len, mx.int32), [0]), 0, block_size
        )

    def paged(attn_metadata: AttentionMetadata, queries: mx.array) -> mx.array:
        return pages.attend(queries, attn_metadata, attn_params, None)

    launches: dict[str, list[Launch]] = {"paged": [], "contiguous": []}
    block_ids = 1 + np.random.default_rng(0).permutation(num_blocks).astype(np.int32)
    for block_table in block_ids.reshape(num_seqs, -1):
        keys, values = (
            mx.random.normal((1, layout.num_kv_heads, context, head_size), layout.dtype)
            for head_size in (layout.head_size, layout.head_size_v)
        )
        pages.write(keys.swapaxes(0, 2), values.swapaxes(0, 2), metadata_from(0, block_table), 0)
        mx.eval(storage.submit(keys, values))
        launches["paged"].append(partial(paged, metadata_from(context - 1, block_table)))
        launches["contiguous"].append(partial(attend, k=keys, v=values, scale=attn_params.scale))
    return launches


def _chain(launches: Sequence[Launch], queries: mx.array) -> mx.array:
    """Feed each launch's output to the next, so that they run in turn as a model's layers do."""
    for launch in launches:
        output = launch(queries)
        queries = output if output.shape == queries.shape else queries + output[..., :1]
    return queries


def _measure_bandwidth(footprint: int, rounds: int) -> float:
    """Return the bytes per second of the fastest of several reads of a `footprint`-byte matrix."""
    matrix, num_passes = mx.random.uniform(shape=(-(-footprint // 2**14), 2**12)), 4
    mx.eval(matrix)
    reads = [matrix.sum, lambda: matrix @ matrix[0]] * (1 + rounds)
    fastest = min(_time_eval([read() for _ in range(num_passes)]) for read in reads)
    return num_passes * matrix.nbytes / fastest


def _time_eval(graph: mx.array | list[mx.array]) -> float:
    """Return the seconds that evaluating `graph` takes, starting with an idle device."""
    mx.synchronize()
    started = time.perf_counter()
    mx.eval(graph)
    return time.perf_counter() - started
