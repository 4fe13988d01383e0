"""A drafter that has learnt its target keeps its acceptance through the engine.

Random weights accept nothing, so they would hide a wrong layer or position behind right output.
"""

import copy
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_map
from mlx_lm.generate import generate_step

from metal_plugin.features.spec_decode import block
from metal_plugin.models.vlm import import_vlm
from tests.support import block_drafters
from tests.support.block_drafters import build, config, options, quantized, save, vlm_loop
from tests.support.drafts import eager
from tests.support.engine import engine, prompt, reference_model

PROMPT, NEW, CONTEXT, DRAFTS = prompt(0, 135), 64, 4, 7
TARGET_TOKENS_A_PASS = 3


def examples(target, tokens, layer_ids):
    """Return the context, the block and the labels at each position of the reply."""
    output = target(mx.array([tokens]), capture_layer_ids=layer_ids)
    hidden, tokens = mx.concatenate(output.hidden_states, axis=-1)[0], mx.array(tokens)
    anchors = mx.arange(len(PROMPT), len(PROMPT) + NEW)[:, None]
    blocks = mx.concatenate([tokens[anchors], mx.full((NEW, DRAFTS), 2)], axis=1)
    contexts = hidden[anchors + mx.arange(-CONTEXT, 0)]
    return contexts, blocks, tokens[anchors + mx.arange(1, 1 + DRAFTS)]


class ExactWindow(import_vlm("models.cache").KVCache):
    """mlx-vlm's own cache shows a drafter one key too many for each draft that was just accepted.

    With so short a window, that would cost the reference much of its acceptance.
    """

    def update_and_fetch(self, keys, values):
        return (x[:, :, -CONTEXT:] for x in super().update_and_fetch(keys, values))


def tokens_a_pass(target, drafter):
    """Return what mlx-vlm's loop keeps, and the tokens that it gives."""
    drafter.make_cache = lambda: [ExactWindow() for _ in drafter.layers]
    new, made = vlm_loop(target, drafter, PROMPT, DRAFTS, NEW)
    return (NEW - 1) / len(made), new


def train(target, saved, tokens):
    """Return a drafter with which mlx-vlm's loop keeps enough tokens, and how many that is."""
    drafter = build(saved)
    if "candidate_selector" in drafter:  # It is not trained here, so it gets no say.
        drafter.candidate_selector.hidden_projection.weight *= 0
    contexts, blocks, labels = examples(target, tokens, drafter.config.target_layer_ids)
    learner = copy.deepcopy(drafter).bind(target)

    def loss(weights):
        learner.update(weights)
        learner._fused_context_kv_weight = None  # mlx-vlm keeps this from the previous weights.
        logits = learner(blocks, contexts, learner.make_cache())[:, 1:]
        return nn.losses.cross_entropy(logits, labels, reduction="mean")

    weights, optimizer = drafter.parameters(), optim.Adam(5e-3)
    for _ in range(40):
        for _ in range(10):
            weights = optimizer.apply_gradients(mx.grad(loss)(weights), weights)
            mx.eval(weights)
        drafter.update(tree_map(mx.array, weights))
        kept, new = tokens_a_pass(target, quantized(copy.deepcopy(drafter)))
        assert PROMPT + new == tokens[: len(PROMPT) + NEW]
        if kept >= TARGET_TOKENS_A_PASS:
            return drafter, kept
    raise AssertionError(f"the drafter keeps only {kept} tokens a pass")


def kept_by_engine(running, expected, num_cached):
    with eager(running):
        before = len(running.steps)
        (output,) = running.generate([PROMPT], max_tokens=NEW)
    assert list(output.outputs[0].token_ids) == expected
    assert output.num_cached_tokens == num_cached
    starts = [step.scheduled_cached_reqs.num_computed_tokens for step in running.steps[before:]]
    return (NEW - 1) / sum(start >= [len(PROMPT)] for start in starts)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("dflash2", "qwen3_5"),
        pytest.param("dflash", "qwen3", marks=pytest.mark.slow),
    ],
)
def test_the_engine_keeps_what_mlx_vlms_loop_keeps(checkpoint, tmp_path, kind, name):
    folder = checkpoint(name)
    steps = generate_step(mx.array(PROMPT), reference_model(folder), max_tokens=NEW + DRAFTS)
    tokens = PROMPT + [token for token, _ in steps]
    expected = tokens[len(PROMPT) :][:NEW]
    assert len(np.unique(expected)) > NEW / 4, "the target repeats itself"
    window = {"sliding_window": CONTEXT + 1, "layer_types": ["sliding_attention"] * 2}
    saved = config(kind, name, **window, is_causal=False)
    drafter, reference = train(block_drafters.vlm_target(name, folder), saved, tokens)

    settings = options(kind, save(tmp_path, saved, drafter)) | {"async_scheduling": False}
    block_size = 256 if name == "qwen3_5" else 64
    with engine(folder, "emulated", block_size=block_size, **settings) as running:
        cold, warm = (kept_by_engine(running, expected, cached) for cached in (0, 128))
        print(f"tokens a pass: {reference:.2f} in mlx-vlm, {cold:.2f} cold, {warm:.2f} on a hit")
        assert min(cold, warm) >= 0.95 * reference

        # The same count shows a drafter that is given the layers in the wrong order.
        join = block.aux_hidden_states
        with mock.patch.object(block, "aux_hidden_states", lambda c, ids: join(c, ids[::-1])):
            assert kept_by_engine(running, expected, 128) < 0.8 * reference
