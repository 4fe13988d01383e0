"""The MTP heads other than Qwen3.5's, against mlx-vlm's own splitters, loader and drafters."""

import re
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from vllm import EngineArgs

from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.comparison import DummyRun
from metal_plugin.models.families.mtp import build_head, check_head, has_head_weights, sketch_head
from metal_plugin.models.probe import whole_model
from metal_plugin.models.vlm import import_vlm
from tests.support import drafts, scenarios, tiny
from tests.support.architectures import FULL, ROPE, SLIDING, config_for
from tests.support.backends import BACKENDS
from tests.support.engine import DEFAULTS, engine, prompt

ONE = {"num_nextn_predict_layers": 1}
LING = {"model_type": "bailing_hybrid", "architectures": ["BailingMoeV3ForCausalLM"]}
# Only mlx-vlm reads these, and they are what mlx-lm computes.
LING_KEYS = {"norm_topk_prob": True, "num_key_value_heads": 4}
CONFIGS = {
    "qwen3_next": config_for("qwen3_next", **ONE),
    "nemotron_h": config_for("nemotron_h", **ONE, mtp_hybrid_override_pattern="*E"),
    "nemotron_h, two layers": config_for("nemotron_h", **ONE, mtp_hybrid_override_pattern="*E*E"),
    "mellum, sliding": config_for("mellum", **ONE),
    "mellum, full": config_for("mellum", **ONE, layer_types=[FULL, SLIDING] * 2),
    "ling": config_for("bailing_moe_v3", **ONE, **LING, **LING_KEYS),
}
SLOW = pytest.mark.slow


def splitter_for(config):
    return import_vlm("speculative.drafters.mtp_split").get_mtp_splitter(source_config=config)


def random_head(config):
    splitter = splitter_for(config)
    package = import_vlm(f"speculative.drafters.{splitter.output_model_type}")
    args = package.ModelConfig.from_dict({"text_config": splitter.read_text_config(config)})
    mx.random.seed(1)
    return tiny.randomize(package.Model(args))


def as_published(config, weights):
    """Undo what a conversion to MLX does to experts, convolutions, MLA and Qwen's norms."""
    published = {}
    for name, weight in weights.items():
        if found := re.fullmatch(r"(.*)\.switch_mlp\.(\w+)\.weight", name):
            part = {"fc1": "up_proj", "fc2": "down_proj"}.get(found[2], found[2])
            published |= {f"{found[1]}.experts.{i}.{part}.weight": w for i, w in enumerate(weight)}
        elif "conv1d.weight" in name:
            published[name] = weight.moveaxis(1, 2)
        elif "embed_q" in name:
            parts = [weight.swapaxes(1, 2), weights[name.replace("embed_q", "unembed_out")]]
            published[name.replace("embed_q", "kv_b_proj")] = mx.concatenate(parts, 1).flatten(0, 1)
        elif config["model_type"] == "qwen3_next" and "norm" in name and "linear_attn" not in name:
            published[name] = weight - 1
        elif "unembed_out" not in name:
            published[name] = weight
    return published


def publish(folder, config):
    """Write a model and its head into one checkpoint, as their makers do."""
    weights = dict(tree_flatten(tiny.build(config).parameters()))
    is_layer = config["model_type"] == "bailing_hybrid"
    prefix = f"model.layers.{config['num_hidden_layers']}." if is_layer else "mtp."
    head = tree_flatten(random_head(config).parameters())
    weights |= {prefix + name.removeprefix("mtp."): weight for name, weight in head}
    tiny.write(folder, config, {})
    # mlx-vlm takes a file that says it is MLX's for one whose norms are shifted already.
    mx.save_safetensors(str(folder / "model.safetensors"), as_published(config, weights))
    return folder


def check_drafts(made, folder, head_folder):
    target = import_vlm("utils").load_model(folder)
    head, _ = import_vlm("speculative.drafters").load_drafter(str(head_folder))
    model = target.language_model
    assert len(made) >= 6 and any(len(ids) == drafts.DRAFTS for _, ids in made)
    for tokens, actual in made:
        known = mx.array([tokens[:-1]])
        tapped = model(known, cache=model.make_cache(), return_hidden=True).hidden_states
        # mlx-vlm's Qwen3-Next has no such tap. vLLM's gives its head the backbone's output.
        hidden = tapped[-1] if tapped else model.model(known, model.make_cache())
        head.reset(target)
        head.prefill_from_target_hidden(known, hidden, tokens[-1], None, greedy=True)
        expected = head.draft_block(tokens[-1], None, None, 1 + len(actual), None, greedy=True)
        assert actual == expected[0].tolist()


