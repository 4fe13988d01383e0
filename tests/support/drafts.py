"""Tiny draft heads, and drafts whose fate a test decides."""

import json
from contextlib import contextmanager
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_flatten

from metal_plugin.features.interface import Speculator
from metal_plugin.features.spec_decode.pacing import Pacer
from metal_plugin.models.vlm import import_vlm
from metal_plugin.step import MAX_ROWS, StepTimes
from tests.support import tiny
from tests.support.architectures import FULL, SLIDING, VOCAB, config_for

DRAFTS = 3
_QWEN = {"mtp_num_hidden_layers": 1}


def _head(name, config):
    package = import_vlm(f"speculative.drafters.{name}")
    mx.random.seed(1)
    return tiny.randomize(
        package.Model(package.ModelConfig.from_dict(json.loads(json.dumps(config))))
    )


def qwen_head(model_type="qwen3_5"):
    text = config_for(model_type, **_QWEN)["text_config"]
    config = {"model_type": "qwen3_5_mtp", "text_config": text, "block_size": 3}
    return config, _head("qwen3_5_mtp", config)


def assistant(**changes):
    own = {"hidden_size": 32, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
    text = config_for("gemma4", **own, hidden_size_per_layer_input=0)["text_config"]
    config = {
        "model_type": "gemma4_assistant",
        "architectures": ["Gemma4AssistantForCausalLM"],
        "backbone_hidden_size": 64,
        "num_centroids": 16,
        "centroid_intermediate_top_k": 4,
        "text_config": text,
    } | changes
    head = _head("gemma4_assistant", config)
    if head.masked_embedding is not None:
        head.masked_embedding.token_ordering = mx.random.permutation(VOCAB).astype(mx.int32)
    return config, head


def save(folder, config, head):
    return tiny.write(folder, config, dict(tree_flatten(head.parameters())))


def qwen_with_head(folder, original, model_type="qwen3_5"):
    """As Qwen publishes it, with norms stored less 1, or as a conversion to MLX would keep it."""
    config = config_for(model_type, **_QWEN)
    weights = dict(tree_flatten(tiny.build(config).parameters()))
    prefix = "mtp." if original else "language_model.mtp."
    weights |= {prefix + k: v for k, v in tree_flatten(qwen_head(model_type)[1].parameters())}
    for name, weight in weights.items() if original else ():
        if "conv1d" in name:
            weights[name] = weight.moveaxis(1, 2)
        elif "norm" in name and "linear_attn" not in name:
            weights[name] = weight - 1
    return tiny.write(folder, config, weights)


def options(method, model=None, **more):
    config = {"method": method, "num_speculative_tokens": DRAFTS} | more
    return {"speculative_config": config | ({"model": str(model)} if model else {})}


def full_width(running):
    """Return a context in which the drafter alone drafts, as far as it may, whatever that costs."""
    speculator = running.feature(Speculator)
    paced = speculator.plan

    def plan(reserved, num_tokens):
        paced(reserved, num_tokens)  # The host's time includes this.
        room = (MAX_ROWS - sum(num_tokens.values())) // len(reserved)
        limits = {
            speculator._states[r.req_id]: speculator.max_drafts(r, min(n, room), running.drafter)
            for r, n in reserved.items()
        }
        ordered = sorted(filter(limits.get, limits), key=limits.get, reverse=True)
        return {}, {state: limits[state] for state in ordered}

    return mock.patch.object(speculator, "plan", plan)


def without_clock(running, row_cost=0.05):
    """Make an engine pace its drafts by fixed costs, so that a test's outcome is repeatable."""
    table = StepTimes({1: 1, 2: 1 + row_cost}, {1: 0, 2: 0})
    drafter = running.drafter
    running.feature(Speculator)._pacer = Pacer(table, False, drafter.cost, drafter.block_drafts > 0)


@contextmanager
def eager(running, rewrite=None):
    """Drafts at `full_width`. Yields a list that gains (tokens so far, drafts) as it does.

    `rewrite(tokens, count)` gives drafts to take the place of the drafter's own.
    """
    drafter, made = running.drafter, []
    propose = drafter.propose

    def proposing(counts, pool):
        drafts = propose(counts, pool)
        if rewrite:
            drafts = {s: mx.array(rewrite(s.request.token_ids, n)) for s, n in counts.items()}
        made.extend((state.request.token_ids[:], ids.tolist()) for state, ids in drafts.items())
        return drafts

    with full_width(running), mock.patch.object(drafter, "propose", proposing):
        yield made


def oracle(sequences, accepted):
    """Drafts what `sequences` go on with, and errs after `accepted(position)` of them."""

    def rewrite(tokens, count):
        known = next((x for x in sequences if x[: len(tokens)] == tokens), tokens)
        drafts = (known[len(tokens) :] + [0] * count)[:count]
        if (wrong := accepted(len(tokens))) < count:
            drafts[wrong] ^= 1
        return drafts

    return rewrite
