"""The weights that are read from files which the tests write, against transformers and `gguf`."""

import re

import gguf
import mlx.core as mx
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from transformers import AutoTokenizer

from metal_plugin.arrays import named_parameters, weight_bytes
from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.families.gguf_configs import _BUILDERS
from metal_plugin.models.families.kinds import GGUF_ARCHITECTURES
from metal_plugin.models.gguf import reading
from metal_plugin.models.gguf.blocks import FORMATS, convert
from metal_plugin.models.gguf.header import read_header
from metal_plugin.models.loading import build_module, check_config, read_weights
from metal_plugin.models.sketch import sketch_module
from tests.gguf.families import FAMILIES, folder_of, load, our_logits, their_logits
from tests.gguf.writer import ARCHITECTURES, tiny
from tests.support.engine import prompt

TOKENS = prompt(0, 24)
EXACT = [Type[n] for n in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "MXFP4")]
EXACT += [Type.IQ1_S, Type.TQ1_0, Type.TQ2_0]


def assert_matches(file, model, tolerance=1e-4):
    expected = their_logits(model, TOKENS)
    np.testing.assert_allclose(
        our_logits(file, TOKENS), expected, atol=tolerance * np.abs(expected).max()
    )


def random_blocks(kind, num_rows, length, seed=0):
    """Return rows of any bytes that make finite weights of a moderate size."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = num_rows * length // block_size
    blocks = np.random.default_rng(seed).integers(0, 256, (200 * count, block_bytes), np.uint8)
    if kind == Type.TQ2_0:  # Two bits never hold a 3.
        blocks[:, :64] &= ~(blocks[:, :64] >> 1 & 0x55)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks.reshape(1, -1), kind).reshape(len(blocks), -1))
    is_moderate = (largest.max(1) > 0.01) & (largest.max(1) < 10)
    return blocks[is_moderate][:count].reshape(num_rows, -1)


@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)
def test_a_type_keeps_its_weights_or_is_within_half_a_step(kind):
    rows, layout = random_blocks(kind, 3, 512), FORMATS[kind]
    packed, *scaling = map(mx.array, convert(kind, rows))
    actual = mx.dequantize(packed.view(mx.uint32), *scaling, **layout.settings, dtype=mx.float32)
    expected = gguf.dequantize(rows, kind).reshape(3, -1, layout.group_size)
    errors = np.abs(np.array(actual).reshape(expected.shape) - expected)
    if kind in EXACT:
        assert errors.max() <= 1e-6 * np.abs(expected).max()
    else:
        steps = np.abs(np.array(scaling[0]))[..., None]
        # With scales of equal size and opposite sign, Q6_K's lowest integer falls off the top.
        assert (errors <= steps * (1.001 if kind == Type.Q6_K else 0.501) + 1e-6).all()
        assert errors.mean() < 0.35 * steps.mean()
        assert (steps * 2**layout.bits).mean() < 2.4 * np.abs(expected).max(-1).mean()


def test_every_listed_architecture_has_a_config_and_a_test():
    tested = {ARCHITECTURES.get(family, family) for family in FAMILIES}
    assert set(_BUILDERS) == set(GGUF_ARCHITECTURES) == tested


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_its_dequantized_original(tmp_path, monkeypatch, family):
    monkeypatch.setattr(reading, "_PIECE", 2**12)  # Most tensors then take several pieces.
    contents, model = tiny(family, Type.MXFP4 if family == "gpt_oss" else Type.Q5_1)
    assert_matches(file := contents.write(tmp_path / "model.gguf"), model)
    # The plan that is made without weights counts them exactly.
    config = open_checkpoint(folder_of(file)).read_config()
    sketched, loaded = (
        named_parameters(m) for m in (sketch_module(config, mx.float32), load(file))
    )
    assert {path: sketched[path].nbytes for path in loaded} == {
        path: weight.nbytes for path, weight in loaded.items()
    }


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_floats_in_a_split_set(tmp_path, kind):
    contents, model = tiny("qwen3_5", kind)
    first = contents.write(tmp_path / "model.gguf", max_tensors=20)
    assert first.name == "model-00001-of-00003.gguf"
    assert_matches(first.with_name("model-00002-of-00003.gguf"), model)
    exact, rounded = (named_parameters(load(first, dtype)) for dtype in (mx.float32, mx.bfloat16))
    for path, weight in rounded.items():
        assert weight.dtype == (mx.float32 if path.endswith("A_log") else mx.bfloat16)
        assert mx.array_equal(weight, exact[path].astype(weight.dtype))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_5_moe"])
def test_tensors_that_the_converter_has_joined(tmp_path, family):
    contents, model = tiny(family, Type.Q8_0)
    for joined, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "attn_qkv": ("attn_q", "attn_k", "attn_v"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }.items():
        for name in [name for name in contents.tensors if f".{parts[0]}." in name]:
            values = [contents.tensors.pop(name.replace(parts[0], part)) for part in parts]
            both = np.concatenate(values, axis=int("exps" in name))
            contents.tensors[name.replace(parts[0], joined)] = both
    assert_matches(contents.write(tmp_path / "model.gguf"), model)


def _renamed(named, *pairs):
    for pattern, replacement in pairs:
        named = {re.sub(pattern, replacement, name): value for name, value in named.items()}
    return named


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3", "qwen3_5", "ministral3", "gemma4_moe"])
def test_files_from_ollamas_own_converter(tmp_path, family):
    changes = {"num_hidden_layers": 34, "width": 32} if family == "gemma3" else {}
    contents, model = tiny(family, **changes)
    metadata = _renamed(
        contents.metadata,
        ("^gpt-oss", "gptoss"),
        ("gemma3.rope.freq_base$", "gemma3.rope.global.freq_base"),
        ("gemma3.rope.freq_base_swa", "gemma3.rope.local.freq_base"),
        ("attention.temperature_scale", "rope.scaling_beta"),
        ("yarn_log_multiplier", "mscale_all_dim"),
    )
    left_out = r"gemma3\.(rope\.scaling|attention\.layer_norm)|gptoss\.rope\.scaling\.type"
    contents.metadata = {key: v for key, v in metadata.items() if not re.match(left_out, key)}
    contents.metadata["tokenizer.ggml.tokens"].append("<image_soft_token>")
    contents.metadata[f"{metadata['general.architecture']}.vision.longest_edge"] = 2**24
    pairs = [(r"(ssm_dt|attn_sinks)\.\w+", r"\1"), ("down_exps.scale", "gate_inp.per_expert_scale")]
    if family == "gpt_oss":
        contents.metadata["general.architecture"] = "gptoss"
        pairs += [("attn_output", "attn_out"), ("post_attention_norm", "ffn_norm")]
    if family == "qwen3_5":
        contents.metadata["qwen35.attention.head_count_kv"] = [0, 0, 0, 2]
    towers = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.0.weight"), np.ones((2, 32), np.float32))
    contents.tensors = _renamed(contents.tensors, *pairs) | towers
    assert_matches(contents.write(tmp_path / "sha256-0a1b"), model, 1e-3 if changes else 1e-4)


def test_ollamas_smallest_gemma3_has_no_cap_and_gets_a_chat_template(tmp_path):
    contents, _ = tiny("gemma3", num_hidden_layers=26, width=32)
    del contents.metadata["tokenizer.chat_template"]
    contents.metadata |= {
        "gemma3.final_logit_softcapping": 30.0,
        "tokenizer.ggml.bos_token_id": 257,
    }
    folder = folder_of(contents.write(tmp_path / "sha256-0a1b"), needs_tokenizer=True)
    assert check_config(open_checkpoint(folder).read_config(), False) is None
    turns = {"system": "Be brief.", "user": "Hi ", "assistant": "Yes?"}
    chat = [{"role": role, "content": text} for role, text in (*turns.items(), ("user", "Bye"))]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) == (
        "<|im_start|><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nYes?"
        "<end_of_turn>\n<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )


def test_the_header_is_what_the_gguf_package_reads(tmp_path):
    file = tiny("gemma4", Type.Q4_0)[0].write(tmp_path / "model.gguf")
    with file.open("rb") as stream:
        ours, theirs = read_header(stream, file), gguf.GGUFReader(file)
    fields = {k: field.contents() for k, field in theirs.fields.items() if k[:5] != "GGUF."}
    assert ours.metadata == {key: pytest.approx(value) for key, value in fields.items()}
    assert ours.tensors == {
        each.name: (file, each.data_offset, tuple(each.shape[::-1]), each.tensor_type)
        for each in theirs.tensors
    }


def test_loading_holds_no_weight_twice_and_reads_none_that_was_dropped(tmp_path):
    file = tiny("llama", Type.Q4_0, width=256)[0].write(tmp_path / "model.gguf")
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    module = build_module(open_checkpoint(folder_of(file)), mx.bfloat16)
    del module.model.layers[1]
    read_weights(module, progress=False)
    assert weight_bytes(module) <= mx.get_peak_memory() - before < 1.1 * weight_bytes(module)


def test_a_slice_that_was_taken_before_the_read_gets_its_values(tmp_path):
    """Tensor parallelism does this."""
    file = tiny("llama", Type.Q4_0)[0].write(tmp_path / "model.gguf")
    module = build_module(open_checkpoint(folder_of(file)), mx.float32)
    module.lm_head.update({n: mx.contiguous(w[9:]) for n, w in module.lm_head.parameters().items()})
    read_weights(module, progress=False)
    for name, whole in load(file).lm_head.parameters().items():
        assert mx.array_equal(module.lm_head[name], whole[9:])


def test_the_fingerprint_follows_the_weights_and_not_the_place(tmp_path):
    contents, _ = tiny("qwen2")
    files = [contents.write(tmp_path / "a.gguf"), contents.write(tmp_path / "b.gguf", 10)]
    contents.tensors["output_norm.weight"] += 1
    files.append(contents.write(tmp_path / "c.gguf"))
    first, moved, changed = (open_checkpoint(folder_of(file)).fingerprint() for file in files)
    assert first == moved != changed
