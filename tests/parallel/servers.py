"""Real servers with several workers. All the checks together take about half an hour.

python -m tests.parallel.servers [CHECK ...], with names from CHECKS
"""

import json
import re
import sys
import tempfile
import threading
import time
from functools import cache
from pathlib import Path
from urllib.request import urlopen

import mlx.core as mx
import openai
import psutil
import pytest

from tests.parallel import matching, nodes
from tests.stops import gone
from tests.support import tiny
from tests.support.server import SMOL, serving, started

TENSOR, PIPELINE, DATA = (f"--{kind}-parallel-size=2" for kind in ("tensor", "pipeline", "data"))
SCRATCH = tempfile.TemporaryDirectory()


@cache
def model(name):
    folder = matching.save(Path(SCRATCH.name, name), name)
    return folder, matching.from_one_worker(folder)


def match():
    for name in matching.MODELS:
        folder, expected = model(name)
        for flag in (TENSOR, PIPELINE, DATA):
            with serving(folder, "portable", flag, *matching.FLAGS) as server:
                replicas = range(2 if flag == DATA else 1)
                error = max(matching.check(server, expected, replica) for replica in replicas)
                family = psutil.Process(server.process.pid).children(recursive=True)
                hosts = {x.laddr.ip for own in family for x in own.net_connections()}
                assert hosts <= {"127.0.0.1"}, hosts
            yield f"{name} {flag}: logprobs within {error:.1g}"


def smol():
    with serving(SMOL, "portable", PIPELINE, "--dtype=float32", "--max-model-len=512") as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(
            model="model", messages=messages, temperature=0, max_tokens=12
        )
    assert "Paris" in reply.choices[0].message.content
    yield reply.choices[0].message.content
    with started(SMOL, "portable", TENSOR) as server:
        yield failure(server, "3 KV heads do not divide by --tensor-parallel-size 2")


def memory():
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 16}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
    folder = tiny.save(Path(SCRATCH.name, "large"), "qwen3", **sizes)

    def peaks(*flags):
        flags += ("--skip-tokenizer-init", "--num-gpu-blocks-override=32")
        with serving(folder, "portable", *flags, *matching.FLAGS) as server:
            server.client.completions.create(model="model", prompt=[5] * 200, max_tokens=4)
            text = urlopen(f"{server.url}/metrics").read().decode()
        return [float(x) for x in re.findall(r'memory_bytes\{kind="peak".*\} (\S+)', text)]

    (alone,) = peaks()
    for flag in (TENSOR, PIPELINE):
        first, second = (peak / alone for peak in peaks(flag))
        yield f"{flag}: {first:.3f} and {second:.3f} of {alone / 2**20:.0f} MiB"
        assert max(first, second) <= 0.6


def two_nodes():
    for name in matching.MODELS:
        folder, expected = model(name)
        for flag in (TENSOR, PIPELINE, DATA):
            with nodes.network() as net, net.both(folder, flag, *matching.FLAGS) as (leader, _):
                leader.wait_until_ready()
                replicas = range(2 if flag == DATA else 1)
                error = max(matching.check(leader, expected, replica) for replica in replicas)
            yield f"{name} {flag} at {net.address}: logprobs within {error:.1g}"


def failures():
    folder, _ = model("dense")
    for flag in (PIPELINE, DATA, TENSOR):
        with serving(folder, "portable", flag, *matching.FLAGS) as server:
            yield f"{flag}, a rank killed: {broken([server], kill_worker)}"
        with nodes.network() as net, net.both(folder, flag, *matching.FLAGS) as servers:
            yield f"{flag}, a node's rank killed: {broken(servers, kill_worker)}"
        with nodes.network() as net:
            if net.within:
                with net.both(folder, flag, *matching.FLAGS) as servers:
                    yield f"{flag}, the link cut: {broken(servers, lambda _: net.cut())}"


def joining():
    folder, _ = model("dense")
    other = tiny.write(Path(SCRATCH.name, "other"), *changed_weight(folder))
    flags, wait = ("--skip-tokenizer-init", *matching.FLAGS), "--distributed-timeout-seconds=5"
    with nodes.network() as net:
        for rank, absent in ((0, 1), (1, 0)):
            with net.node(rank, net.free_port(), folder, PIPELINE, wait, *flags) as server:
                yield failure(server, rf"rank {absent} \(--node-rank {absent}\) did not join")
        with net.node(0, net.free_port(), folder, DATA, wait, *flags) as server:
            yield failure(server, "replica 1 did not join")
        for flag in (PIPELINE, DATA):
            with net.both(folder, flag, *flags, second_folder=other) as (leader, follower):
                yield failure(leader, "Rank 1 differs from rank 0 in the weights")
                follower.process.wait(60)


def changed_weight(folder):
    weights = mx.load(folder / "model.safetensors")
    weights["model.layers.2.self_attn.v_proj.weight"] *= 1.01
    return json.loads((folder / "config.json").read_text()), weights


def failure(server, pattern):
    server.process.wait(300)
    found = re.search(f"{pattern}.*", server.log)
    assert found, server.log[-5000:]
    return found[0]


def kill_worker(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    titles = {own: " ".join(own.cmdline()) for own in family}
    next(own for own in family if re.search("Worker|EngineCore_DP1", titles[own])).kill()


def broken(servers, damage):
    """Damages the last of them in mid-stream."""
    servers[0].wait_until_ready()
    parents = [psutil.Process(server.process.pid) for server in servers]
    family = parents + [child for own in parents for child in own.children(recursive=True)]
    options = {"max_tokens": 1000, "stream": True, "extra_body": {"ignore_eos": True}}
    if DATA in servers[0].process.args:
        options["extra_headers"] = {"X-data-parallel-rank": "1"}
    stream = servers[0].client.completions.create(model="model", prompt=[5], **options)
    next(iter(stream))
    began = time.monotonic()
    damage(servers[-1])
    deadline = threading.Timer(70, servers[0].process.kill)  # Keep-alives defeat a time-out.
    deadline.start()
    with pytest.raises(openai.APIError) as error:
        list(stream)
    deadline.cancel()
    answered = time.monotonic() - began
    while (left := [own for own in family if not gone(own)]) and time.monotonic() < began + 60:
        time.sleep(0.1)
    for process in left:
        process.kill()
    assert not left and answered < 60, (
        f"{left} outlived the failure:\n{[x.log[-3000:] for x in servers]}"
    )
    return f"{error.value} after {answered:.0f} s, all gone after {time.monotonic() - began:.0f} s"


CHECKS = {check.__name__: check for check in (match, smol, memory, two_nodes, failures, joining)}

if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKS:
        if name in ("two_nodes", "failures", "joining"):
            code = nodes.rerun_in_namespace("-m", __spec__.name, name)
            assert not code
            if code == 0:
                continue
        for line in CHECKS[name]():
            print(f"{name}: {line}", flush=True)
