"""Random paged contexts, and attention over them in NumPy."""

from unittest import mock

import mlx.core as mx
import numpy as np

from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.kernels.emulator.kernel import EmulatedKernel, Meter
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.storage import make_storage

TOLERANCE = {mx.float32: 2e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}


def build_attn_metadata(spans, block_size):
    rows = sum(span.query_len for span in spans)
    return AttentionMetadata(
        InputBatch.pack(spans, mx.zeros(rows, mx.int32), [0] * len(spans)), 0, block_size
    )


def numpy_of(array):
    return np.array(array.astype(mx.float32)).astype(np.float64)


def attention(queries, keys, values, position, attn_params, sinks):
    """queries [tokens, heads, size] from `position` on; keys and values [context, heads, size]."""
    if attn_params.latent:
        keys, values = np.concatenate([keys, values], -1), keys
    keys, values = (np.repeat(x, attn_params.num_heads // x.shape[1], 1) for x in (keys, values))
    scores = queries.swapaxes(0, 1) @ keys.transpose(1, 2, 0) * attn_params.scale
    if attn_params.soft_cap:
        scores = attn_params.soft_cap * np.tanh(scores / attn_params.soft_cap)
    distance = position + np.arange(len(queries))[:, None] - np.arange(len(keys))
    shares = np.exp(scores) * (
        (distance >= 0) & (distance < (attn_params.sliding_window or np.inf))
    )
    total = shares.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return (shares / total @ values.swapaxes(0, 1)).swapaxes(0, 1)


def quantized(x, bits, group):
    """To the nearest of evenly spaced levels, whose start and step are 16-bit floats."""
    groups = numpy_of(x).astype(np.float32).reshape(-1, group)
    bias = groups.min(-1, keepdims=True).astype(np.float16).astype(np.float32)
    scale = np.maximum((groups.max(-1, keepdims=True) - bias) / (2**bits - 1), 2.0**-14)
    scale = scale.astype(np.float16).astype(np.float32)
    levels = np.clip(np.rint((groups - bias) / scale), 0, 2**bits - 1)
    return mx.array((levels * scale + bias).reshape(x.shape)).astype(x.dtype)


class Contexts:
    """Sequences in shuffled blocks, in a pool whose every other slot holds NaN."""

    def __init__(self, backend, layout, block_size, runs, seed):
        self.layout, self.block_size = layout, block_size
        self.rng = np.random.default_rng(seed)
        runs = sorted(runs, key=lambda run: run[1])
        counts = [-(-(position + length) // block_size) for position, length in runs]
        num_blocks = sum(counts) + 2
        self.storage = make_storage(backend, num_blocks)
        self.pages = self.storage.pages(0, layout.token_bytes * block_size, layout, block_size)
        everything = Span(0, num_blocks * block_size, [np.arange(num_blocks, dtype=np.int32)], 0)
        self._write(everything, *(x * np.nan for x in self._draw_pair(everything.query_len)))

        blocks = 1 + self.rng.permutation(num_blocks - 1).astype(np.int32)
        block_tables = np.split(blocks, np.cumsum(counts))
        self.spans = [
            Span(*run, [table], 0) for run, table in zip(runs, block_tables, strict=False)
        ]
        self.history = [self._draw_pair(position + length) for position, length in runs]
        for span, (keys, values) in zip(self.spans, self.history, strict=True):
            if span.num_computed_tokens:
                past = span._replace(num_computed_tokens=0, query_len=span.num_computed_tokens)
                self._write(
                    past, keys[: span.num_computed_tokens], values[: span.num_computed_tokens]
                )
        self.attn_metadata = build_attn_metadata(self.spans, block_size)
        new = [
            mx.concatenate(
                [
                    pair[i][s.num_computed_tokens :]
                    for s, pair in zip(self.spans, self.history, strict=True)
                ]
            )
            for i in range(2)
        ]
        self.pages.write(*new, self.attn_metadata, None)
        if layout.bits:
            self.history = [
                [
                    quantized(x, layout.bits, size)
                    for x, size in zip(pair, layout.groups, strict=True)
                ]
                for pair in self.history
            ]

    def draw(self, *shape):
        return mx.array(self.rng.standard_normal(shape, np.float32)).astype(self.layout.dtype)

    def attention_error(self, attn_params):
        # vLLM frees the blocks behind a window. Block 0 holds NaN.
        for span in self.spans:
            span.block_tables[0][
                : attn_params.first_visible(span.num_computed_tokens) // self.block_size
            ] = 0
        attn_metadata = build_attn_metadata(self.spans, self.block_size)
        size = self.layout.head_size + attn_params.latent * self.layout.head_size_v
        queries = self.draw(len(attn_metadata.batch.positions_np), attn_params.num_heads, 1, size)
        sinks = self.draw(attn_params.num_heads) if attn_params.has_sinks else None
        actual = numpy_of(self.pages.attend(queries, attn_metadata, attn_params, sinks))[:, :, 0]
        expected = np.concatenate(
            [
                attention(
                    *(numpy_of(x)[:, :, 0] for x in (queries[row : row + span.query_len], *pair)),
                    span.num_computed_tokens,
                    attn_params,
                    None if sinks is None else numpy_of(sinks),
                )
                for span, pair, row in zip(
                    self.spans,
                    self.history,
                    attn_metadata.batch.query_start_loc.tolist(),
                    strict=False,
                )
            ]
        )
        return np.abs(actual - expected).max() / np.abs(expected).max()

    def bytes_loaded(self, attn_params):
        """What attention reads from the pool, on the emulator."""
        memory = np.asarray(self.storage.slabs[0].memory)
        meter = Meter(memory.ctypes.data, memory.ctypes.data + memory.nbytes)
        with mock.patch.object(EmulatedKernel, "meter", meter):
            assert self.attention_error(attn_params) <= TOLERANCE[self.layout.dtype]
        return meter.bytes

    def _draw_pair(self, length):
        sizes = (self.layout.head_size, self.layout.head_size_v)
        return [self.draw(length, self.layout.num_kv_heads, 1, size) for size in sizes]

    def _write(self, span, keys, values):
        self.pages.write(keys, values, build_attn_metadata([span], self.block_size), 0)
