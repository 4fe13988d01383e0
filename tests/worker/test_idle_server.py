"""Idle release through a real server."""

import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx
import numpy as np
import psutil
import pytest

from metal_plugin.memory.claims import MemoryClaim
from tests.lora.adapters import save_mlx
from tests.pooling import support as pooling
from tests.support import disk_cache
from tests.support.backends import BACKENDS
from tests.support.engine import prompt
from tests.support.idle import idle_flags, vitals, wait_for
from tests.support.server import SMOL, serving

pytestmark = pytest.mark.slow

CYCLES, IDLE_SECONDS, POOL = 200, 0.1, 2**26
KEY = {"Authorization": "Bearer none"}


@pytest.fixture(scope="module")
def server(checkpoint):
    flags = ("--dtype=float32", "--max-model-len=512", f"--kv-cache-memory-bytes={POOL}")
    flags += ("--tokenizer", SMOL, "--api-key=none", "--no-log-error-stack")
    flags += idle_flags(IDLE_SECONDS)
    folder = checkpoint("qwen3_5", vocab_size=49152)
    # The development mode only adds the routes of vLLM's own sleep.
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with serving(folder, BACKENDS[-1], *flags, **variables) as server:
        yield server
        assert "Traceback" not in server.log


def complete(server, seed=0, stream=False, delay=0):
    time.sleep(delay)
    reply = server.client.completions.create(
        model="model",
        prompt=prompt(seed, 9),
        temperature=0,
        max_tokens=3,
        stream=stream,
        timeout=120,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )
    return [token for part in (reply if stream else [reply]) for token in part.choices[0].token_ids]


def post(server, path, headers=KEY, **body):
    return httpx.post(f"{server.url}{path}", json=body or None, headers=headers, timeout=60)


def test_what_wakes_it_and_what_does_not(server):
    expected = complete(server)
    wait_for(server, "released")
    for path in ("/health", "/health_generate", "/v1/models"):
        assert httpx.get(f"{server.url}{path}", headers=KEY).status_code == 200
    assert httpx.get(f"{server.url}/is_sleeping").json() == {"is_sleeping": False}
    assert post(server, "/tokenize", prompt="a").status_code == 200
    assert post(server, "/v1/completions", headers={}, prompt="a").status_code == 401
    assert post(server, "/v1/idle/release", headers={}).status_code == 401
    assert post(server, "/v1/idle/release").json() == {"state": "released"}

    other = MemoryClaim("another engine")
    other.publish(2**50, is_allocated=False)
    messages = [{"role": "user", "content": "a"}]
    refusals = [
        post(server, path, model="model", messages=messages, max_tokens=1, stream=True)
        for path in ("/v1/chat/completions", "/v1/messages")
    ]
    other.withdraw()
    for refusal in refusals:
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (
            503,
            "insufficient_memory",
        )
    assert vitals(server)[0] == "released" and complete(server) == expected

    wait_for(server, "released")
    responses = server.client.responses
    reply = responses.create(model="model", input="a", background=True, max_output_tokens=16)
    wait_for(server, "released")
    assert responses.retrieve(reply.id).usage.output_tokens > 0

    assert post(server, "/sleep").status_code == 200
    with ThreadPoolExecutor(1) as client:
        waiting = client.submit(complete, server)
        time.sleep(10 * IDLE_SECONDS)
        assert not waiting.done() and vitals(server)[1]["active"] < 0.01 * POOL
        assert post(server, "/wake_up").status_code == 200
        assert waiting.result() == expected
    wait_for(server, "released")


def test_200_cycles_with_requests_racing_each_edge(server, record_property):
    rng, expected = random.Random(0), [complete(server, seed) for seed in range(4)]
    parent = psutil.Process(server.process.pid)
    processes, held, rss, met = [parent, *parent.children(recursive=True)], [], [], Counter()

    def race(*delays):
        seeds = [rng.randrange(len(expected)) for _ in delays]
        replies = [
            clients.submit(complete, server, seed, rng.random() < 0.5, delay)
            for seed, delay in zip(seeds, delays, strict=True)
        ]
        assert [reply.result() for reply in replies] == [expected[seed] for seed in seeds]

    with ThreadPoolExecutor(3) as clients:
        for _ in range(CYCLES):
            wait_for(server, "released")
            memory = vitals(server)[1]
            held.append(memory["active"] + memory["cached"])
            assert held[-1] < 0.01 * POOL and not memory["wired"]  # The plan is larger still.
            rss.append([process.memory_info().rss / 2**20 for process in processes])
            race(0, rng.uniform(0, 0.02), rng.uniform(0, 0.1))
            time.sleep(rng.uniform(0, 1.6) * IDLE_SECONDS)
            met[vitals(server)[0]] += 1
            race(0)
    by_stretch = np.median(np.reshape(rss, (10, -1, len(processes))), axis=1)
    growth = by_stretch[-1].sum() - by_stretch[2].sum()
    woke = list(map(float, re.findall(r"Woke in (\S+) s", server.log)))
    record_property("most bytes held", max(held))
    record_property("RSS in MiB, by process", by_stretch.T.round().astype(int).tolist())
    record_property("states just before the racing request", dict(met))
    record_property("wakings", f"{len(woke)}, median {median(woke)} s, at most {max(woke)} s")
    assert len(woke) >= CYCLES and met["awake"] and len(met) > 1
    assert growth < 0.01 * sum(rss[0])


def test_a_stream_gets_keep_alives_and_the_disk_cache_while_it_wakes(checkpoint, tmp_path):
    folder = checkpoint("qwen3_5", **disk_cache.HYBRID)
    save_mlx(folder, tmp_path / "adapter", 0)
    flags = ("--dtype=float32", "--max-model-len=1024", "--tokenizer", SMOL, *idle_flags(1000))
    flags += ("--enable-lora", f"--lora-modules=adapted={tmp_path / 'adapter'}")
    flags += ("--worker-extension-cls=tests.support.idle.SlowWaking", "--sse-keep-alive-interval=1")
    flags += (*disk_cache.flags(tmp_path / "cache"),)
    body = {"model": "adapted", "prompt": prompt(0, 700), "max_tokens": 3, "temperature": 0}
    body |= {"return_token_ids": True, "ignore_eos": True}
    with serving(folder, BACKENDS[-1], *flags, VLLM_SERVER_DEV_MODE="1") as server:
        expected = post(server, "/v1/completions", **body).json()["choices"][0]["token_ids"]
        assert post(server, "/collective_rpc", method="slow_down_waking", args=["4"]).is_success
        assert post(server, "/v1/idle/release").json() == {"state": "released"}
        usage = {"include_usage": True}
        text = post(server, "/v1/completions", **body, stream=True, stream_options=usage).text
        *parts, last = map(json.loads, re.findall(r"^data: (\{.*)", text, re.MULTILINE))
        assert text.partition("data:")[0].count(": keep-alive") >= 2
        assert [token for part in parts for token in part["choices"][0]["token_ids"]] == expected
        assert last["usage"]["prompt_tokens_details"]["cached_tokens"] >= 600


def test_a_pooling_server_with_no_other_flag(tmp_path):
    pooling.save(tmp_path, "BertModel")
    with serving(tmp_path, BACKENDS[0], *idle_flags(IDLE_SECONDS)) as server:
        replies = []
        for _ in range(2):
            wait_for(server, "released")
            replies.append(server.client.embeddings.create(model="model", input=pooling.text(0, 9)))
        assert replies[0].data == replies[1].data and server.log.count("Woke in") == 2
