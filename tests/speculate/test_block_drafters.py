"""DFlash, DSpark and EAGLE-3 through the engine, against mlx-vlm's own loops."""

from functools import partial

import mlx.core as mx
import pytest
from vllm import EngineArgs

from metal_plugin.arrays import weight_bytes
from metal_plugin.features.interface import Speculator
from metal_plugin.features.spec_decode.loading import sketch_drafter
from metal_plugin.loader import ModelLoader
from metal_plugin.models.families.aux_drafters import method_of
from tests.support import block_drafters, scenarios
from tests.support.backends import BACKENDS
from tests.support.block_drafters import WINDOW, build, config, options, quantized, save, vlm_loop
from tests.support.drafts import eager, oracle
from tests.support.engine import DEFAULTS, engine, prompt

DENSE, HYBRID, SLIDING = TARGETS = ("qwen3", "qwen3_5", "gemma4")
KINDS = ("dflash", "dflash2", "dspark", "eagle3")
QUICK = {
    ("dflash2", HYBRID, "emulated"),
    ("dflash", SLIDING, "portable"),
    ("dspark", DENSE, "portable"),
    ("eagle3", DENSE, "portable"),
}
PAIRS = [(kind, name) for kind in KINDS for name in TARGETS] + [("gemma4_dspark", SLIDING)]
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for case in [(*pair, str(backend)) for pair in PAIRS for backend in BACKENDS]
]


def drafting(checkpoint, folder, kind, name, backend="portable", num_drafts=7, saved=None, **more):
    save(folder, saved or config(kind, name))
    more = scenarios.OPTIONS | options(kind, folder, num_drafts) | more
    return engine(checkpoint(name), backend, **more)


def assert_drafts_are_mlx_vlms(made, checkpoint, name, saved, num_drafts=7):
    target = block_drafters.vlm_target(name, checkpoint(name))
    drafter = quantized(build(saved))
    assert made
    for tokens, actual in made:
        _, (expected,) = vlm_loop(target, drafter, tokens[:-1], num_drafts, 2, first=tokens[-1])
        assert actual == expected[: len(actual)], f"at position {len(tokens)}"


@pytest.mark.parametrize(("kind", "name", "backend"), CASES)
def test_drafts_are_mlx_vlms(checkpoint, tmp_path, kind, name, backend):
    with drafting(checkpoint, tmp_path, kind, name, backend) as running:
        with eager(running) as cold:
            (alone,) = running.check([prompt(0, 20)], max_tokens=8)
        with eager(running) as made:
            # The long prompt takes several chunks, and outgrows the drafter's window.
            first, _ = running.check([prompt(1, 150), prompt(2, 5)], max_tokens=4)
            turn = prompt(1, 150) + list(first.outputs[0].token_ids)
            hits = running.check([turn + prompt(3, 2), turn + prompt(4, 3 * WINDOW)], max_tokens=3)
            assert all(hit.num_cached_tokens >= 128 for hit in hits)
        with eager(running) as preempted:
            scenarios.preemption(running)

    target = block_drafters.vlm_target(name, checkpoint(name))
    drafter = quantized(build(config(kind, name)))
    new, expected = vlm_loop(target, drafter, prompt(0, 20), 7, 8)
    assert new == list(alone.outputs[0].token_ids) and len(cold[0][1]) > 4
    for (_, actual), drafts in zip(cold, expected, strict=False):
        assert actual == drafts[: len(actual)]
    assert_drafts_are_mlx_vlms(made + preempted[-12:], checkpoint, name, config(kind, name))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_context_holds_what_was_accepted(checkpoint, tmp_path, kind, backend):
    """The drafter's own drafts are compared, while others are verified in their place."""
    with drafting(checkpoint, tmp_path, kind, HYBRID, backend) as running:
        size = scenarios.block_size(running)
        prompts = [prompt(0, size - 20), prompt(1, 9)]
        outputs = running.generate(prompts, max_tokens=40)
        truths = [p + list(o.outputs[0].token_ids) for p, o in zip(prompts, outputs, strict=True)]
        running.llm.reset_prefix_cache()
        with eager(running) as made, eager(running, oracle(truths, lambda at: at % 8)):
            running.check(prompts, max_tokens=40)
            (hit,) = running.check([truths[0]], max_tokens=3)
            assert hit.num_cached_tokens == size
    assert len(made) < 40
    assert_drafts_are_mlx_vlms(made, checkpoint, HYBRID, config(kind, HYBRID))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("dflash", {"attention_sink_bias": True, "is_causal": False}),
        ("dflash", {"attention_bias": True, "is_causal": None}),  # as gpt-oss's drafters have
        ("dflash2", {"no_rope_layers": [1], "num_key_value_heads": 4}),
        ("dspark", {"draft_vocab_size": 96, "sample_from_anchor": False}),
    ],
)
def test_other_settings(checkpoint, tmp_path, kind, changes, backend):
    saved = config(kind, HYBRID, **changes)
    started = drafting(checkpoint, tmp_path, kind, HYBRID, backend, saved=saved)
    with started as running, eager(running) as made:
        running.check([prompt(0, 70), prompt(1, 9)], max_tokens=4)
    assert_drafts_are_mlx_vlms(made, checkpoint, HYBRID, saved)


def test_eagle3_in_its_own_format_reads_the_usual_layers_of_the_target(checkpoint, tmp_path):
    deeper, saved = partial(checkpoint, num_hidden_layers=8), config("eagle3_flat")
    with drafting(deeper, tmp_path, "eagle3_flat", DENSE) as running, eager(running) as made:
        running.check([prompt(0, 20)], max_tokens=4)
    assert_drafts_are_mlx_vlms(made, deeper, DENSE, saved)


