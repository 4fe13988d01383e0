"""The contests of an attention layer's prefills, and of its spans with drafts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np

from metal_plugin.backend import Backend
from metal_plugin.cache.layers import AttentionLayer, Layer
from metal_plugin.input_batch import Span
from metal_plugin.kernels import prefill
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.jobs import MAX_DECODE_TOKENS, MAX_TAIL_TOKENS, MAX_VERIFY_TOKENS
from metal_plugin.kernels.metadata import of_spans
from metal_plugin.kernels.routes import Route, Tiling, mlx_takes, router
from metal_plugin.kernels.selfcheck.pages import check_gathered_drafts, check_pages, check_prefill
from metal_plugin.kernels.storage import make_storage
from metal_plugin.kernels.tuning import UNTUNED, Tuning
from metal_plugin.tuning import timing
from metal_plugin.tuning.contest import Contest, dtype_name

_MAX_PIECE_SECONDS = 0.25  # A larger piece could make the screen stutter.
_SCALES = (1, 2, 4, 8)
# A longer context repeats its blocks. This is still more than a chip's last cache holds.
_MAX_POOL_BYTES = 2**27
# A kind of attention has a layout, its settings, and the block size and bytes of its pages.
_Kind = tuple[PageFormat, AttentionParams, tuple[int, int]]


def attention_contests(
    backend: Backend, layers: Sequence[Layer], pages: Sequence[tuple[int, int]]
) -> Iterator[Contest]:
    """Yield the contests for a model's layers. `pages` has each one's block size and page bytes."""
    kinds = dict.fromkeys(
        (layer.layout, attn_params, page)
        for layer, page in zip(layers, pages, strict=True)
        if isinstance(layer, AttentionLayer)
        for attn_params in sorted(layer.attn_variants)
    )
    # The layers that see the whole context take most of the time, so they decide for the others.
    by_reach = sorted(kinds, key=lambda kind: kind[1].sliding_window or np.inf, reverse=True)
    by_reach = [kind for kind in by_reach if not kind[1].single_token]
    if by_reach and (drafts := Drafts(backend, by_reach[0], list(kinds))).challengers(UNTUNED):
        yield drafts
    by_reach = [kind for kind in by_reach if mlx_takes(kind[1])]
    if not by_reach:
        return
    layout, attn_params, _ = by_reach[0]
    if prefill.mlx_has_fused_prefill(layout, attn_params) and not attn_params.sliding_window:
        yield PieceSize(backend, *by_reach[0])
    # MLX's fused kernel is always the faster one for heads of up to 128.
    for kind in {kind[0].head_size: kind for kind in reversed(by_reach)}.values():
        if kind[0].head_size > 128 and prefill.mlx_has_fused_prefill(*kind[:2]):
            yield FusedOrUnfused(backend, *kind)
    yield Tail(backend, *by_reach[0])


class _AttentionContest(Contest):
    """Its workload is the last `query_len` tokens of a sequence of `seq_len`."""

    subject: str
    query_len: int
    seq_len: int

    def __init__(
        self,
        backend: Backend,
        layout: PageFormat,
        attn_params: AttentionParams,
        page: tuple[int, int],
    ) -> None:
        self._backend, self._layout, self._attn_params = backend, layout, attn_params
        self._block_size, self._page_bytes = page
        cache = f"{layout.bits} bits" if layout.bits else dtype_name(layout.dtype)
        window = f", window {attn_params.sliding_window}" if attn_params.sliding_window else ""
        self.name = (
            f"{self.subject} ({attn_params.num_heads} heads of {layout.head_size}, "
            f"{layout.num_kv_heads} KV heads, {cache}{window})"
        )

    def check(self, candidate: str) -> None:
        tuning, page = self.apply(candidate, UNTUNED), (self._block_size, self._page_bytes)
        check_prefill(self._backend, self._layout, self._attn_params, *page, tuning)

    def workload(self, tuning: Tuning) -> timing.Workload:
        # The pages stay zero, since the time of attention does not depend on their contents.
        num_needed = -(-self.seq_len // self._block_size)
        num_blocks = min(num_needed, _MAX_POOL_BYTES // self._page_bytes + 1)
        storage = make_storage(self._backend, num_blocks, tuning)
        pages = storage.pages(0, self._page_bytes, self._layout, self._block_size)
        block_table = np.arange(num_needed, dtype=np.int32) % num_blocks
        span = Span(self.seq_len - self.query_len, self.query_len, [block_table], 0)
        num_heads, dtype = self._attn_params.num_heads, self._layout.dtype
        queries = mx.ones((self.query_len, num_heads, 1, self._layout.head_size), dtype)
        sinks = mx.zeros(num_heads, dtype) if self._attn_params.has_sinks else None
        attn_metadata = of_spans([span], self._block_size)
        return partial(pages.attend, queries, attn_metadata, self._attn_params, sinks)

    def _seq_len_for(self, num_multiplies: int) -> int:
        """Return the length of the sequence on which the workload has that many multiplications."""
        per_score = self._layout.head_size + self._layout.head_size_v
        per_key = self.query_len * self._attn_params.num_heads * per_score
        return max(self.query_len, num_multiplies // per_key)


class PieceSize(_AttentionContest):
    subject, query_len = "Size of a prefill's pieces", 2048
    candidates = tuple(f"{scale}x" for scale in _SCALES)

    def apply(self, candidate: str, tuning: Tuning) -> Tuning:
        return replace(tuning, piece_scale=_SCALES[self.candidates.index(candidate)])

    def challengers(self, tuning: Tuning) -> Sequence[str]:
        """Return the largest size that this Mac finishes in time, and fit the workload to it."""
        self.seq_len = self._seq_len_for(prefill.MAX_MULTIPLIES)
        workload = self.workload(tuning)
        seconds = min(timing.run_once(self.candidates[0], workload) for _ in range(2))
        seconds /= 1 - self.query_len / 2 / self.seq_len  # MLX skipped the keys that lie ahead.
        scale = max(s for s in _SCALES if s == 1 or s * seconds <= _MAX_PIECE_SECONDS)
        self.seq_len *= scale
        return [f"{scale}x"] if scale > 1 else []


class FusedOrUnfused(_AttentionContest):
    subject, query_len, seq_len = "Prefill", 1024, 16384
    candidates = ("fused", "unfused")

    def apply(self, candidate: str, tuning: Tuning) -> Tuning:
        head_sizes = tuning.unfused_head_sizes | {self._layout.head_size}
        return replace(tuning, unfused_head_sizes=head_sizes)


class Tail(_AttentionContest):
    subject, query_len, seq_len = "Prefill of a short tail", MAX_TAIL_TOKENS // 2, 32768
    candidates = ("in the pages", "gathered")

    def apply(self, candidate: str, tuning: Tuning) -> Tuning:
        return replace(tuning, max_paged_len=MAX_VERIFY_TOKENS)


class Drafts(_AttentionContest):
    """It is timed on the kind of attention `timed`, and its choice holds for all of `kinds`."""

    subject, query_len, seq_len = "Attention of drafts", MAX_DECODE_TOKENS, 32768
    candidates = ("whole rows", "half rows", "shared rows", "gathered drafts")

    def __init__(self, backend: Backend, timed: _Kind, kinds: Sequence[_Kind]) -> None:
        super().__init__(backend, *timed)
        self._kinds = kinds

    def apply(self, candidate: str, tuning: Tuning) -> Tuning:
        if candidate == "gathered drafts":
            return replace(tuning, gathers_drafts=True)
        num_registers = UNTUNED.row_registers // 2 if candidate == "half rows" else 0
        return replace(tuning, row_registers=num_registers)

    def challengers(self, tuning: Tuning) -> Sequence[str]:
        """Return the candidates that would run other kernels than the default, at these shapes."""
        span = Span(self.seq_len - self.query_len, self.query_len, [], 0)

        def kernel(tuning: Tuning) -> tuple[Route, Tiling]:
            choices = router(self._layout, self._attn_params, tuning)
            return (route := choices.route(span)), choices.tiling(route, self.query_len)

        distinct = {kernel(tuning): self.candidates[0]}
        for candidate in self.candidates[1:]:
            distinct.setdefault(kernel(self.apply(candidate, tuning)), candidate)
        return list(distinct.values())[1:]

    def check(self, candidate: str) -> None:
        """Check every kind of layer that the candidate changes, which also compiles its kernels."""
        backend, tuning = self._backend, self.apply(candidate, UNTUNED)
        longest = Span(self.seq_len, MAX_VERIFY_TOKENS, [], 0)
        for layout, attn_params, (block_size, page_bytes) in self._kinds:
            if not tuning.gathers_drafts:
                check_pages(backend, layout, block_size, [attn_params], page_bytes, tuning)
            elif router(layout, attn_params, tuning).can_gather_drafts(longest):
                check_gathered_drafts(backend, layout, attn_params, block_size, page_bytes, tuning)
