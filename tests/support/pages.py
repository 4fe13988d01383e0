"""Fills a paged KV cache with random sequences, and computes reference attention in NumPy."""

from unittest import mock

import mlx.core as mx
import numpy as np

from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.emulator.kernel import EmulatedKernel, Meter
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.storage import make_storage
from metal_plugin.kernels.tuning import UNTUNED

TOLERANCE = {mx.float32: 2e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}


def build_attn_metadata(spans, block_size):
    """Return the attention metadata of a step that has these spans and one KV cache group."""
    num_tokens = sum(span.query_len for span in spans)
    batch = InputBatch.pack(spans, mx.zeros(num_tokens, mx.int32), [0] * len(spans))
    return AttentionMetadata(batch, 0, block_size)


def numpy_of(array):
    return np.array(array.astype(mx.float32)).astype(np.float64)


def attention(queries, keys, values, position, attn_params, sinks):
    """Return the reference attention output of one sequence, as [query_len, num_heads, size].

    `queries` is [query_len, num_heads, size], and its first token is at `position`. `keys` and
    `values` are the whole sequence's, each [seq_len, num_kv_heads, size].
    """
    if attn_params.latent:
        keys, values = np.concatenate([keys, values], -1), keys
    keys, values = (np.repeat(x, attn_params.num_heads // x.shape[1], 1) for x in (keys, values))
    scores = queries.swapaxes(0, 1) @ keys.transpose(1, 2, 0) * attn_params.scale
    if attn_params.soft_cap:
        scores = attn_params.soft_cap * np.tanh(scores / attn_params.soft_cap)
    distance = position + np.arange(len(queries))[:, None] - np.arange(len(keys))
    exp_scores = np.exp(scores) * (
        (distance >= 0) & (distance < (attn_params.sliding_window or np.inf))
    )
    total = exp_scores.sum(-1, keepdims=True) + (
        0 if sinks is None else np.exp(sinks)[:, None, None]
    )
    return (exp_scores / total @ values.swapaxes(0, 1)).swapaxes(0, 1)


def quantized(x, bits, group):
    """Return `x` after quantizing and dequantizing it in groups of `group` elements.

    Each element goes to the nearest of its group's evenly spaced levels, whose start (the bias)
    and spacing (the scale) are float16.
    """
    groups = numpy_of(x).astype(np.float32).reshape(-1, group)
    bias = groups.min(-1, keepdims=True).astype(np.float16).astype(np.float32)
    scale = np.maximum((groups.max(-1, keepdims=True) - bias) / (2**bits - 1), 2.0**-14)
    scale = scale.astype(np.float16).astype(np.float32)
    levels = np.clip(np.rint((groups - bias) / scale), 0, 2**bits - 1)
    return mx.array((levels * scale + bias).reshape(x.shape)).astype(x.dtype)


class Contexts:
    """One layer's pages, holding random sequences in shuffled blocks and NaN in all unused slots.

    `extents` has the (num_computed_tokens, query_len) of each sequence in the step under test,
    whose keys and values are already written. `history` has each sequence's keys and values as
    the cache should return them.
    """

    def __init__(self, backend, layout, block_size, extents, seed, tuning=UNTUNED):
        self.layout, self.block_size = layout, block_size
        self.rng = np.random.default_rng(seed)
        extents = sorted(extents, key=lambda extent: extent[1])
        blocks_per_seq = [
            -(-(position + query_len) // block_size) for position, query_len in extents
        ]
        num_blocks = sum(blocks_per_seq) + 2
        self.storage = make_storage(backend, num_blocks, tuning)
        self.pages = self.storage.pages(0, layout.token_bytes * block_size, layout, block_size)
        everything = Span(0, num_blocks * block_size, [np.arange(num_blocks, dtype=np.int32)], 0)
        self._write(everything, *(x * np.nan for x in self._draw_kv(everything.query_len)))

        block_ids = 1 + self.rng.permutation(num_blocks - 1).astype(np.int32)
        block_tables = np.split(block_ids, np.cumsum(blocks_per_seq))
        self.spans = [
            Span(*extent, [block_table], 0)
            for extent, block_table in zip(extents, block_tables, strict=False)
        ]
        self.history = [self._draw_kv(position + query_len) for position, query_len in extents]
        for span, (keys, values) in zip(self.spans, self.history, strict=True):
            if num_computed := span.num_computed_tokens:
                past = span._replace(num_computed_tokens=0, query_len=num_computed)
                self._write(past, keys[:num_computed], values[:num_computed])
        self.attn_metadata = build_attn_metadata(self.spans, block_size)
        new_kv = [
            (keys[span.num_computed_tokens :], values[span.num_computed_tokens :])
            for span, (keys, values) in zip(self.spans, self.history, strict=True)
        ]
        new_keys, new_values = (mx.concatenate(list(part)) for part in zip(*new_kv, strict=True))
        self.pages.write(new_keys, new_values, self.attn_metadata, None)
        if layout.bits:
            self.history = [
                [
                    quantized(x, layout.bits, size)
                    for x, size in zip(kv, layout.quant_group_sizes, strict=True)
                ]
                for kv in self.history
            ]

    def draw(self, *shape):
        return mx.array(self.rng.standard_normal(shape, np.float32)).astype(self.layout.dtype)

    def attention_error(self, attn_params):
        """Return the largest error of attention on random queries, relative to the reference."""
        # vLLM replaces the blocks behind a sliding window with block 0, which here holds NaN.
        for span in self.spans:
            num_freed = attn_params.first_visible(span.num_computed_tokens) // self.block_size
            span.block_tables[0][:num_freed] = 0
        attn_metadata = build_attn_metadata(self.spans, self.block_size)
        size = self.layout.head_size + attn_params.latent * self.layout.head_size_v
        queries = self.draw(len(attn_metadata.batch.positions_np), attn_params.num_heads, 1, size)
        sinks = self.draw(attn_params.num_heads) if attn_params.has_sinks else None
        actual = numpy_of(self.pages.attend(queries, attn_metadata, attn_params, sinks))[:, :, 0]
        expected = np.concatenate(
            [
                attention(
                    *(numpy_of(x)[:, :, 0] for x in (queries[row : row + span.query_len], *kv)),
                    span.num_computed_tokens,
                    attn_params,
                    None if sinks is None else numpy_of(sinks),
                )
                for span, kv, row in zip(
                    self.spans,
                    self.history,
                    attn_metadata.batch.query_start_loc.tolist(),
                    strict=False,
                )
            ]
        )
        return np.abs(actual - expected).max() / np.abs(expected).max()

    def bytes_loaded(self, attn_params):
        """Return how many bytes attention loads from the pool, which only the emulator counts."""
        memory = np.asarray(self.storage.slabs[0].memory)
        meter = Meter(memory.ctypes.data, memory.ctypes.data + memory.nbytes)
        with mock.patch.object(EmulatedKernel, "meter", meter):
            assert self.attention_error(attn_params) <= TOLERANCE[self.layout.dtype]
        return meter.bytes

    def _draw_kv(self, num_tokens):
        sizes = (self.layout.head_size, self.layout.head_size_v)
        return [self.draw(num_tokens, self.layout.num_kv_heads, 1, size) for size in sizes]

    def _write(self, span, keys, values):
        self.pages.write(keys, values, build_attn_metadata([span], self.block_size), 0)
