"""The cheaper form of a long prefill in multi-head latent attention (MLA).

On a packed step, mlx-lm's MLA models take the form that suits a decode: `embed_q` takes each query
into the latent space, and `unembed_out` takes the result back. That spares them expanding the
context, but triples the work for each pair of a query and a key. So for a long span we apply the
same two matrices to the context instead, and attend with the queries as they were.
"""

import copy
from dataclasses import dataclass, field
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from metal_plugin.forward_context import get_feature_input, get_forward_context
from metal_plugin.interception import ModuleCall, Order, call_beneath, intercept
from metal_plugin.kernels.interface import AttentionParams, NewKV, PageFormat, Pages
from metal_plugin.kernels.jobs import count_spans
from metal_plugin.kernels.metadata import AttentionMetadata
from metal_plugin.kernels.pieces import attend_in_pieces
from metal_plugin.kernels.prefill import ScoreBytes, attend_contiguous

# The context is expanded for this many heads at a time, or for more if their keys are fewer than
# the second number in all.
_MIN_HEADS, _MAX_KEYS = 4, 2**15


@dataclass
class LatentQueries:
    """The forward context's record of an MLA layer that is about to attend."""

    embed_q: nn.Module
    unembed_out: nn.Module
    plain: mx.array  # The queries before `embed_q`, without their rotary part.
    embedded: mx.array  # What `embed_q` has made of them.
    # What attention returned, and the finished outputs of the last rows, for which that has zeros.
    attended: mx.array | None = None
    expanded: list[mx.array] = field(default_factory=list)


def enable_expansion(attention: nn.Module) -> bool:
    """Let an attention module expand its context. Return False if it is not mlx-lm's MLA."""
    if not ("embed_q" in attention and "unembed_out" in attention):
        return False
    # The copies share the weights, and spare each interceptor a reference to its own module.
    matrices = [copy.copy(attention[name]) for name in ("embed_q", "unembed_out")]
    intercept(attention.embed_q, partial(_note_queries, *matrices), Order.FUSION)
    intercept(attention.unembed_out, _add_expanded, Order.FUSION)
    return True


def expansion_bytes(layout: PageFormat, num_heads: int, max_model_len: int) -> ScoreBytes:
    """Return the memory for the expanded contexts of the two groups of heads in flight."""
    # A head's key, that key joined to its rotary part, and its value take at most this much.
    head_bytes = 3 * layout.head_size // 2 * layout.dtype.size
    fixed = 2 * head_bytes * min(_MAX_KEYS, num_heads * max_model_len)
    return ScoreBytes(fixed, 2 * head_bytes * _MIN_HEADS)


def attend_expanded(
    record: LatentQueries,
    queries: mx.array,
    scale: float,
    pages: Pages,
    attn_metadata: AttentionMetadata,
    attn_params: AttentionParams,
    new_kv: NewKV | None,
) -> mx.array:
    """Attend in the latent space for the step's short spans, and in `record` for its long ones.

    `queries` are the scaled queries of the latent form, each followed by its rotary part.
    """
    batch, min_len = attn_metadata.batch, pages.tuning.min_expanded_len
    if new_kv:
        pages.write(*new_kv, attn_metadata, None)
    num_short = count_spans(attn_metadata, min_len - 1)
    num_rows = batch.query_start_loc.item(num_short)
    attended = mx.zeros(record.embedded.shape, pages.layout.dtype)
    if num_short:
        short = attn_metadata.cached(AttentionMetadata.of_first_spans, num_short)
        attended[:num_rows] = attend_in_pieces(pages, queries[:num_rows], short, attn_params, None)
    rotary = queries[..., pages.layout.head_size :]
    plain = mx.concatenate([record.plain * scale, rotary.astype(record.plain.dtype)], axis=-1)
    for index, span in enumerate(batch.spans[num_short:], num_short):
        stop = span.num_computed_tokens + span.query_len
        context = pages.gather(attn_metadata, index, 0, stop)
        rows = slice(*batch.query_start_loc[index : index + 2].tolist())
        _attend_by_heads(record, plain[rows].swapaxes(0, 2), *context, pages)
    record.attended = attended
    return attended


def _attend_by_heads(
    record: LatentQueries, queries: mx.array, latents: mx.array, rotary_keys: mx.array, pages: Pages
) -> None:
    """Append one span's output to `record.expanded`. All heads' keys would take too much memory."""
    count = max(_MIN_HEADS, _MAX_KEYS // latents.shape[2])
    outputs: list[mx.array] = []
    for first in range(0, queries.shape[1], count):
        heads = slice(first, first + count)
        keys = _of_heads(record.embed_q, heads)(latents, transpose=False)
        rotary = mx.broadcast_to(rotary_keys, (*keys.shape[:3], rotary_keys.shape[3]))
        keys = mx.concatenate([keys, rotary], axis=-1)
        values = _of_heads(record.unembed_out, heads)(latents)
        attn_params = AttentionParams(keys.shape[1], 1.0)
        outputs.append(
            attend_contiguous(queries[:, heads], keys, values, attn_params, None, pages.tuning)
        )
        mx.async_eval(outputs[-1])
        mx.eval(outputs[-2:-1] or record.expanded[-1:])
    record.expanded.append(mx.concatenate(outputs, axis=1).swapaxes(0, 2))


def _of_heads(matrices: nn.Module, heads: slice) -> ModuleCall:
    """Return the call of a module with a matrix for each head, for only some of the heads."""
    part = copy.copy(matrices)
    for name, array in matrices.parameters().items():
        part[name] = array[heads]
    return call_beneath(part, Order.MODEL)


def _note_queries(
    embed_q: nn.Module, unembed_out: nn.Module, original: ModuleCall, x: mx.array, **options: object
) -> mx.array:
    embedded, context = original(x, **options), get_forward_context()
    if context is not None and not options:
        context.set_input(LatentQueries, LatentQueries(embed_q, unembed_out, x, embedded))
    return embedded


def _add_expanded(original: ModuleCall, x: mx.array, **options: object) -> mx.array:
    record = get_feature_input(LatentQueries)
    if record is None or record.attended is None:
        return original(x, **options)
    if x is not record.attended:
        raise TypeError("the model changes the output of its attention before `unembed_out`")
    num_rows = len(x) - sum(map(len, record.expanded))
    return mx.concatenate([*([original(x[:num_rows])] if num_rows else []), *record.expanded])
