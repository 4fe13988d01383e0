"""SmolLM2-135M-Instruct at 4 bits, through a real `vllm serve` and the OpenAI client."""

import re
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import mlx.core as mx
import mlx_lm
import openai
import pytest
from huggingface_hub import snapshot_download
from vllm import SamplingParams

from tests.support.backends import BACKENDS
from tests.support.engine import engine, reference_logits
from tests.support.server import SMOL, serving

TEXTS = ["The capital of France is", "Water boils at", "One, two, three, four, five, six,"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello!"}]
GREEDY = {
    "model": "model",
    "temperature": 0,
    "max_tokens": 6,
    "extra_body": {"return_token_ids": True},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    target = tmp_path_factory.mktemp("smol") / "4bit"
    mlx_lm.convert(source, str(target), quantize=True)
    return target


@pytest.fixture(scope="module")
def follows_mlx_lm(folder):
    model, tokenizer = mlx_lm.load(folder)
    known = {}

    def check(prompt, tokens):
        """Each token is mlx-lm's choice, or tied with it in bfloat16. Returns their text."""
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt)
        else:
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
        key = (*prompt, *tokens)
        if key not in known:
            known[key] = reference_logits(model, list(key), len(prompt))
        assert len(tokens) == GREEDY["max_tokens"]
        for logits, token in zip(known[key], tokens, strict=True):
            assert logits.max() - logits[token] <= 2 * mx.finfo(mx.bfloat16).eps * abs(logits.max())
        return tokenizer.decode(tokens)

    return check


@pytest.fixture(scope="module", params=BACKENDS)
def server(request, folder):
    with serving(folder, request.param, "--kv-cache-memory-bytes", str(2**28)) as running:
        assert f"Serving on the {request.param} backend" in running.log
        yield running


def test_completions_and_chat_at_once(server, follows_mlx_lm):
    def complete(text):
        (choice,) = server.client.completions.create(prompt=text, **GREEDY).choices
        return text, choice.token_ids, choice.text

    def stream(text):
        chunks = [
            c.choices[0]
            for c in server.client.completions.create(prompt=text, stream=True, **GREEDY)
        ]
        return text, [t for c in chunks for t in c.token_ids], "".join(c.text for c in chunks)

    def chat(messages):
        (choice,) = server.client.chat.completions.create(messages=messages, **GREEDY).choices
        return messages, choice.token_ids, choice.message.content

    def stream_chat(messages):
        reply = server.client.chat.completions.create(messages=messages, stream=True, **GREEDY)
        chunks = [chunk.choices[0] for chunk in reply]
        tokens = [token for c in chunks for token in getattr(c, "token_ids", None) or ()]
        return messages, tokens, "".join(c.delta.content or "" for c in chunks)

    calls = [
        (complete, TEXTS[0]),
        (complete, TEXTS[2]),
        (stream, TEXTS[1]),
        (chat, CHAT),
        (stream_chat, CHAT),
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(lambda call: call[0](call[1]), calls))
    for prompt, tokens, text in results:
        assert follows_mlx_lm(prompt, tokens) == text


def test_a_refused_parameter_gets_a_400(server):
    with pytest.raises(openai.BadRequestError, match="top_k"):
        server.client.completions.create(model="model", prompt="Hi", extra_body={"top_k": 2**64})


def test_echo_gives_the_same_logprobs_again(server):
    def echo():
        options = {"prompt": TEXTS[0], "echo": True, "logprobs": 1, "max_tokens": 0}
        return server.client.completions.create(model="model", **options).choices[0].logprobs

    first = echo()
    assert "".join(first.tokens) == TEXTS[0]
    assert first.token_logprobs[0] is None
    assert all(-20 < value < 0 for value in first.token_logprobs[1:])
    assert echo() == first


def test_it_drafts_copies_with_no_flag(server, follows_mlx_lm):
    text = " red, green, blue, black," * 4
    (choice,) = server.client.completions.create(prompt=text, **GREEDY).choices
    assert follows_mlx_lm(text, choice.token_ids) == choice.text
    metrics = urlopen(f"{server.url}/metrics").read().decode()
    assert float(re.search(r"spec_decode_num_accepted_tokens_total\{.*\} (.*)", metrics)[1]) > 0
    assert "Drafting: copies" in server.log
    assert not re.search(r"WARNING.*(specul|draft)", server.log)


def test_beam_search_takes_allowed_token_ids_beside_drafts(server):
    beams = {"use_beam_search": True, "allowed_token_ids": [500, 600], "return_token_ids": True}
    reply = server.client.completions.create(
        model="model", prompt="Hi", n=2, max_tokens=2, extra_body=beams
    )
    first, second = (choice.token_ids for choice in reply.choices)
    assert first != second and {*first, *second} == {500, 600}


def test_the_log_gives_the_pool_and_the_wired_limit(server):
    assert "KV pool 0.25 GiB" in server.log
    assert float(re.search(r"wired limit ([\d.]+) GiB", server.log)[1]) > 0.25
    assert "Traceback" not in server.log


def test_health_generate(server):
    assert urlopen(f"{server.url}/health_generate").status == 200


def test_the_offline_api(folder, follows_mlx_lm):
    options = {"dtype": "auto", "skip_tokenizer_init": False}
    with engine(folder, BACKENDS[-1], **options) as running:
        (output,) = running.llm.generate(TEXTS[0], SamplingParams(temperature=0, max_tokens=6))
    assert follows_mlx_lm(TEXTS[0], list(output.outputs[0].token_ids)) == output.outputs[0].text
