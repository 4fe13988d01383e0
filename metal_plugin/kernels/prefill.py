"""Runs MLX's own attention on a prefill whose context has been copied out of the pages.

macOS kills a process whose command buffer runs too long, and MLX's unfused attention holds a score
for every pair of a query and a key. So a large prefill is cut into pieces of some heads and some
tokens. They all read views of the one copy, and at most two of them are in flight.
"""

import functools
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx

from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS
from metal_plugin.kernels.tuning import Tuning

# The most multiplications in a piece, which take about 0.25 seconds on the slowest Apple GPU.
MAX_MULTIPLIES = 2**38
# The most scores in a piece, over all heads, wherever MLX materializes them.
MAX_SCORES = 2**24
# On a GPU, an unfused piece may exceed MAX_SCORES to have this many query rows, each of which is
# one token in one head. With fewer, its matrix products would leave most of the GPU idle.
_UNFUSED_QUERY_ROWS = 1024
# An unfused piece has at most this many tokens. MLX scores all of a piece's keys before it masks
# them, so a longer piece would waste more work on keys that lie ahead or outside a window.
_UNFUSED_TOKENS = 256
# Each of the two unfused pieces in flight holds its scores, and a mask or a copy with the sinks.
_SCORE_COPIES = 4
_TILE = 64  # MLX's kernels take the tokens in tiles of up to this many.


class ScoreBytes(NamedTuple):
    """The memory that a prefill takes on a GPU, beside the copy of its context."""

    fixed: int = 0
    per_token: int = 0  # This is for each token of the context.


def mlx_has_fused_prefill(layout: PageFormat, attn_params: AttentionParams) -> bool:
    """Return whether MLX has a fused Metal kernel for the prefill of this kind of attention."""
    head_size = layout.head_size
    if attn_params.soft_cap or attn_params.latent or head_size != layout.head_size_v:
        return False
    if head_size <= 128:
        return head_size in (64, 72, 80, 96, 128)
    # In float32, MLX's tiles for the largest heads would not fit in threadgroup memory.
    return layout.dtype.size == 2 and (
        head_size in (192, 256) or (head_size == 512 and mlx_fuses_heads_of_512())
    )


@functools.cache
def mlx_fuses_heads_of_512() -> bool:
    """Ask MLX, which has that kernel only for the chips with tensor units. Nothing is evaluated."""
    x = mx.zeros((1, 1, _TILE, 512), mx.bfloat16)
    try:
        mx.fast.scaled_dot_product_attention(x, x, x, scale=1.0, mask="causal", force_fused=True)
    except ValueError:
        return False
    return mx.metal.is_available()


def is_fused(layout: PageFormat, attn_params: AttentionParams, tuning: Tuning) -> bool:
    """Return whether a GPU runs this prefill on MLX's fused kernel, which holds no scores."""
    is_wanted = layout.head_size not in tuning.unfused_head_sizes
    return is_wanted and mlx_has_fused_prefill(layout, attn_params)


def gpu_score_bytes(
    layout: PageFormat, attn_params: AttentionParams, tuning: Tuning, max_model_len: int
) -> ScoreBytes:
    """Return the memory that `attend_contiguous` needs for scores on a GPU."""
    if attn_params.soft_cap:
        return ScoreBytes()
    score_size = _SCORE_COPIES * layout.dtype.size
    if is_fused(layout, attn_params, tuning):
        # The fused kernel takes no span as short as a decode, so MLX may hold that one's scores.
        num_rows = tuning.gathers_drafts * MAX_DECODE_TOKENS * attn_params.num_heads
        return ScoreBytes(0, score_size * num_rows)
    num_keys = min(max_model_len, attn_params.sliding_window or max_model_len)
    fixed = score_size * min(MAX_SCORES, attn_params.num_heads * max_model_len**2)
    grows = num_keys * _UNFUSED_QUERY_ROWS > MAX_SCORES
    return ScoreBytes(fixed, grows * score_size * _UNFUSED_QUERY_ROWS)


