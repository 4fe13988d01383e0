"""Gated delta layers fold accepted drafts into their next launch, and are never replayed."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from vllm import SamplingParams
from vllm.v1.request import Request

from metal_plugin.features.interface import Speculator
from metal_plugin.features.spec_decode import folding, rewinding
from metal_plugin.input_batch import InputBatch, Span
from metal_plugin.layers.folding import Folding
from metal_plugin.log import logger
from tests.kernels.real_layers import break_shader
from tests.lora import test_lora
from tests.support import drafts, scenarios
from tests.support.backends import BACKENDS, SHADERS
from tests.support.drafts import eager, oracle
from tests.support.engine import engine, prompt, reference_model

# With 16 value heads, all four projections of a gated delta layer are joined.
JOINED = {"linear_num_value_heads": 16, "linear_num_key_heads": 8}


def drafting(folder, backend="portable", **more):
    ngram = drafts.options("ngram", num_speculative_tokens=15, prompt_lookup_min=1)
    return engine(
        folder, backend, **scenarios.OPTIONS | {"max_num_batched_tokens": 256} | ngram | more
    )


def greedy(running, tokens, count):
    running.reference = running.reference or reference_model(running.folder)
    steps = generate_step(mx.array(tokens), running.reference, max_tokens=count)
    return tokens + [token for token, _ in steps]


def ragged(truths, seed=0):
    """Drafts of any width, of which all, or any number, are right."""
    rng = np.random.default_rng(seed)
    rewrite = oracle(truths, lambda _: rng.choice([rng.integers(6), 16]))
    return lambda tokens, count: rewrite(tokens, min(count, int(rng.choice([1, 3, 7, 15]))))


@contextmanager
def watched():
    """Yields a count of what became of the tapes. A replay fails the test."""
    seen, begin, flush = Counter(), folding.TapeKeeper.begin_step, folding._flush

    def beginning(keeper, *arguments):
        record = begin(keeper, *arguments)
        for launch in record.launches.values() if record else ():
            seen["ragged"] += len({span.query_len for span in launch.spans}) > 1
            seen["folded"] += any(span.num_folded for span in launch.spans)
            seen["folded without drafts"] += not record.draft_rows
            seen["second launch"] += len(record.launches) > 1
        return record

    def flushing(flushed, tapes, pool):
        for rows, span in flushed:
            rest = (span.num_computed_tokens + 1 + len(rows)) % pool.block_sizes[0]
            seen["flushed inside a block" if rest else "flushed at a block's end"] += 1
        flush(flushed, tapes, pool)

    with (
        mock.patch.object(folding.TapeKeeper, "begin_step", beginning),
        mock.patch.object(folding, "_flush", flushing),
        mock.patch.object(rewinding.Rewinder, "record", side_effect=AssertionError("replayed")),
    ):
        yield seen


@contextmanager
def before_each_step(running, action):
    step = running.llm.llm_engine.step
    with mock.patch.object(running.llm.llm_engine, "step", lambda: (action(), step())[1]):
        yield


def keeper(running):
    return running.feature(Speculator)._recurrent._tapes


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        *((backend, {}) for backend in BACKENDS),
        pytest.param("portable", {"async_scheduling": False}, marks=pytest.mark.slow),
    ],
)
def test_ragged_drafts_leave_every_state_right(checkpoint, backend, options):
    with drafting(checkpoint("qwen3_5"), backend, **options) as running:
        size = scenarios.block_size(running)
        pool, held = running.core.scheduler.kv_cache_manager.block_pool, []

        def squeeze():
            """Takes the free blocks away once drafts are folded, until someone is preempted."""
            if running.num_preemptions:
                pool.free_blocks(held)
                held.clear()
            elif seen["folded"]:
                held.extend(pool.get_new_blocks(pool.get_num_free_blocks()))

        prompts = [prompt(seed, size - 36 - 3 * seed) for seed in range(3)]
        truths = [greedy(running, tokens, 60) for tokens in prompts]
        with watched() as seen, eager(running, ragged(truths)):
            with before_each_step(running, squeeze):
                running.check(prompts, max_tokens=50)
            assert running.num_preemptions and seen["ragged"] and seen["folded"]
            # These hit the states that drafting left at the end of a block.
            hits = running.check([truth[: size + 2] for truth in truths], max_tokens=8)
            assert [hit.num_cached_tokens for hit in hits] == [size] * 3
        assert seen["flushed at a block's end"]


@pytest.fixture(scope="module")
def running(checkpoint):
    with drafting(checkpoint("qwen3_5")) as running:
        yield running


def test_a_stop_token_among_accepted_drafts_leaves_the_cache_right(running):
    size = scenarios.block_size(running)
    for seed, stop in ((10, size - 3), (11, size - 1), (13, size)):
        tokens = prompt(seed, size - 6)
        truth = greedy(running, tokens, 20)
        assert truth[stop] not in truth[len(tokens) : stop]
        params = SamplingParams(temperature=0, max_tokens=20, stop_token_ids=[truth[stop]])
        with eager(running, oracle([truth], lambda _: 16)):
            (output,) = running.generate([tokens], params)
        assert tokens + list(output.outputs[0].token_ids) == truth[: stop + 1]
        # One goes on as the drafts did, and the other in another way.
        hits = running.check([truth[: size + 3], truth[: stop + 1] + prompt(0, 6)])
        assert hits[0].num_cached_tokens == size or stop < size


def test_a_request_that_sits_out_steps_keeps_its_drafts(running):
    scheduler, rng = running.core.scheduler, np.random.default_rng(0)
    prompts = [prompt(seed, 5 + seed % 7) for seed in range(20, 24)]
    truths = [greedy(running, tokens, 24) for tokens in prompts]

    def ration():
        scheduler.max_num_scheduled_tokens = int(rng.choice([1, 17, 40, 64]))

    with (
        mock.patch.object(scheduler, "max_num_scheduled_tokens", 64),
        watched() as seen,
        eager(running, ragged(truths)),
        before_each_step(running, ration),
    ):
        running.check(prompts, max_tokens=24)
    assert seen["flushed inside a block"] and seen["folded without drafts"]
    running.check([prompt(0, 3)], max_tokens=1)
    assert not keeper(running)._tapes


@pytest.mark.slow
def test_a_streaming_session_goes_on_after_its_accepted_drafts(checkpoint):
    """The asynchronous scheduler would run a step past the turn's end, which no state can undo."""
    first, more, new = prompt(30, 9), prompt(31, 20), []
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with drafting(checkpoint("qwen3_5"), async_scheduling=False) as running:
        core, truth = running.core, greedy(running, first, 8)
        options = {"block_hasher": core.request_block_hasher, "resumable": True}
        with watched() as seen, eager(running, oracle([truth], lambda _: 16)):
            for tokens in (first, more):
                core.scheduler.add_request(Request("session", tokens[:], params, None, **options))
                while len(new) < (8 if tokens is first else 16):
                    outputs = core.step()[0].values()
                    core.post_step(True)
                    new += [t for own in outputs for out in own.outputs for t in out.new_token_ids]
        assert seen["flushed inside a block"]
        # vLLM drops the last token of a turn.
        assert new == truth[-8:] + greedy(running, truth[:-1] + more, 8)[-8:]


