"""The front with real `vllm serve` children, on tiny models."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import mlx.core as mx
import openai
import psutil
import pytest
from torch.nn.functional import normalize

from metal_plugin.memory.ledger import read_claims
from tests.gateway.real_models import save_chat_model
from tests.gateway.support import MIB, budget_flags, flag_of, front, is_gone, wait_for
from tests.pooling import support as pooling
from tests.support.disk_cache import HYBRID
from tests.support.engine import reference_model

pytestmark = pytest.mark.slow

BUDGET, POOL, START_SECONDS = 2600 * MIB, 1200 * MIB, 600
CHAT_FLAGS = f"--dtype float32 --max-model-len 1024 --kv-cache-memory-bytes {POOL}"
CONFIG = f"""
version = 1
[aliases]
local = "hybrid"
[flags]
hybrid = "{CHAT_FLAGS}"
dense = "{CHAT_FLAGS}"
embedder = "--dtype float32"
reranker = "--dtype float32"
"""


def greedy(model, tokens, count):
    for _ in range(count):
        tokens = [*tokens, model(mx.array([tokens]))[0, -1].argmax().item()]
    return tokens[-count:]


def test_rag_and_two_chat_models_that_take_turns(tmp_path, record_property):
    save_chat_model(tmp_path / "hybrid", "qwen3_5", **HYBRID)
    save_chat_model(tmp_path / "dense", "llama")
    embedder = pooling.save(tmp_path / "embedder", "BertModel")
    long = {"num_labels": 1, "max_position_embeddings": 32768}
    reranker = pooling.save(tmp_path / "reranker", "Qwen3ForSequenceClassification", **long)
    (tmp_path / "config.toml").write_text(CONFIG)
    references = {name: reference_model(tmp_path / name) for name in ("hybrid", "dense")}
    names, flags = [*references, "embedder", "reranker"], budget_flags(BUDGET)
    replies, waits, claimed, done = [], [], [], threading.Event()

    def chat(model, text, stream=False):
        started = time.monotonic()
        reply = client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": text}],
            **{"max_tokens": 4, "temperature": 0, "stream": stream},
            extra_body={"return_token_ids": True, "ignore_eos": True},
        )
        parts = list(reply) if stream else [reply]
        choices = [part.choices[0].model_dump() for part in parts]
        tokens = [token for choice in choices for token in choice.get("token_ids") or ()]
        replies.append((model.replace("local", "hybrid"), parts[0].prompt_token_ids, tokens))
        waits.append(time.monotonic() - started)
        return parts[-1].usage

    def alternate(seed):
        for turn in range(6):
            chat(names[(seed + turn) % 2], pooling.text(seed, 20), stream=seed % 4 < 2)

    def watch_claims():
        while not done.wait(0.02):
            claims = read_claims(tmp_path / "vllm/metal_plans")
            claimed.append(sum(claim.total for claim in claims.values()))

    with (
        front(tmp_path, *names, "--config=config.toml", *flags, real=True) as served,
        ThreadPoolExecutor(17) as clients,
    ):
        client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0)
        watching, conversation = clients.submit(watch_claims), pooling.text(99, 950)
        try:
            loading = clients.map(partial(served.post, "/gateway/load"), names[2:])
            chat("local", conversation, stream=True)
            assert all(response.is_success for response in loading)
            query, texts = pooling.TEXTS[2], pooling.TEXTS[3:]
            (embedded,) = client.embeddings.create(model="embedder", input=query).data
            expected = normalize(pooling.alone(embedder, query)[0], dim=0)
            assert embedded.embedding == pytest.approx(expected.tolist(), abs=1e-4)
            ranked = served.post("/v1/rerank", "reranker", query=query, documents=texts).json()
            for result in ranked["results"]:
                pair = query + " " + texts[result["index"]]
                score = served.post("/classify", "reranker", input=pair).json()["data"][0]["probs"]
                assert score == pytest.approx(
                    pooling.alone(reranker, pair).sigmoid().tolist(), abs=1e-4
                )
            assert len(ranked["results"]) == len(texts)
            assert [served.status(name)["state"] for name in names] == [
                *("ready", "stopped", "ready", "ready")
            ]
            assert served.status("reranker")["max_model_len"] == 8192

            chat("dense", query)
            assert served.status("hybrid")["state"] == "asleep"
            waits.clear()
            list(clients.map(alternate, range(16)))
            longest, num_requests = max(waits), len(waits)
            chat("dense", query)
            usage = chat("hybrid", f"{conversation} {query}")
        finally:
            done.set()
        watching.result()
        assert usage.prompt_tokens_details.cached_tokens >= 800
        wait_for(lambda: served.status("hybrid")["counters"]["disk_cached_tokens"] >= 800)
        for name in names:
            metrics = served.http.get("/metrics", params={"model": name}).text
            active = float(re.search(r'metal_memory_bytes\{kind="active".* (\S+)', metrics)[1])
            assert active <= max(served.status(name)["memory"], MIB)
        assert len(re.findall(r"\d Starting ", served.log)) == len(names)
        assert not re.search("(embedder|reranker) makes room|Traceback", served.log)
        record_property("turns", served.log.count("makes room"))
    assert POOL < max(claimed) <= BUDGET and num_requests == 96
    for model, prompt, tokens in replies:
        assert tokens == greedy(references[model], prompt, 4)
    record_property("longest of 96 requests", f"{longest:.1f} s")
    record_property("most claimed", f"{max(claimed) // MIB} of {BUDGET // MIB} MiB")
    record_property("tokens from the disk", usage.prompt_tokens_details.cached_tokens)


def engine_of(served):
    for process in served.descendants():
        if "EngineCore" in " ".join(process.cmdline()):
            return process


def kill(served, victim):
    """Kill a process, and return the seconds until no process or socket of the child is left."""
    family, (server,) = served.descendants(), served.servers().values()
    sockets = {x.laddr for process in family for x in process.net_connections("unix") if x.laddr}
    folder, started = Path(flag_of(server, "--uds")).parent, time.monotonic()
    assert sockets and all(Path(path).parent == folder for path in sockets)
    victim.kill()
    wait_for(lambda: all(map(is_gone, family)) and not folder.exists(), seconds=25)
    return f"{time.monotonic() - started:.1f} s"


@pytest.mark.parametrize("moment", ["stream", "load"])
def test_kill_9_leaves_no_process_or_socket(tmp_path, record_property, moment):
    save_chat_model(tmp_path / "model", "llama", max_position_embeddings=32768)
    fields = {"prompt": [5, 6], "max_tokens": 30000, "ignore_eos": True}
    with front(tmp_path, "model", real=True) as served:
        victims = {
            "server": lambda: served.servers()["model"],
            "engine": lambda: engine_of(served),
            "front": lambda: psutil.Process(served.process.pid),
        }
        for name, victim in victims.items():
            with served.stream("model", "/v1/completions", **fields) as stream:
                lines = stream.iter_lines()
                assert next(lines) == ": keep-alive"
                if moment == "load":
                    wait_for(lambda: engine_of(served), START_SECONDS)
                    assert served.status("model")["state"] == "loading"
                else:
                    assert any(line.startswith('data: {"id"') for line in lines)
                record_property(name, kill(served, victim()))
                if name != "front":
                    failure = "could not start" if moment == "load" else "has crashed"
                    (error,) = (line for line in lines if '"error"' in line)
                    assert failure in error and "out of memory" in error
