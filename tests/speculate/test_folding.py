"""Gated delta layers fold accepted drafts into their next launch, and are never replayed."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from vllm import SamplingParams

from metal_plugin.features.spec_decode import folding, rewinding
from metal_plugin.layers.folding import Folding
from metal_plugin.log import logger
from tests.kernels.real_layers import break_shader
from tests.support import drafts, scenarios
from tests.support.backends import BACKENDS, SHADERS
from tests.support.drafts import eager, oracle
from tests.support.engine import engine, prompt, reference_model

# With 16 value heads, all four projections of a gated delta layer are joined.
JOINED = {"linear_num_value_heads": 16, "linear_num_key_heads": 8}


def drafting(folder, backend="portable", **more):
    ngram = drafts.options("ngram", num_speculative_tokens=15, prompt_lookup_min=1)
    return engine(folder, backend, **scenarios.OPTIONS | ngram | more)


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

    def flushing(*arguments):
        seen["flushed"] += 1
        flush(*arguments)

    with (
        mock.patch.object(folding.TapeKeeper, "begin_step", beginning),
        mock.patch.object(folding, "_flush", flushing),
        mock.patch.object(rewinding.Rewinder, "record", side_effect=AssertionError("replayed")),
    ):
        yield seen


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        *((backend, {}) for backend in BACKENDS),
        pytest.param("portable", {"async_scheduling": False}, marks=pytest.mark.slow),
    ],
)
def test_ragged_drafts_leave_every_state_right(checkpoint, backend, options):
    with drafting(checkpoint("qwen3_5", **JOINED), backend, **options) as running:
        size = scenarios.block_size(running)
        prompts = [prompt(seed, size - 14 - 3 * seed) for seed in range(3)]
        truths = [greedy(running, tokens, 40) for tokens in prompts]
        with watched() as seen:
            with eager(running, ragged(truths)):
                running.check(prompts, max_tokens=30)
                assert seen["ragged"] and seen["folded"] and seen["flushed"]
                # These hit the states that drafting left at the end of a block.
                hits = running.check([truth[: size + 2] for truth in truths], max_tokens=8)
                assert [hit.num_cached_tokens for hit in hits] == [size] * 3
            length = size * -(-2 * scenarios.WINDOW // size)
            preempted = [prompt(2000 + seed, length - 12 - seed) for seed in range(3)]
            with eager(running, ragged([greedy(running, tokens, 18) for tokens in preempted])):
                scenarios.preemption(running)


@pytest.fixture(scope="module")
def running(checkpoint):
    with drafting(checkpoint("qwen3_5", **JOINED)) as running:
        yield running


def test_a_stop_token_among_accepted_drafts_leaves_the_cache_right(running):
    size = scenarios.block_size(running)
    for seed, stop in enumerate((size - 3, size - 1, size), 10):
        tokens = prompt(seed, size - 6)
        truth = greedy(running, tokens, 20)
        assert truth[stop] not in truth[len(tokens) : stop]
        params = SamplingParams(temperature=0, max_tokens=20, stop_token_ids=[truth[stop]])
        with eager(running, oracle([truth], lambda _: 16)):
            (output,) = running.generate([tokens], params)
        assert tokens + list(output.outputs[0].token_ids) == truth[: stop + 1]
        # One goes on as the drafts did, and the other in another way.
        hits = running.check([truth[: size + 3], truth[: stop + 1] + prompt(0, 6)])
        assert hits[0].num_cached_tokens == size or stop < size - 1