def attend_contiguous(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    attn_params: AttentionParams,
    sinks: mx.array | None,
    tuning: Tuning,
) -> mx.array:
    """Return the causal attention of a span whose own keys are the last of `keys`.

    The arrays are [1, heads, tokens, head_size]. A span that fits in one piece stays lazy.
    Otherwise this waits for all pieces but the last.
    """
    (_, num_heads, query_len, _), (_, num_kv_heads, num_keys, head_size) = queries.shape, keys.shape
    layout = PageFormat(num_kv_heads, head_size, values.shape[-1], keys.dtype)
    fused = query_len > MAX_DECODE_TOKENS and mx.default_device() == mx.gpu
    fused = fused and is_fused(layout, attn_params, tuning)
    group, offset = num_heads // num_kv_heads, num_keys - query_len

    def attend(kv_heads: slice, start: int, stop: int) -> mx.array:
        heads = slice(kv_heads.start * group, kv_heads.stop * group)
        seen = slice(attn_params.first_visible(offset + start), offset + stop)
        return mx.fast.scaled_dot_product_attention(
            queries[:, heads, start:stop],
            keys[:, kv_heads, seen],
            values[:, kv_heads, seen],
            scale=attn_params.scale,
            mask="causal",
            window_size=attn_params.sliding_window or -1,
            sinks=None if sinks is None else sinks[heads],
            # For heads over 128, MLX could otherwise choose a path that materializes all scores.
            force_fused=fused and head_size > 128,
        )

    heads_per_piece, piece_len = _piece_shape(
        layout, group, query_len, num_keys, attn_params.sliding_window, fused, tuning
    )
    if heads_per_piece == num_kv_heads and piece_len == query_len:
        return attend(slice(0, num_kv_heads), 0, query_len)
    edges = [*range(0, query_len, piece_len), query_len]
    if fused and edges[-1] - edges[-2] <= MAX_DECODE_TOKENS:  # The kernel needs more than that.
        del edges[-2]
    by_heads, previous = [], list[mx.array]()
    for first in range(0, num_kv_heads, heads_per_piece):
        by_tokens = []
        for start, stop in pairwise(edges):
            by_tokens.append(attend(slice(first, first + heads_per_piece), start, stop))
            # Submit this piece and then wait for the previous one, so that the GPU is never idle.
            mx.async_eval(by_tokens[-1])
            mx.eval(previous)
            previous = by_tokens[-1:]
        by_heads.append(mx.concatenate(by_tokens, axis=2))
    return mx.concatenate(by_heads, axis=1)


def _piece_shape(
    layout: PageFormat,
    group: int,
    query_len: int,
    num_keys: int,
    sliding_window: int,
    fused: bool,
    tuning: Tuning,
) -> tuple[int, int]:
    """Return the number of KV heads and the number of tokens in a piece.

    Heads are given up before tokens, since pieces of different heads read different keys.
    """
    max_scores = MAX_MULTIPLIES // (layout.head_size + layout.head_size_v)
    if fused:
        max_scores *= tuning.piece_scale
    else:
        on_gpu = mx.default_device() == mx.gpu
        max_scores = min(max_scores, max(MAX_SCORES, on_gpu * _UNFUSED_QUERY_ROWS * num_keys))
    if layout.num_kv_heads * group * query_len * num_keys <= max_scores:
        return layout.num_kv_heads, query_len
    piece_len = query_len if fused else min(query_len, _UNFUSED_TOKENS)
    if sliding_window:
        num_keys = min(num_keys, sliding_window + piece_len)
    max_tokens = max_scores // (group * num_keys)  # This is for a piece of one KV head.
    if max_tokens >= piece_len:
        return min(layout.num_kv_heads, max_tokens // piece_len), piece_len
    whole_tiles = max_tokens // _TILE * _TILE
    return 1, whole_tiles or max(max_tokens, MAX_DECODE_TOKENS + 1 if fused else 1)
