"""Checks the attention of spans with many query rows: drafts, tails and a drafter's block."""

import mlx.core as mx
import numpy as np
import pytest

from metal_plugin.backend import Backend
from metal_plugin.input_batch import Span
from metal_plugin.kernels import pieces, routes
from metal_plugin.kernels.attention import attention_launches
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.kernels.jobs import MAX_TAIL_TOKENS, PARTITION
from metal_plugin.kernels.selfcheck.pages import check_pages
from metal_plugin.kernels.storage import make_storage
from metal_plugin.kernels.tuning import UNTUNED, Tuning
from metal_plugin.memory.plan import MIN_GATHER_BYTES
from tests.kernels.real_layers import REAL_MODELS, real_layers
from tests.kernels.test_check_work import Work
from tests.support.backends import BACKENDS, SHADERS
from tests.support.pages import TOLERANCE, Contexts, build_attn_metadata

F32, F16, BF16 = mx.float32, mx.float16, mx.bfloat16
TUNINGS = {
    "whole": UNTUNED,
    "half": Tuning(row_registers=48),
    "shared": Tuning(row_registers=0),
    "gathered": Tuning(gathers_drafts=True),
}
EVERYTHING = {"sliding_window": 45, "soft_cap": 1.5, "has_sinks": True}
# Each case has the fields of a `PageFormat`, the number of query heads, and further settings.
CASES = {
    "odd": ((2, 44, 20, F32), 10, EVERYTHING),
    "split": ((1, 260, 196, F32), 3, {"sliding_window": 21, "has_sinks": True}),
    "27B": ((1, 256, 256, BF16), 6, {}),
    "512": ((1, 512, 512, BF16), 8, {}),
    "1024": ((1, 1024, 1024, F16), 2, {}),
    "too large": ((1, 1024, 1024, F32), 2, {}),
    "8 bits": ((2, 80, 48, F32, 8), 14, {"sliding_window": 300}),
    "4 bits": ((1, 256, 256, F16, 4), 6, {}),
    "latent": ((1, 64, 16, F32), 20, {"latent": True}),
}
ORDINARY = {("odd", "whole"), ("split", "whole")}


@pytest.mark.parametrize("backend", SHADERS)
@pytest.mark.parametrize(
    ("case", "tuning"),
    [
        pytest.param(case, tuning, marks=() if (case, tuning) in ORDINARY else pytest.mark.slow)
        for case in CASES
        for tuning in ("whole", "half", "shared")
    ],
)
def test_spans_of_differing_lengths_at_the_edges_of_partitions(backend, case, tuning):
    shape, num_heads, options = CASES[case]
    layout = PageFormat(*shape)
    attn_params = AttentionParams(num_heads, layout.head_size**-0.5, **options)
    edge = PARTITION
    extents = [(edge, 1), (0, 7), (edge - 8, 8), (edge - 1, 11), (edge, 16), (edge - 20, 37)]
    contexts = Contexts(backend, layout, 24, extents, 0, TUNINGS[tuning])
    assert contexts.attention_error(attn_params) <= TOLERANCE[layout.dtype]


@pytest.mark.parametrize("backend", SHADERS)
def test_partitions_that_have_grown_differ_within_a_launch(monkeypatch, backend):
    monkeypatch.setattr(routes, "_MIN_THREADGROUPS", 4)
    layout, attn_params = PageFormat(2, 44, 20, F32), AttentionParams(10, 0.15, has_sinks=True)
    contexts = Contexts(backend, layout, 24, [(1533, 7), (300, 8), (1020, 4)], 0)
    choices = routes.router(layout, attn_params, UNTUNED)
    sizes = [choices.partition_size(span, routes.Route.MANY_ROWS) for span in contexts.spans]
    assert sizes == [512, 1024, 256]
    assert contexts.attention_error(attn_params) <= TOLERANCE[F32]


@pytest.mark.parametrize("backend", SHADERS)
def test_a_span_does_not_depend_on_its_batch_mates(backend):
    extents = [(270, 1), (100, 3), (300, 8), (250, 16), (77, 37)]
    contexts = Contexts(backend, PageFormat(2, 44, 20, F32), 24, extents, 0)
    queries, sinks = contexts.draw(65, 10, 1, 44), contexts.draw(10)
    attn_params = AttentionParams(10, 44**-0.5, **EVERYTHING)
    together = contexts.pages.attend(queries, contexts.attn_metadata, attn_params, sinks)
    starts = contexts.attn_metadata.batch.query_start_loc.tolist()
    for span, start in zip(contexts.spans, starts, strict=False):
        rows, attn_metadata = slice(start, start + span.query_len), build_attn_metadata([span], 24)
        alone = contexts.pages.attend(queries[rows], attn_metadata, attn_params, sinks)
        assert mx.array_equal(alone, together[rows])


