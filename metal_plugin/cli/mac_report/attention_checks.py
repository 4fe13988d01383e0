"""The report's checks of what the plugin assumes about attention on the GPU."""

import itertools
import time

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend, selected_backend
from metal_plugin.cli.mac_report.checks import NO_GPU, Outcome, verdict
from metal_plugin.input_batch import Span
from metal_plugin.interception import function_replaced
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.metadata import of_spans
from metal_plugin.kernels.pieces import attend_in_pieces
from metal_plugin.kernels.prefill import mlx_has_fused_prefill
from metal_plugin.kernels.storage import make_storage

_HEAD_SIZES = (16, 32, 48, 64, 72, 80, 96, 112, 128, 160, 192, 256, 512)
_QUERY_LEN, _SEQ_LEN, _WINDOW = 37, 150, 21
_TOLERANCE = 0.03  # This is relative to the largest value, and allows for bfloat16.
# Apple does not publish the GPU's time-out, which is reported to be about five seconds. A piece
# may take half of that, since the next one can share its command buffer.
_MAX_PIECE_SECONDS = 2.5
_BLOCK_SIZE = 64
# The first three kinds of prefill go to MLX's attention, and the others to attend.metal.
_PREFILLS = {
    "heads of 128": (PageFormat(8, 128, 128, mx.bfloat16), AttentionParams(32, 0.1)),
    "heads of 256": (PageFormat(4, 256, 256, mx.bfloat16), AttentionParams(16, 0.1)),
    "heads of 512": (PageFormat(2, 512, 512, mx.bfloat16), AttentionParams(16, 0.1)),
    "soft cap": (PageFormat(8, 128, 128, mx.bfloat16), AttentionParams(32, 0.1, soft_cap=50.0)),
    "latent": (PageFormat(1, 512, 64, mx.bfloat16), AttentionParams(16, 0.1, latent=True)),
}


def check_fused_attention(model: str) -> Outcome:
    """Check that MLX fuses the prefills that the plugin expects it to, and that they are right."""
    return compare_fused_attention() if selected_backend() is Backend.METAL else NO_GPU


def compare_fused_attention() -> Outcome:
    errors: dict[str, float] = {}
    refused: dict[str, str] = {}
    unused = []  # MLX has a fused kernel for these cases, and the plugin does not use it.
    dtypes = (mx.bfloat16, mx.float16, mx.float32)
    for dtype, head_size, window in itertools.product(dtypes, _HEAD_SIZES, (0, _WINDOW)):
        case = f"{str(dtype).rpartition('.')[2]}, heads of {head_size}, window {window}"
        layout = PageFormat(2, head_size, head_size, dtype)
        attn_params = AttentionParams(4, head_size**-0.5, window)
        is_expected = mlx_has_fused_prefill(layout, attn_params)
        try:
            actual, expected = _fused_and_plain(layout, attn_params)
            # MLX refuses a head size as it builds the graph, so the other cases need not run.
            if is_expected:
                errors[case] = float(mx.abs(actual - expected).max() / mx.abs(expected).max())
            else:
                unused.append(case)
        except (ValueError, RuntimeError) as error:
            if is_expected:
                refused[case] = str(error)
    num_wrong = sum(not error <= _TOLERANCE for error in errors.values())
    summary = (
        f"of {len(errors) + len(refused)} cases that should be fused, MLX refuses {len(refused)} "
        f"and gets {num_wrong} wrong; it accepts {len(unused)} others"
    )
    figures = {"errors": errors, "refused": refused, "unused": unused}
    return verdict(not (refused or num_wrong), summary, figures)


def _fused_and_plain(layout: PageFormat, attn_params: AttentionParams) -> tuple[mx.array, mx.array]:
    """Return one lazy prefill from MLX's fused kernel, and the same from plain float32 products."""
    num_heads, window = attn_params.num_heads, attn_params.sliding_window
    head_size = layout.head_size
    queries = mx.random.normal((1, num_heads, _QUERY_LEN, head_size), layout.dtype)
    keys, values = mx.random.normal((2, 1, layout.num_kv_heads, _SEQ_LEN, head_size), layout.dtype)
    fused = mx.fast.scaled_dot_product_attention(
        queries,
        keys,
        values,
        scale=attn_params.scale,
        mask="causal",
        window_size=window or -1,
        force_fused=True,
    )
    keys, values = (
        mx.repeat(array.astype(mx.float32), num_heads // layout.num_kv_heads, axis=1)
        for array in (keys, values)
    )
    distances = mx.arange(_SEQ_LEN - _QUERY_LEN, _SEQ_LEN)[:, None] - mx.arange(_SEQ_LEN)
    is_visible = (distances >= 0) & (distances < (window or _SEQ_LEN))
    scores = attn_params.scale * queries.astype(mx.float32) @ keys.swapaxes(2, 3)
    return fused, mx.softmax(mx.where(is_visible, scores, -mx.inf), axis=-1) @ values


def check_attention_pieces(model: str) -> Outcome:
    """Time the largest pieces of a long prefill's attention, against the GPU's time-out."""
    if selected_backend() is not Backend.METAL:
        return NO_GPU
    return time_pieces(Backend.METAL, query_len=2048, seq_len=32768)


def time_pieces(backend: Backend, query_len: int, seq_len: int) -> Outcome:
    seconds = {
        name: _piece_seconds(backend, *prefill, query_len, seq_len)
        for name, prefill in _PREFILLS.items()
    }
    longest = max(map(max, seconds.values()))
    summary = f"the longest takes {longest:.2f} s, and {_MAX_PIECE_SECONDS} s is taken to be safe"
    return verdict(longest <= _MAX_PIECE_SECONDS, summary, {"seconds": seconds})


def _piece_seconds(
    backend: Backend, layout: PageFormat, attn_params: AttentionParams, query_len: int, seq_len: int
) -> list[float]:
    """Return the time of each piece of a step that adds a sequence's last `query_len` tokens."""
    num_blocks = -(-seq_len // _BLOCK_SIZE)
    storage = make_storage(backend, num_blocks)
    pages = storage.pages(0, layout.token_bytes * _BLOCK_SIZE, layout, _BLOCK_SIZE)
    seconds: list[float] = []

    def run_timed(*arrays: mx.array) -> None:
        started = time.perf_counter()
        mx.eval(arrays)
        seconds.append(time.perf_counter() - started)

    # A latent layer's queries come in float32, and end with their rotary part.
    query_size = layout.head_size + attn_params.latent * layout.head_size_v
    dtype = mx.float32 if attn_params.latent else layout.dtype
    mx.eval(queries := mx.random.normal((query_len, attn_params.num_heads, 1, query_size), dtype))
    span = Span(seq_len - query_len, query_len, [np.arange(num_blocks, dtype=np.int32)], 0)
    for _ in range(2):  # The first pass compiles the kernels.
        seconds.clear()
        with function_replaced(mx, "async_eval", run_timed):  # Each piece is submitted by itself.
            attn_metadata = of_spans([span], _BLOCK_SIZE)
            run_timed(attend_in_pieces(pages, queries, attn_metadata, attn_params, None))
    return seconds