def test_a_span_with_a_checkpoint_splits_the_launch_and_not_the_tape():
    spans = [Span(9, 2, [], 0), Span(60, 6, [], 1, checkpoint=4), Span(9, 8, [], 2)]
    batch = InputBatch.pack([*spans, Span(0, 17, [], 3)], mx.zeros(33), [1] * 4)
    record, rows, states = Folding(batch, 16, {0: 1, 2: 7}, {}, {}), mx.arange(33), mock.Mock()
    assert list(record.launches) == [range(1), range(2, 3)]
    for own, launch in record.launches.items():
        start, stop = batch.query_start_loc[[own.start, own.stop]].tolist()
        record.run(states, None, launch, rows[start:stop], None)
    (tape,) = record.close().values()
    taped = {
        span: tape.projected[r.start : r.stop].tolist() for span, r in record.draft_rows.items()
    }
    assert taped == {0: [1], 2: list(range(9, 16))}


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_joined_projection_folds_without_prefix_caching(checkpoint, backend):
    folder = checkpoint("qwen3_5_moe", **JOINED)
    with drafting(folder, backend, enable_prefix_caching=False) as running:
        prompts = [prompt(0, 5), prompt(1, 30)]
        truths = [greedy(running, tokens, 30) for tokens in prompts]
        with watched() as seen, eager(running, ragged(truths)):
            running.check(prompts, max_tokens=30)
    assert seen["folded"] and not seen["flushed at a block's end"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", SHADERS)
def test_a_shader_that_folds_wrongly_gives_way_to_the_replay(checkpoint, monkeypatch, backend):
    break_shader(monkeypatch, "delta_layer", "tape_row + (step)", "step")
    monkeypatch.setattr(logger, "warning", warning := mock.Mock())
    with drafting(checkpoint("qwen3_5"), backend) as running:
        truth = greedy(running, prompt(0, 5), 40)
        with eager(running, oracle([truth], lambda position: position % 16)) as made:
            running.check([truth[:5]], max_tokens=40)
    assert any("failed its check" in call.args[0] for call in warning.call_args_list)
    assert max(len(ids) for _, ids in made) == 15


@pytest.mark.slow
def test_rows_with_different_adapters_fold_in_one_launch(checkpoint, tmp_path):
    folder = checkpoint("qwen3_5", **JOINED)
    cases, prompts = test_lora.mlx_cases(folder, tmp_path), [prompt(seed, 7) for seed in range(3)]
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    truths = [
        tokens + [token for token, _ in generate_step(mx.array(tokens), model, max_tokens=20)]
        for tokens, (_, model) in zip(prompts, cases, strict=True)
    ]
    with drafting(folder, enable_lora=True, max_loras=2) as running:
        with watched() as seen, eager(running, ragged(truths)):
            test_lora.check(running, cases, prompts, params)
        assert seen["ragged"] and seen["folded"]
