"""Flags, checkpoints and requests that we cannot serve are refused by name."""

import json
import shutil

import pytest
from vllm import EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError

from tests.support.engine import DEFAULTS, engine, prompt


def configure(folder, **options):
    return EngineArgs(str(folder), **DEFAULTS | options).create_engine_config()


@pytest.mark.parametrize(
    "option",
    [
        {"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 2}},
        {"kv_cache_dtype": "fp8"},
        {"cpu_offload_gb": 1},
        {"quantization": "fp8"},
        {"load_format": "dummy"},
        {"use_fp64_gumbel": True},
        {"attention_backend": "FLASH_ATTN"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_flags(checkpoint, option):
    flag = "--" + next(iter(option)).replace("_", "-")
    with pytest.raises(ValueError, match=f"does not support.*{flag}"):
        configure(checkpoint("llama", architectures=["LlamaForCausalLM"]), **option)


@pytest.mark.parametrize(
    "option",
    [{"attention_backend": "FLASH_ATTN"}, {"attention_config": {"backend": "TRITON_ATTN"}}],
)
def test_an_attention_backend_where_vllm_chooses_one_too(checkpoint, option):
    folder = checkpoint("gemma4", architectures=["Gemma4ForConditionalGeneration"])
    with pytest.raises(ValueError, match="does not support --attention-backend"):
        configure(folder, **option)
    assert configure(folder, attention_backend="auto").model_config.model == str(folder)


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "model")


def test_a_missing_folder(tmp_path):
    with pytest.raises((ValueError, OSError), match=f"{tmp_path}/absent"):
        configure(tmp_path / "absent")


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_truncated_weights_file(folder, kept):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{file} is truncated"):
        configure(folder)


def test_a_missing_shard(folder):
    (folder / "model.safetensors").rename(folder / "model-00002-of-00002.safetensors")
    with pytest.raises(ValueError, match=r"model-00001-of-00002\.safetensors is missing"):
        configure(folder)


def test_an_unknown_architecture(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"no model for the architecture.*NovelForCausalLM.*novel"):
        configure(folder)


REQUESTS = {"routed_experts_prompt_start": 1, "watermarking": True, "seed": 2**64, "top_k": 2**64}


def test_a_refused_request_fails_alone(checkpoint):
    with engine(checkpoint("llama")) as running:
        for name, value in REQUESTS.items():
            with pytest.raises(VLLMValidationError, match=f"`{name}`"):
                running.generate([prompt(0, 4)], SamplingParams(**{name: value}))
        for tokens in ([-1], [10**6]):
            with pytest.raises((ValueError, VLLMValidationError), match=r"negative|vocabulary"):
                running.generate([tokens])
        running.check([prompt(0, 4)])
