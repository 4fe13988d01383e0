"""LoRA through a real `vllm serve` and client, against weights that PEFT has merged.

Run: python -m tests.routes.lora
"""

import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.lora.adapters import save_peft
from tests.support.server import SMOL, serving

PROMPT = "The three largest cities in Europe are"
TOKENS, TOLERANCE = 24, 1e-3
ADAPTERS = {
    "first": {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]},
    "second": {"r": 4, "target_modules": "all-linear", "use_rslora": True},
    "third": {"r": 16, "lora_alpha": 32, "target_modules": ["o_proj", "down_proj"]},
}
failures = []


def report(passed, text):
    print("ok    " if passed else "FAILED", text, flush=True)
    if not passed:
        failures.append(text)


def complete(server, name, stream=False):
    extra = {"return_token_ids": True, "ignore_eos": True}
    options = {"max_tokens": TOKENS, "temperature": 0, "logprobs": 0, "stream": stream}
    return server.client.completions.create(model=name, prompt=PROMPT, extra_body=extra, **options)


def error_against(model, choices):
    """The largest difference in the log-probability of a generated token."""
    start = AutoTokenizer.from_pretrained(SMOL)(PROMPT).input_ids
    new = [token for choice in choices for token in choice.token_ids]
    served = [value for choice in choices for value in choice.logprobs.token_logprobs]
    with torch.no_grad():
        rows = model(torch.tensor([start + new])).logits[0, len(start) - 1 : -1].log_softmax(-1)
    return np.abs(rows[range(TOKENS), new].numpy() - served).max()


def compare(name, choices, merged):
    own = error_against(merged[name], choices)
    others = min(error_against(model, choices) for key, model in merged.items() if key != name)
    text = f"{name}: log-probabilities within {own:.1e} of its weights, {others:.1e} of others'"
    report(own < TOLERANCE and others > 10 * TOLERANCE, text)


def post(server, verb, name, path=None):
    body = {"lora_name": name} | ({"lora_path": str(path)} if path else {})
    return httpx.post(f"{server.url}/v1/{verb}_lora_adapter", json=body, timeout=120)


def steps(server):
    lines = httpx.get(f"{server.url}/metrics").text.splitlines()
    name = "vllm:iteration_tokens_total_count"
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def one_batch(server, merged):
    names, before = ("model", "first", "second"), steps(server)
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda name: complete(server, name), names))
    taken = steps(server) - before
    report(TOKENS <= taken < 2 * TOKENS, f"3 requests of {TOKENS} tokens took {taken:.0f} steps")
    for name, answer in zip(names, answers, strict=True):
        compare(name, answer.choices, merged)


def wrong_shape(server, home, merged):
    folder = shutil.copytree(home / "first", home / "narrow")
    weights = load_file(home / "first" / "adapter_model.safetensors")
    narrow = {k: x[:, :100].contiguous() if "lora_A" in k else x for k, x in weights.items()}
    save_file(narrow, folder / "adapter_model.safetensors")
    stream = complete(server, "first", stream=True)
    chunks = [next(stream)]
    answer = post(server, "load", "narrow", folder)
    report(answer.is_error and "wrong shape" in answer.text, f"{answer.status_code} {answer.text}")
    compare("first", [chunk.choices[0] for chunk in (*chunks, *stream)], merged)
    answer = post(server, "load", "absent", home / "absent")
    report(answer.status_code == 404, f"a missing folder gets {answer.status_code}")


def at_run_time(server, home, merged):
    report(post(server, "load", "third", home / "third").is_success, "third is loaded")
    for name in ADAPTERS:  # With room for two, a third evicts one whose files are gone.
        shutil.rmtree(home / name)
    for name in ("third", "second", "first"):
        compare(name, complete(server, name).choices, merged)
    report(post(server, "unload", "third").is_success, "third is unloaded")
    listed = {model.id for model in server.client.models.list()}
    report(listed == {"model", "first", "second"}, f"the server lists {sorted(listed)}")
    try:
        complete(server, "third")
        report(False, "third still answers")
    except openai.NotFoundError:
        report(True, "third gets 404")


def main(home):
    merged = {"model": AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()}
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        merged[name] = save_peft(merged["model"], home / name, seed, spread=0.02, **options)
    flags = ["--dtype", "float32", "--max-model-len", "256", "--kv-cache-memory-bytes", "100M"]
    flags += ["--enable-lora", "--max-loras", "2", "--lora-modules"]
    flags += [f"{name}={home / name}" for name in ("first", "second")]
    backend = os.environ["METAL_PLUGIN_BACKEND"]
    with serving(SMOL, backend, *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as server:
        one_batch(server, merged)
        wrong_shape(server, home, merged)
        at_run_time(server, home, merged)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
    sys.exit(bool(failures))