def test_a_large_block_runs_at_the_usual_size_when_no_more_is_wanted(checkpoint, tmp_path):
    saved = config("dflash", block_size=16)
    saved["dflash_config"]["block_size"] = 16
    more = {"saved": saved, "num_drafts": 15, "max_model_len": 64}
    with drafting(checkpoint, tmp_path, "dflash", DENSE, **more) as running, eager(running) as made:
        running.check([prompt(0, 44)], max_tokens=20)  # This runs to the end of the context.
    large, usual = ([m for m in made if (len(m[1]) > 7) is wanted] for wanted in (True, False))
    assert_drafts_are_mlx_vlms(large[:2], checkpoint, DENSE, saved, num_drafts=15)
    assert_drafts_are_mlx_vlms(usual[-2:], checkpoint, DENSE, saved)


@pytest.mark.parametrize(("layer_ids", "skips"), [([0, 2], True), ([0, 3], False)])
def test_early_chunks_skip_the_last_layer_unless_it_is_read(checkpoint, tmp_path, layer_ids, skips):
    saved = config("dflash")
    saved["dflash_config"]["target_layer_ids"] = layer_ids
    with drafting(checkpoint, tmp_path, "dflash", DENSE, saved=saved) as running:
        with eager(running) as made:
            running.check([prompt(0, 150)])
        assert running.feature(Speculator).reads_hidden_states is not skips
    assert_drafts_are_mlx_vlms(made, checkpoint, DENSE, saved)


def test_a_config_with_null_names_is_no_drafters():
    assert method_of({"architectures": None, "speculators_model_type": None}) is None


def test_a_hybrid_still_matches_inside_its_blocks(checkpoint, tmp_path):
    more = {"block_size": 128, "max_num_batched_tokens": 256}
    with drafting(checkpoint, tmp_path, "dflash2", HYBRID, **more) as running:
        first = prompt(0, 200)
        with eager(running) as made:
            running.check([first], max_tokens=70)  # The reply fills the prompt's last block.
            made.clear()
            # The window of the second starts blocks after the hit, so it needs none of them.
            hits = running.check([first + prompt(1, 5), first + prompt(2, 250)], max_tokens=3)
        assert [hit.num_cached_tokens for hit in hits] == [192, 192]
    assert_drafts_are_mlx_vlms(made, checkpoint, HYBRID, config("dflash2", HYBRID))


@pytest.mark.parametrize("kind", ["dflash2", "eagle3"])
def test_the_plan_and_its_sketch_count_the_quantized_drafter(checkpoint, tmp_path, kind):
    with drafting(checkpoint, tmp_path, kind, DENSE) as running:
        (module,), vllm_config = running.drafter.modules, running.worker.vllm_config
        assert weight_bytes(module) < weight_bytes(build(config(kind))) / 3
        both = weight_bytes(module) + weight_bytes(running.model.module)
        assert running.worker.residency.profile_memory().weights == both
        sketch = sketch_drafter(vllm_config, ModelLoader(vllm_config).sketched_model)
        assert weight_bytes(sketch.modules[0]) == weight_bytes(module)
        assert sketch.layers == running.drafter.layers


def test_a_drafter_stays_out_of_float16(checkpoint, tmp_path):
    with drafting(checkpoint, tmp_path, "dflash2", DENSE, dtype="float16") as running:
        with eager(running) as made:
            running.check([prompt(0, 20)], tolerance=0.02)
        assert made and {layer.layout.dtype for layer in running.drafter.layers} == {mx.bfloat16}


@pytest.mark.parametrize(
    ("kind", "changes", "spec", "cause"),
    [
        ("dflash2", {"hidden_size": 32}, {}, "hidden size is 32, and this one's is 64"),
        ("dflash", {"vocab_size": 64}, {}, "vocabulary is 64"),
        ("dspark", {"num_target_layers": 36}, {}, "number of layers is 36"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, {}, "reads the layers"),
        ("eagle3", {"fc_norm": True}, {}, "lacks this drafter's `fc_norm`"),
        ("dflash2", {"layer_types": ["full_attention"]}, {}, "cannot read the drafter's config"),
        ("dflash", {"model_type": "llama"}, {}, "of the type llama_dflash"),
        ("dflash", {}, {"method": "dspark"}, "is a 'dflash' checkpoint"),
        ("dflash", {}, {"draft_sample_method": "probabilistic"}, "likeliest tokens"),
    ],
)
def test_a_mismatch_is_refused_before_loading(checkpoint, tmp_path, kind, changes, spec, cause):
    save(tmp_path, config(kind, **changes), build(config(kind)))
    given = options(kind, tmp_path)["speculative_config"] | spec
    with pytest.raises(ValueError, match=cause):
        EngineArgs(
            str(checkpoint(DENSE)), **DEFAULTS, speculative_config=given
        ).create_engine_config()


@pytest.mark.parametrize("method", ["dflash", "dspark", "eagle3"])
def test_a_plain_model_is_no_drafter(checkpoint, method):
    given = options(method, checkpoint(DENSE))
    with pytest.raises(ValueError, match=f"is no {method} drafter"):
        EngineArgs(str(checkpoint(DENSE)), **DEFAULTS, **given).create_engine_config()


@pytest.mark.parametrize("kind", KINDS)
def test_the_method_is_detected(checkpoint, tmp_path, kind):
    given = {"model": str(save(tmp_path, config(kind))), "num_speculative_tokens": 7}
    arguments = EngineArgs(str(checkpoint(DENSE)), **DEFAULTS, speculative_config=given)
    assert arguments.create_engine_config().speculative_config.method == block_drafters.method(kind)
