"""Each format is written from its definition, served, and held to its dequantized original."""

import json
import re
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model, quantize_model
from safetensors.torch import save_file
from vllm import EngineArgs
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack, pack_cols

from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.loading import build_module
from tests.support import tiny
from tests.support.architectures import config_for
from tests.support.engine import DEFAULTS, engine, prompt

SIZES = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 192}
# Every expert is chosen, so that rounding cannot change the routing.
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 4}
CHANGES = {
    "qwen3": SIZES,
    "qwen3_moe": SIZES | EXPERTS,
    "qwen3_5_moe": SIZES | EXPERTS | {"layer_types": ["linear_attention", "full_attention"]},
    "kimi_k2": SIZES | EXPERTS | {"q_lora_rank": 64, "kv_lora_rank": 64},
}


def published(model_type):
    """A config and its weights as transformers lays them out: experts apart, and MLA's fused."""
    config, weights = config_for(model_type, **CHANGES[model_type]), {}
    parameters = dict(tree_flatten(tiny.build(config).parameters()))
    for name, weight in parameters.items():
        if "switch_mlp" in name:
            weights |= {name.replace("switch_mlp", f"experts.{i}"): w for i, w in enumerate(weight)}
        elif "embed_q" in name and "unembed" not in name:
            values = parameters[name.replace("embed_q", "unembed_out")]
            fused = mx.concatenate([weight.swapaxes(1, 2), values], axis=1)
            weights[name.replace("embed_q", "kv_b_proj")] = fused.flatten(0, 1)
        elif "unembed_out" not in name:
            weights[name] = weight
    return config, {name: torch.tensor(np.array(weight)) for name, weight in weights.items()}


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def quantized(folder, model_type, settings, encode):
    """The checkpoint's folder, and its dequantized original's."""
    config, original = published(model_type)
    stored = dict(original)
    for name in [name for name in original if re.search(r"_proj\w*\.weight", name)]:
        parts, original[name] = encode(stored.pop(name))
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    if model_type == "qwen3_5_moe":  # mlx-lm reads this model's experts only when stacked.
        for name in [name for name in original if ".experts.0." in name]:
            experts = [original.pop(name.replace("experts.0", f"experts.{i}")) for i in range(4)]
            original[name.replace("experts.0", "switch_mlp")] = torch.stack(experts)
    return (
        write(folder / "quantized", config | {"quantization_config": settings}, stored),
        write(folder / "original", config, original),
    )


def check(folder, original, tolerance):
    """Returns the served model."""
    with engine(folder) as running:
        running.folder = original
        running.check([prompt(0, 20)], tolerance=tolerance)
        return running.worker.get_model()


def integers(weight, bits, group, symmetric=False):
    """Levels [outputs, inputs]; scales and zero points [outputs, groups]; what they stand for."""
    groups = torch.arange(weight.shape[1]) // (group if group > 0 else weight.shape[1])
    peaks = torch.stack([weight[:, groups == g].abs().amax(1) for g in groups.unique()], 1)
    scales = (peaks / 2 ** (bits - 1)).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.int32)
    if not symmetric:
        zeros += torch.randint(-1, 2, zeros.shape, generator=torch.Generator().manual_seed(0))
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).int()
    return levels, scales, zeros, (levels - zeros[:, groups]) * scales[:, groups].float()


