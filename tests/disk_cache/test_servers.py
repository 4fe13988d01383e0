"""The disk cache through real servers: restarts, idle release, kills and a faulty disk."""

import copy
import json
import re
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import mlx.core as mx
import numpy as np
import psutil
import pytest
from mlx_lm.models.cache import make_prompt_cache

from tests.support import disk_cache, tiny
from tests.support.backends import BACKENDS, DEFAULT_BACKEND
from tests.support.conversations import MODELS, SYSTEM_TOKENS
from tests.support.disk_cache import DAMAGES, HYBRID, entries
from tests.support.disk_store import MIB, folder_size
from tests.support.engine import prompt, reference_model
from tests.support.server import serving

pytestmark = pytest.mark.slow
FLAGS = ("--skip-tokenizer-init", "--dtype", "float32", "--max-model-len", "24000")
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
KINDS = MODELS | {"deepseek_v3": SMALL, "llama": SMALL}


class ColdRun:
    """mlx-lm's log-probabilities after one system prompt, from its own caches."""

    def __init__(self, folder, system):
        self._model, self._system = reference_model(folder), system
        self._cache = make_prompt_cache(self._model)
        for start in range(0, len(system), 1000):
            mx.eval(self._model(mx.array([system[start : start + 1000]]), cache=self._cache))

    def logprobs(self, tokens, reply):
        rest = [*tokens[len(self._system) :], *reply[:-1]]
        logits = self._model(mx.array([rest]), cache=copy.deepcopy(self._cache))[0, -len(reply) :]
        logprobs = logits - mx.logsumexp(logits, -1, keepdims=True)
        return logprobs[mx.arange(len(reply)), mx.array(reply)].tolist()