@pytest.mark.parametrize("backend", SHADERS)
def test_only_drafts_on_a_long_context_are_gathered(monkeypatch, backend):
    monkeypatch.setattr(routes, "MIN_GATHERED_KEYS", 100)
    extents = [(200, 1), (200, 5), (200, 7), (50, 8), (200, 16), (200, 17)]
    contexts = Contexts(backend, PageFormat(2, 44, 20, F32), 24, extents, 0, TUNINGS["gathered"])
    gathered, gather = [], contexts.pages.gather
    monkeypatch.setattr(contexts.pages, "gather", lambda *a: gathered.append(a[1]) or gather(*a))
    assert contexts.attention_error(AttentionParams(10, 0.15, has_sinks=True)) <= TOLERANCE[F32]
    assert gathered == [2, 4]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("num_rows", "window"), [(32, 290), pytest.param(64, 0, marks=pytest.mark.slow)]
)
def test_a_drafters_block_attends_as_one_token_of_many_heads(backend, num_rows, window):
    layout = PageFormat(2, 128, 128, BF16)
    attn_params = AttentionParams(2 * num_rows, 128**-0.5, window, single_token=True)
    contexts = Contexts(backend, layout, 64, [(7, 1), (2 * PARTITION, 1)], 0)
    assert contexts.attention_error(attn_params) <= TOLERANCE[BF16]
    if backend is not Backend.PORTABLE:
        assert check_pages(backend, layout, 64, [attn_params]) <= TOLERANCE[BF16]


@pytest.mark.parametrize("tuning", ["whole", "half", "shared"])
@pytest.mark.parametrize(
    "model",
    [
        pytest.param(model, marks=() if model == "Qwen3.5-27B" else pytest.mark.slow)
        for model in REAL_MODELS
    ],
)
def test_the_check_compiles_every_kernel_that_a_step_can_launch(monkeypatch, model, tuning):
    layers, page_sizes = real_layers(model)
    work, table = Work(monkeypatch), [np.zeros(2**11, np.int32)]
    for layer, (block_size, page_bytes) in zip(layers, page_sizes, strict=True):
        for attn_params in getattr(layer, "attn_variants", ()):
            layout, chosen = layer.layout, TUNINGS[tuning]
            check_pages(Backend.METAL, layout, block_size, [attn_params], page_bytes, chosen)
            compiled = set(work.variants)
            pages = make_storage(Backend.METAL, 1, chosen).pages(0, page_bytes, layout, block_size)
            size, heads = (
                layout.head_size + layer.latent * layout.head_size_v,
                attn_params.num_heads,
            )
            dtype = F32 if layer.latent else layout.dtype
            sinks = mx.zeros(heads, dtype) if attn_params.has_sinks else None
            for query_len in range(1, MAX_TAIL_TOKENS + 1):
                for position in (0, 100_000):
                    step = build_attn_metadata([Span(position, query_len, table, 0)], block_size)
                    pages.attend(
                        mx.zeros((query_len, heads, 1, size), dtype), step, attn_params, sinks
                    )
            assert work.variants == compiled


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("context", [300, 8000, 100_000])
@pytest.mark.parametrize(
    ("layout", "attn_params"),
    [
        (PageFormat(2, 256, 256, BF16), AttentionParams(16, 1.0)),
        (PageFormat(1, 512, 64, BF16), AttentionParams(64, 1.0, latent=True)),
    ],
)
def test_a_piece_holds_no_more_partials_and_copies_than_the_plan_counts(
    monkeypatch, layout, attn_params, context, tuning
):
    monkeypatch.setattr(mx, "default_device", lambda: mx.gpu)
    table = [np.zeros(context // 64 + 1, np.int32)]
    spans = [Span(context - n, n, table, 0) for n in (8, 16, MAX_TAIL_TOKENS) for _ in range(10)]
    step, chosen = build_attn_metadata(spans, 64), TUNINGS[tuning]
    parts = [part for _, part in pieces._split_step(step, layout, attn_params, False, chosen)]
    for part in parts or [step]:
        held = sum(
            context * layout.token_bytes
            if isinstance(launch, int)
            else 4 * sum(map(np.prod, launch.attend.options["output_shapes"][1:]))
            for launch in attention_launches(part, layout, 1, attn_params, False, chosen)
        )
        assert held <= max(MIN_GATHER_BYTES, context * layout.token_bytes)
