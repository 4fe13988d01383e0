import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import model_info
from mlx.utils import tree_flatten
from vllm import EngineArgs

from metal_plugin.models.checkpoint import fetch_checkpoint, open_checkpoint
from metal_plugin.models.loading import build_module
from tests.support import tiny
from tests.support.architectures import VOCAB, config_for
from tests.support.engine import engine, prompt
from tests.support.server import SMOL

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, YARN], ids=["plain", "yarn"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_checkpoint_saved_by_transformers_matches_it(tmp_path, model_type, rope):
    sizes = config_for("llama", max_position_embeddings=64, initializer_range=0.2)
    del sizes["model_type"], sizes["rope_theta"]
    config = transformers.AutoConfig.for_model(
        model_type, **sizes, rope_parameters=rope | {"rope_theta": 50.0}
    )
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    theirs.save_pretrained(tmp_path)
    tokens = [prompt(0, 40)]
    ours = build_module(open_checkpoint(tmp_path), mx.float32)(mx.array(tokens))
    expected = theirs(torch.tensor(tokens)).logits.detach().numpy()
    np.testing.assert_allclose(np.array(ours), expected, atol=1e-3)


def test_hf_overrides_reach_the_model(checkpoint):
    with engine(checkpoint("llama"), hf_overrides={"rope_theta": 30.0}) as running:
        running.folder = checkpoint("llama", rope_theta=30.0)
        running.check([prompt(0, 20)])


@pytest.mark.parametrize(("flag", "dtype"), [("auto", mx.float16), ("bfloat16", mx.bfloat16)])
def test_a_quantized_checkpoint_whose_config_names_another_dtype(tmp_path, flag, dtype):
    quantization = {"group_size": 32, "bits": 4}
    config = config_for("qwen3", torch_dtype="bfloat16", quantization=quantization)
    model = tiny.build(config)
    model.set_dtype(mx.float16)
    nn.quantize(model, **quantization)
    config["quantization_config"] = quantization
    tiny.write(tmp_path, config, dict(tree_flatten(model.parameters())))
    with engine(tmp_path, dtype=flag) as running:
        assert running.model.layers[0].layout.dtype == dtype
        running.check([prompt(0, 20)], tolerance=0.08)


def test_a_hub_model_downloads_to_the_chosen_folder_and_then_works_offline(tmp_path, monkeypatch):
    revision = model_info(SMOL).sha
    config = EngineArgs(SMOL, revision=revision, download_dir=str(tmp_path)).create_engine_config()
    folder = fetch_checkpoint(config, config.model_config).folder
    assert folder.is_relative_to(tmp_path)
    assert folder.name == revision
    assert json.loads((folder / "config.json").read_text())["model_type"] == "llama"
    assert [file.name for file in folder.rglob("*.safetensors")] == ["model.safetensors"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    config = EngineArgs(SMOL, revision=revision, download_dir=str(tmp_path)).create_engine_config()
    assert fetch_checkpoint(config, config.model_config).folder == folder


def test_a_release_that_also_has_mistrals_own_layout(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("mistral"), tmp_path / "model")
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    (folder / "params.json").write_text('{"dim": 64}')
    with engine(folder) as running:
        running.check([prompt(0, 9)])


def test_an_architecture_that_only_mlx_lm_knows(tmp_path):
    name = "iquestloopcoder"
    assert name not in transformers.CONFIG_MAPPING
    config = config_for(name, architectures=["UnheardOfForCausalLM"])
    tiny.write(tmp_path, config, dict(tree_flatten(tiny.build(config).parameters())))
    with engine(tmp_path, max_model_len=None) as running:
        assert running.llm.model_config.max_model_len == config["max_position_embeddings"]
        running.check([prompt(0, 20)])


@pytest.mark.parametrize("vision", [False, True], ids=["text-only", "whole"])
@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4"])
def test_a_vision_wrapper_serves_text(checkpoint, tmp_path, model_type, vision):
    config = config_for(model_type) | {"vision_config": {"hidden_size": 64}, "image_token_id": 2}
    weights = mx.load(checkpoint(model_type) / "model.safetensors")
    if vision:
        weights["vision_tower.patch_embed.proj.weight"] = mx.ones((64, 2, 4, 4, 3))
        for name in ("preprocessor_config", "processor_config", "video_preprocessor_config"):
            (tmp_path / f"{name}.json").write_text('{"processor_class": "AbsentProcessor"}')
    tiny.write(tmp_path, config, weights)
    tiny_tokenizer = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w0")
    tokenizers.Tokenizer(tiny_tokenizer).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    with engine(tmp_path, skip_tokenizer_init=False) as running:
        running.folder = checkpoint(model_type)
        running.check([prompt(0, 30)])


def test_gpt2_as_transformers_saves_it(tmp_path):
    config = transformers.GPT2Config(vocab_size=128, n_embd=32, n_layer=2, n_head=2, n_ctx=1024)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    theirs.save_pretrained(tmp_path)
    tokens = [prompt(0, 10)]
    ours = build_module(open_checkpoint(tmp_path), mx.float32)(mx.array(tokens))
    expected = theirs(torch.tensor(tokens)).logits.detach().numpy()
    np.testing.assert_allclose(np.array(ours), expected, atol=1e-4)