def complete(server, tokens, max_tokens=8):
    """Return the reply, its log-probabilities, and the number of cached tokens."""
    body = {"model": "model", "prompt": tokens, "max_tokens": max_tokens, "temperature": 0}
    body |= {"logprobs": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    response = httpx.post(f"{server.url}/v1/completions", json=body, timeout=600)
    assert response.status_code == 200, response.text
    (choice,), details = (
        response.json()["choices"],
        response.json()["usage"]["prompt_tokens_details"],
    )
    return choice["token_ids"], choice["logprobs"]["token_logprobs"], details["cached_tokens"]


def check(cold, tokens, reply, logprobs, cached):
    assert logprobs == pytest.approx(cold.logprobs(tokens, reply), abs=2e-3)
    return reply, cached


def metric(server, name):
    text = httpx.get(f"{server.url}/metrics").text
    return float(re.search(rf"(?m)^{re.escape(name)}\S* (\S+)$", text)[1])


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def processes(server):
    parent = psutil.Process(server.process.pid)
    return [*parent.children(recursive=True), parent]


def signal_all(server, number):
    """Signal the server and its engine together, as a terminal does."""
    for process in (started := processes(server)):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    server.process.wait(60)
    psutil.wait_procs(started, 1)


@pytest.mark.parametrize("name", KINDS)
def test_a_long_conversation_survives(tmp_path, record_property, name):
    model = tiny.save(tmp_path / "model", name, max_position_embeddings=32768, **KINDS[name])
    system = prompt(0, SYSTEM_TOKENS)
    cold, history, shares = ColdRun(model, system), list(system), {}
    idle = ("--additional-config", json.dumps({"idle_seconds": 3}))
    command = (model, DEFAULT_BACKEND, *FLAGS, *disk_cache.flags(tmp_path / "cache"))

    def turn(server, message=150):
        tokens = history + prompt(len(history), message)
        reply, cached = check(cold, tokens, *complete(server, tokens))
        share, history[:] = cached / len(history), tokens + reply
        return share

    def wait_for_release(server):
        wait_for(lambda: time.sleep(0.2) or metric(server, 'metal_idle_state{state="released"}'))

    with serving(*command) as server:
        assert turn(server) == 0
        signal_all(server, signal.SIGKILL)
    with serving(*command, *idle) as server:
        shares["kill -9"] = turn(server, 1300)
        wait_for_release(server)
        shares["idle release"] = turn(server)
        wait_for_release(server)
        other = system + prompt(1, 150)
        shares["second conversation"] = check(cold, other, *complete(server, other))[1] / len(
            system
        )
        assert metric(server, "vllm:disk_cache_hits_total") == 3
        assert metric(server, "vllm:disk_cache_hit_tokens_total") > 2.5 * SYSTEM_TOKENS
        for kind in ("read_bytes_total", "written_bytes_total", "size_bytes"):
            assert metric(server, f"vllm:disk_cache_{kind}") > 0
        # This turn's end is more than 5% past anything that was written while running.
        turn(server, 1300)
        if name == "gpt_oss":
            signal_all(server, signal.SIGINT)
    with serving(*command) as server:
        shares["restart"] = turn(server)
    for what, share in shares.items():
        record_property(what, f"{share:.1%}")
    assert shares["kill -9"] >= 0.75 and shares["second conversation"] >= 0.8
    assert shares["restart"] >= 0.95 and shares["idle release"] >= 0.95


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it limits a running process's files")
def test_faults_cost_no_request_and_change_no_answer(tmp_path, record_property):
    rng, folder, limit = np.random.default_rng(0), tmp_path / "cache", 4 * MIB
    model = tiny.save(tmp_path / "model", "qwen3_5", max_position_embeddings=32768, **HYBRID)
    system = prompt(0, 3200)
    cold, hits = ColdRun(model, system), []
    flags = (*FLAGS, "--block-size", "512", "--enable-sleep-mode")
    command = (model, BACKENDS[-1], *flags, *disk_cache.flags(folder, limit / 2**30))

    def ask(server):
        requests = [system + prompt(rng.integers(4), rng.integers(20, 700)) for _ in range(2)]
        with ThreadPoolExecutor(2) as threads:
            answers = list(threads.map(lambda tokens: complete(server, tokens, 3), requests))
        cached = [check(cold, t, *answer)[1] for t, answer in zip(requests, answers, strict=True)]
        for route in ("sleep?reset_connector=false", "wake_up"):
            httpx.post(f"{server.url}/{route}", timeout=60).raise_for_status()
        assert folder_size(folder) <= limit
        hits.append(min(cached))

    def kill_during_a_write(server):
        before = set(entries(folder))
        with ThreadPoolExecutor(1) as thread:
            thread.submit(complete, server, prompt(99, 12_000))
            wait_for(lambda: any(folder.rglob("*.part")) or set(entries(folder)) - before)
            signal_all(server, signal.SIGKILL)
        assert folder_size(folder) <= limit

    with serving(*command, VLLM_SERVER_DEV_MODE="1") as server:
        ask(server)
        kill_during_a_write(server)
    with serving(*command, VLLM_SERVER_DEV_MODE="1") as server:
        for damage in (*DAMAGES, *DAMAGES):
            ask(server)
            for _ in range(2):
                damage(entries(folder), rng)
        assert (
            metric(server, "vllm:disk_cache_failed_reads_total") and max(hits) >= len(system) - 128
        )
        shutil.rmtree(folder)
        # No file can now grow to the size of a block of keys and values. The log still can.
        limits = {p: p.rlimit(resource.RLIMIT_FSIZE) for p in processes(server)}
        for process, (_, hard) in limits.items():
            process.rlimit(resource.RLIMIT_FSIZE, (120_000, hard))
        ask(server)
        ask(server)
        assert hits[-2:] == [0, 0] and server.log.count("cannot grow") == 1
        for process, original in limits.items():
            process.rlimit(resource.RLIMIT_FSIZE, original)
        time.sleep(5)  # The store pauses for this long after a failure.
        ask(server)
        ask(server)
        assert hits[-1] > 0
    # The same name, sizes and times now stand for other weights.
    other = tiny.build(json.loads((model / "config.json").read_text()), seed=1)
    disk_cache.replace_weights_in_place(model, other)
    cold = ColdRun(model, system)
    with serving(*command, VLLM_SERVER_DEV_MODE="1") as server:
        ask(server)
        ask(server)
        assert hits[-2] == 0 < hits[-1]
    record_property("cached tokens by round", hits)
