"""A bounded load on a real server, with a hybrid model and a pool small enough to preempt.

tests/test_soak.py runs it in full, and tests/test_uptime.py runs a short form.
"""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import mlx.core as mx
import numpy as np
import openai
import pytest
from mlx_lm.utils import load_model

from tests.support.engine import prompt
from tests.support.server import serving

CLIENTS = 16
FLAGS = (
    *("--dtype", "float32", "--max-model-len", "400", "--block-size", "16"),
    *("--num-gpu-blocks-override", "40", "--max-num-batched-tokens", "128", "--max-num-seqs", "16"),
    *("--worker-extension-cls", "tests.support.extension.Inspection"),
    *("--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"),
)
BAD = [
    {"prompt": [500]},
    {"top_k": 2**64, "temperature": 1},
    {"max_tokens": 10**6},
    {"logit_bias": {"999": 1}},
]
SAMPLED = [{"temperature": 1, "top_p": 0.9}, {"temperature": 1, "top_k": 5, "presence_penalty": 1}]


def metrics(server):
    """Return the number of preemptions, and MLX's memory in bytes by kind, from /metrics."""
    text = urlopen(f"{server.url}/metrics").read().decode()
    pattern = r'^(?:metal_memory_bytes\{kind="(\w+)"\S*|vllm:num_(preemptions)_total\S*) (\S+)$'
    return {a or b: float(value) for a, b, value in re.findall(pattern, text, re.MULTILINE)}


def rpc(server, method):
    reply = server.client.post(
        f"{server.url}/collective_rpc", body={"method": method}, cast_to=object
    )
    return reply["results"][0]


def one_request(server, index):
    """Send one request. Return its prompt and its new tokens if it is greedy, and otherwise None.

    Of every ten, two are abandoned after their first token, one is invalid, one is sampled and six
    are greedy.
    """
    rng = random.Random(index)
    tokens = prompt(rng.randrange(4), rng.choice([0, 70, 170])) + prompt(
        9 + index, rng.randint(1, 90)
    )
    count = rng.randint(2, 40)
    body = {"temperature": 0, "max_tokens": count, "ignore_eos": True, "return_token_ids": True}
    options = {"model": "model", "prompt": tokens, "timeout": 300}
    if index % 5 == 0:
        with server.client.completions.create(**options, stream=True, extra_body=body) as stream:
            next(iter(stream))
        return None
    if index % 10 == 1:
        with pytest.raises(openai.BadRequestError):
            server.client.completions.create(**options, extra_body=body | rng.choice(BAD))
        return None
    sampled = rng.choice(SAMPLED) if index % 10 == 2 else {}
    (choice,) = server.client.completions.create(**options, extra_body=body | sampled).choices
    assert (len(choice.token_ids), choice.finish_reason) == (count, "length")
    return None if sampled else (tokens, choice.token_ids)


def soak(server, folder, count):
    """Send `count` requests, check their answers and the server's memory, and return figures."""
    active, answers = [], []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for quarter in np.array_split(range(count), 4):
            answers += filter(None, clients.map(lambda i: one_request(server, int(i)), quarter))
            active.append(metrics(server)["active"])
    deadline = time.monotonic() + 30
    while int(rpc(server, "num_requests")) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert int(rpc(server, "num_requests")) == 0

    assert len(answers) >= count // 2
    model, _ = load_model(folder)
    for tokens, new in answers:
        logits = np.array(model(mx.array([tokens + new[:-1]]))[0, len(tokens) - 1 :])
        assert (logits.max(-1) - logits[range(len(new)), new] <= 1e-3).all()
    figures = metrics(server)
    assert figures["preemptions"] > 0
    assert 0 < figures["peak"] <= figures["wired"]  # The wired limit is the plan's total.
    assert 0 < active[-1] <= 1.1 * active[1]
    return {"checked": len(answers), "active by quarter": active} | figures


def soak_server(folder, backend):
    return serving(folder, backend, *FLAGS, VLLM_SERVER_DEV_MODE="1")