def awq(group):
    def encode(weight):
        levels, scales, zeros, original = integers(weight, 4, group)
        qweight, qzeros = (awq_pack(part.T, 4, *part.T.shape) for part in (levels, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, original

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}, encode


def gptq(bits, group, layout="gptq", order=torch.clone):
    def encode(weight):
        levels, scales, zeros, original = integers(weight, bits, group)
        zeros = zeros.T - int(layout == "gptq")
        inputs = torch.arange(weight.shape[1], dtype=torch.int32)
        return {
            "qweight": gptq_pack(levels.T, bits, *levels.T.shape),
            "qzeros": pack_cols(zeros, bits, *zeros.shape),
            "scales": scales.T,
            "g_idx": order(inputs // group if group > 0 else 0 * inputs),
            "bias": torch.zeros(len(weight)),
        }, original

    settings = {"bits": bits, "group_size": group, "checkpoint_format": layout}
    return {"quant_method": "gptq", "desc_act": group == -1} | settings, encode


def compressed(layout, **scheme):
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def packed(bits, group, symmetric):
    def pack(values, axis):
        return pack_to_int32((values - 2 ** (bits - 1)).to(torch.int8), bits, axis)

    def encode(weight):
        levels, scales, zeros, original = integers(weight, bits, group, symmetric)
        parts = {"weight_packed": pack(levels, 1), "weight_scale": scales}
        parts["weight_shape"] = torch.tensor(weight.shape)
        return parts | ({} if symmetric else {"weight_zero_point": pack(zeros, 0)}), original

    scheme = {"type": "int", "num_bits": bits, "group_size": group, "symmetric": symmetric}
    return compressed("pack-quantized", **scheme), encode


INTEGERS = {
    "awq": ("qwen3", *awq(64)),
    "awq-experts": ("qwen3_moe", *awq(32)),
    "awq-latent": ("kimi_k2", *awq(32)),
    "gptq-ragged-groups": ("qwen3", *gptq(4, 128)),
    "gptq-8-bit-channels": ("qwen3", *gptq(8, -1)),
    "gptq-v2-2-bit": ("qwen3", *gptq(2, 32, "gptq_v2")),
    "gptq-experts": ("qwen3_moe", *gptq(4, 64)),
    "packed-latent": ("kimi_k2", *packed(4, 32, symmetric=True)),
    "packed-8-bit-zeros": ("qwen3", *packed(8, 64, symmetric=False)),
    "packed-3-bit-zeros": ("qwen3", *packed(3, 32, symmetric=False)),
}


@pytest.mark.parametrize("case", INTEGERS)
def test_integer_formats_are_exact(tmp_path, case):
    check(*quantized(tmp_path, *INTEGERS[case]), tolerance=1e-4)


def fp8(scale_name, block):
    def encode(weight):
        values, original, scales = weight.to(torch.float8_e4m3fn), weight.clone(), []
        height, width = block[0] or len(weight), block[1] or weight.shape[1]
        for row in range(0, len(weight), height):
            scales.append([])
            for column in range(0, weight.shape[1], width):
                tile = slice(row, row + height), slice(column, column + width)
                # Scales of unlike sizes, so that one applied to the wrong tile shows.
                scale = weight[tile].abs().max() / 448 * (1 + (row // height + column // width) % 3)
                values[tile] = (weight[tile] / scale).to(values.dtype)
                original[tile] = values[tile].float() * scale
                scales[-1].append(scale)
        parts = {scale_name: torch.tensor(scales), "input_scale": torch.ones(1)}
        return parts | {"weight": values}, original

    return encode


CHANNELS = compressed("float-quantized", type="float", num_bits=8, strategy="channel")
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
FLOATS = {
    "channels": ("qwen3", CHANNELS, fp8("weight_scale", (1, None))),
    "tensors": ("qwen3", {"quant_method": "fp8"}, fp8("weight_scale", (None, None))),
    **{
        f"blocks-{model_type}": (model_type, BLOCKS, fp8("weight_scale_inv", (128, 128)))
        for model_type in ("qwen3", "kimi_k2", "qwen3_5_moe")
    },
}


@pytest.mark.parametrize("case", FLOATS)
def test_fp8_is_held_at_about_8_bits(tmp_path, case):
    folder, original = quantized(tmp_path, *FLOATS[case])
    served = dequantize_model(check(folder, original, tolerance=0.06))
    expected = dict(tree_flatten(build_module(open_checkpoint(original), mx.float32).parameters()))
    for name, weight in tree_flatten(served.parameters()):
        assert mx.linalg.norm(weight - expected[name]) <= 0.007 * mx.linalg.norm(weight), name

    def projections(module):
        return [w for name, w in tree_flatten(module.parameters()) if "_proj" in name]

    held = projections(build_module(open_checkpoint(folder), mx.bfloat16))
    plain = projections(build_module(open_checkpoint(original), mx.bfloat16))
    assert 8 <= 8 * sum(w.nbytes for w in held) / sum(w.size for w in plain) <= 8.6


def mixed_bits():
    bits = iter([2, 3, 4, 5, 6, 8] * 3)
    return lambda path, module: {"bits": next(bits), "group_size": 32}


@pytest.mark.parametrize(
    "options",
    [
        *({"bits": bits, "group_size": 64} for bits in (2, 3, 4, 5, 6, 8)),
        {"bits": 4, "group_size": 64, "quant_predicate": mixed_bits()},
        *({"bits": None, "group_size": None, "mode": m} for m in ("mxfp4", "nvfp4", "mxfp8")),
    ],
    ids=lambda o: "mixed" if "quant_predicate" in o else str(o["bits"] or o["mode"]),
)
def test_mlx_formats(tmp_path, options):
    config = config_for("qwen3", **SIZES)
    model, saved = quantize_model(tiny.build(config), config, **options)
    folder = tiny.write(tmp_path / "quantized", saved, dict(tree_flatten(model.parameters())))
    model = dequantize_model(model)
    model.set_dtype(mx.float32)
    original = tiny.write(tmp_path / "original", config, dict(tree_flatten(model.parameters())))
    served = check(folder, original, tolerance=1e-4)
    assert isinstance(served.lm_head, nn.QuantizedLinear)


@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8"])
def test_a_quant_method_that_mlx_lm_reads_is_left_to_it(tmp_path, mode):
    config = config_for("qwen3", quantization_config={"quant_method": mode})
    model = tiny.build(config)
    nn.quantize(model, mode=mode)
    tiny.write(tmp_path, config, dict(tree_flatten(model.parameters())))
    tokens = mx.array([prompt(0, 8)])
    assert mx.array_equal(
        build_module(open_checkpoint(tmp_path), mx.float32)(tokens), model(tokens)
    )


REFUSED = {
    "bitsandbytes": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    "bitsandbytes checkpoints": {"load_in_8bit": True},
    "hqq": {"quant_method": "hqq"},
    "no quant_method": {"bits": 4},
    "GPTQ with act-order": gptq(4, 64)[0] | {"desc_act": True},
    "GPTQ in the marlin": gptq(4, 64, "marlin")[0],
    "group size of 16": gptq(4, 16)[0],
    "AWQ at 4 bits in the gemv": awq(64)[0] | {"version": "gemv"},
    "e5m2": BLOCKS | {"fmt": "e5m2"},
    "int-quantized": compressed("int-quantized", type="int", num_bits=8),
    "nvfp4-pack-quantized": compressed("nvfp4-pack-quantized", type="float", num_bits=4),
    "actorder": compressed("pack-quantized", type="int", num_bits=4, actorder="group"),
    "transform_config": CHANNELS | {"transform_config": {"config_groups": {"R1": {}}}},
}


def assert_refused(model, name):
    with pytest.raises(ValueError, match=rf"does not support .*{name}.*mlx_lm\.convert"):
        EngineArgs(str(model), **DEFAULTS).create_engine_config()


@pytest.mark.parametrize("name", REFUSED)
def test_a_format_is_refused_by_its_config_alone(tmp_path, name):
    config = config_for("qwen3", quantization_config=REFUSED[name])
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_refused(tmp_path, name)


def test_a_format_declared_beside_the_config_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_for("qwen3")))
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_refused(tmp_path, "modelopt FP8")


@pytest.mark.parametrize(
    ("settings", "encode", "message"),
    [
        (*gptq(4, 32, order=lambda groups: groups.roll(1)), "act-order"),
        (BLOCKS, fp8("weight_scale_inv", (32, 32)), "scales do not fit"),
        (
            None,
            lambda w: ({"weight": w.to(torch.float8_e4m3fn)}, w),
            "8-bit weights with no scales",
        ),
    ],
    ids=["act-order", "blocks", "bare-fp8"],
)
def test_weights_that_belie_their_config_are_refused(tmp_path, settings, encode, message):
    folder, _ = quantized(tmp_path, "qwen3", settings, encode)
    with pytest.raises(ValueError, match=message):
        build_module(open_checkpoint(folder), mx.float32)


LOAD = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
from pathlib import Path
import mlx.core as mx
from metal_plugin.models.checkpoint import open_checkpoint
from metal_plugin.models.loading import build_module, read_weights
module = build_module(open_checkpoint(Path(sys.argv[1])), mx.float32)
read_weights(module, progress=True)
print(module(mx.array([[1, 2]])).sum().item())
"""


def test_300_shards_load_under_a_limit_of_256_open_files(tmp_path):
    config = config_for("llama", num_hidden_layers=33)
    model = tiny.build(config)
    weights = tree_flatten(model.parameters())
    assert len(weights) == 300
    (tmp_path / "config.json").write_text(json.dumps(config))
    for index, (name, weight) in enumerate(weights, 1):
        mx.save_safetensors(tmp_path / f"model-{index:05}-of-00300.safetensors", {name: weight})
    run = subprocess.run([sys.executable, "-c", LOAD, tmp_path], capture_output=True, text=True)
    assert "Loading weights: 100%" in run.stderr
    assert float(run.stdout) == pytest.approx(model(mx.array([[1, 2]])).sum().item())