@pytest.mark.parametrize(
    ("name", "form", "backend"),
    [
        pytest.param(
            *(name, form, backend),
            marks=() if (name, form, backend) == ("nemotron_h", "own", BACKENDS[-1]) else SLOW,
        )
        for name in CONFIGS
        for form in ("own", "separate", "4-bit")
        for backend in BACKENDS
        if form == "own" or backend == BACKENDS[0]
    ],
)
def test_drafts_are_mlx_vlms(tmp_path, name, form, backend):
    folder, separate = publish(tmp_path / "model", CONFIGS[name]), None
    if form != "own":
        bits = {"q_bits": 4, "q_group_size": 32} if form == "4-bit" else {}
        separate = splitter_for(CONFIGS[name]).split(str(folder), str(tmp_path / "head"), **bits)
    options = scenarios.OPTIONS | drafts.options("mtp", separate)
    with engine(folder, backend, **options) as running, drafts.eager(running) as made:
        # Chunks, a ragged batch, and then a prefix hit.
        first, _ = running.generate([prompt(0, 150), prompt(1, 5)], max_tokens=6)
        (hit,) = running.generate([prompt(0, 150) + list(first.outputs[0].token_ids)], max_tokens=5)
    assert hit.num_cached_tokens
    check_drafts(made, folder, separate or folder)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_head_in_16_bits_keeps_its_routing_bias_and_matches_its_sketch(tmp_path, name):
    config = CONFIGS[name]
    checkpoint, target = open_checkpoint(publish(tmp_path, config)), whole_model(tiny.build(config))
    head = build_head(checkpoint, target, mx.bfloat16)
    weights = dict(tree_flatten(head.module.parameters()))
    for key, weight in weights.items():
        assert weight.dtype == (mx.float32 if key.endswith("_bias") else mx.bfloat16)
    sketch = sketch_head(config, target, mx.bfloat16)
    assert sketch.layers == head.layers
    shapes = {key: weight.shape for key, weight in tree_flatten(sketch.module.parameters())}
    assert shapes == {key: weight.shape for key, weight in weights.items()}
    assert not any(isinstance(inner, nn.Embedding) for inner in head.module.modules())
    # This only builds the graph, since MLX's CPU backend has no experts in 16 bits.
    run, x = DummyRun(SimpleNamespace(layers=head.layers)), mx.zeros((2, 1, 64), mx.bfloat16)
    target.module.set_dtype(mx.bfloat16)
    batch = run.next_batch([1, 2])
    assert head.forward(batch, batch.input_ids, x, run.pool).dtype == mx.bfloat16


def test_qwen3_nexts_head_reads_either_form_of_rope_settings():
    older = CONFIGS["qwen3_next"]
    rope = ROPE | {"partial_rotary_factor": older["partial_rotary_factor"]}
    newer = {key: older[key] for key in older if key not in rope} | {"rope_parameters": rope}
    target = whole_model(tiny.build(older))
    for config in (older, newer):
        rotary = sketch_head(config, target, mx.float32).module.layers[0].self_attn.rotary_emb
        assert mx.allclose(rotary.inv_freq, 1000.0 ** -(mx.arange(4) / 4))


@pytest.mark.parametrize(
    ("config", "names", "expected"),
    [
        (config_for("qwen3_5"), ["mtp.fc.weight"], True),
        (config_for("qwen3_5"), ["language_model.mtp.fc.weight", "mtp.fc.scales"], True),
        (config_for("qwen3_5"), ["lm_head.weight"], False),
        (config_for("qwen3_5"), ["mtp.fc.weight", "mtp.fc.weight_scale_inv"], False),
        (config_for("qwen3_5"), ["mtp.fc.weight", "lm_head.weight_scale_inv"], True),
        (config_for("llama"), ["mtp.fc.weight"], False),
        (CONFIGS["qwen3_next"], ["mtp.fc.weight"], True),
        (CONFIGS["nemotron_h"], ["mtp.layers.0.enorm.weight"], True),
        (config_for("nemotron_h"), ["mtp.layers.0.enorm.weight"], False),
        (CONFIGS["ling"], ["model.layers.4.enorm.weight"], True),
        (CONFIGS["ling"], ["model.layers.3.mlp.gate.weight"], False),
        (CONFIGS["ling"] | {"architectures": ["Older"]}, ["model.layers.4.enorm.weight"], False),
    ],
)
def test_has_head_weights(config, names, expected):
    assert has_head_weights(config, iter(names)) is expected


def test_every_model_that_mlx_vlm_has_an_mtp_head_for_is_served_or_refused_by_name():
    splitters = import_vlm("speculative.drafters.mtp_split").MTP_SPLITTERS
    served = {}
    for model_type, path in splitters.items():
        config = {"model_type": model_type}
        try:
            check_head(config, config)
            outcome = True
        except ValueError as error:
            outcome = f"cannot run the MTP head of a {model_type} model" in str(error)
        if "_mtp" in path:
            served[path] = served.get(path) or outcome
    assert len(served) > 10 and all(served.values()), served


@SLOW
def test_a_refused_head_ends_start_up_with_its_reason(checkpoint):
    folder = checkpoint("glm4_moe_lite", **ONE)
    with pytest.raises(ValueError, match="no module that runs them"):
        EngineArgs(str(folder), **DEFAULTS, **drafts.options("mtp")).create_engine_config()


def test_a_head_of_another_family_is_refused():
    with pytest.raises(ValueError, match="mellum_mtp checkpoint has no MTP head for a nemotron_h"):
        check_head({"model_type": "mellum_mtp"}, CONFIGS["nemotron_h"])
