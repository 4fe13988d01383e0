"""LoRA through a real `vllm serve` and client, against weights that PEFT has merged."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.lora.adapters import save_peft
from tests.support.backends import DEFAULT_BACKEND
from tests.support.server import SMOL, serving

pytestmark = pytest.mark.routes

PROMPT = "The three largest cities in Europe are"
TOKENS, TOLERANCE = 24, 1e-3
ADAPTERS = {
    "first": {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]},
    "second": {"r": 4, "target_modules": "all-linear", "use_rslora": True},
    "third": {"r": 16, "lora_alpha": 32, "target_modules": ["o_proj", "down_proj"]},
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The folder in which `merged` saves the adapters."""
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def merged(home):
    """For each name that a request may give, transformers' model with that adapter merged in."""
    models = {"model": AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()}
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        models[name] = save_peft(models["model"], home / name, seed, spread=0.02, **options)
    return models


def lora_server(home):
    """Serve the first two adapters in `home`, with room for only two."""
    flags = ["--dtype", "float32", "--max-model-len", "256", "--kv-cache-memory-bytes", "100M"]
    flags += ["--enable-lora", "--max-loras", "2", "--lora-modules"]
    flags += [f"{name}={home / name}" for name in ("first", "second")]
    return serving(SMOL, DEFAULT_BACKEND, *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")


@pytest.fixture(scope="module")
def server(home, merged):
    with lora_server(home) as server:
        yield server


def complete(server, name, stream=False):
    extra = {"return_token_ids": True, "ignore_eos": True}
    options = {"max_tokens": TOKENS, "temperature": 0, "logprobs": 0, "stream": stream}
    return server.client.completions.create(model=name, prompt=PROMPT, extra_body=extra, **options)


def error_against(model, choices):
    """Return the largest difference from `model` in the logprob of a generated token."""
    start = AutoTokenizer.from_pretrained(SMOL)(PROMPT).input_ids
    new = [token for choice in choices for token in choice.token_ids]
    served = [value for choice in choices for value in choice.logprobs.token_logprobs]
    with torch.no_grad():
        rows = model(torch.tensor([start + new])).logits[0, len(start) - 1 : -1].log_softmax(-1)
    return np.abs(rows[range(TOKENS), new].numpy() - served).max()


@pytest.fixture
def compare(merged, record_property):
    """compare(name, choices) asserts that an answer fits that adapter's weights and no others."""

    def compare(name, choices):
        errors = {key: error_against(model, choices) for key, model in merged.items()}
        error, others = errors.pop(name), min(errors.values())
        record_property(
            name, f"logprobs within {error:.1e} of its weights, {others:.1e} of others'"
        )
        assert error < TOLERANCE and others > 10 * TOLERANCE, name

    return compare


def post(server, verb, name, path=None):
    body = {"lora_name": name} | ({"lora_path": str(path)} if path else {})
    return httpx.post(f"{server.url}/v1/{verb}_lora_adapter", json=body, timeout=120)


def steps(server):
    lines = httpx.get(f"{server.url}/metrics").text.splitlines()
    name = "vllm:iteration_tokens_total_count"
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def listed(server):
    return {model.id for model in server.client.models.list()}


def test_two_adapters_and_the_base_share_a_batch(server, compare, record_property):
    names, before = ("model", "first", "second"), steps(server)
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda name: complete(server, name), names))
    taken = steps(server) - before
    record_property(f"steps for 3 requests of {TOKENS} tokens", f"{taken:.0f}")
    assert TOKENS <= taken < 2 * TOKENS
    for name, answer in zip(names, answers, strict=True):
        compare(name, answer.choices)


def test_an_adapter_of_the_wrong_shape_fails_alone(
    server, home, tmp_path, compare, record_property
):
    folder = shutil.copytree(home / "first", tmp_path / "narrow")
    weights = load_file(home / "first" / "adapter_model.safetensors")
    narrow = {k: v[:, :100].contiguous() if "lora_A" in k else v for k, v in weights.items()}
    save_file(narrow, folder / "adapter_model.safetensors")
    stream = complete(server, "first", stream=True)
    chunks = [next(stream)]
    answer = post(server, "load", "narrow", folder)
    chunks += stream
    record_property("refusal", f"{answer.status_code} {answer.text}")
    assert answer.is_error and "wrong shape" in answer.text
    compare("first", [chunk.choices[0] for chunk in chunks])
    assert listed(server) == {"model", "first", "second"}


def test_a_missing_folder_gets_404(server, tmp_path):
    assert post(server, "load", "absent", tmp_path / "absent").status_code == 404
    assert listed(server) == {"model", "first", "second"}


def test_adapters_load_outlive_their_files_and_unload(home, tmp_path, compare):
    copies = shutil.copytree(home, tmp_path / "adapters")
    with lora_server(copies) as server:
        assert post(server, "load", "third", copies / "third").is_success
        shutil.rmtree(copies)  # With room for two, the third evicts one whose files are gone.
        for name in ("third", "second", "first"):
            compare(name, complete(server, name).choices)
        assert post(server, "unload", "third").is_success
        assert listed(server) == {"model", "first", "second"}
        with pytest.raises(openai.NotFoundError):
            complete(server, "third")
