"""Real servers with several workers, on one node and on two. Together they take half an hour."""

import functools
import json
import re
import threading
import time
from urllib.request import urlopen

import mlx.core as mx
import openai
import psutil
import pytest

from tests.parallel import matching, nodes
from tests.stops import gone
from tests.support import tiny
from tests.support.server import SMOL, serving, started

pytestmark = pytest.mark.parallel

TENSOR, PIPELINE, DATA = (f"--{kind}-parallel-size=2" for kind in ("tensor", "pipeline", "data"))
KINDS = {TENSOR: "tensor", PIPELINE: "pipeline", DATA: "data"}
NO_TOKENIZER = ("--skip-tokenizer-init", *matching.FLAGS)
every_kind = pytest.mark.parametrize("flag", KINDS, ids=KINDS.get)
every_model = pytest.mark.parametrize("name", matching.MODELS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """saved(name) gives the folder of one of `matching.MODELS`."""
    return functools.cache(lambda name: matching.save(tmp_path_factory.mktemp("model"), name))


@pytest.fixture(scope="module")
def expected(saved):
    """expected(name) gives a single worker's answers with that model."""
    return functools.cache(lambda name: matching.from_one_worker(saved(name)))


@pytest.fixture
def network(record_property):
    with nodes.network() as network:
        record_property("first node", network.address)
        yield network


def check_replicas(server, answers, flag):
    """Assert that every replica gives `answers`, and return the largest error in a logprob."""
    replicas = range(2 if flag == DATA else 1)
    return max(matching.check(server, answers, replica) for replica in replicas)


@every_kind
@every_model
def test_one_node_answers_as_one_worker(saved, expected, name, flag, record_property):
    answers = expected(name)
    with serving(saved(name), "portable", flag, *matching.FLAGS) as server:
        record_property("logprobs within", f"{check_replicas(server, answers, flag):.1g}")
        family = psutil.Process(server.process.pid).children(recursive=True)
        sockets = [connection for process in family for connection in process.net_connections()]
        addresses = {connection.laddr.ip for connection in sockets}
        # Replicas on one node talk through Unix sockets alone.
        assert addresses == {"127.0.0.1"} or (flag == DATA and not addresses)


@every_kind
@every_model
def test_two_nodes_answer_as_one_worker(network, saved, expected, name, flag, record_property):
    answers = expected(name)
    with network.both(saved(name), flag, *matching.FLAGS) as (leader, _):
        leader.wait_until_ready()
        record_property("logprobs within", f"{check_replicas(leader, answers, flag):.1g}")


def test_a_real_model_answers_through_a_pipeline(record_property):
    with serving(SMOL, "portable", PIPELINE, "--dtype=float32", "--max-model-len=512") as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(
            model="model", messages=messages, temperature=0, max_tokens=12
        )
    record_property("reply", reply.choices[0].message.content)
    assert "Paris" in reply.choices[0].message.content


def test_a_real_model_whose_heads_do_not_divide_is_refused(record_property):
    with started(SMOL, "portable", TENSOR) as server:
        message = last_words(server, "3 KV heads do not divide by --tensor-parallel-size 2")
    record_property("message", message)


@pytest.fixture(scope="module")
def peaks(checkpoint):
    """peaks(*flags) gives each rank's peak memory in bytes, for a model of 0.7 GB."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 16}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
    folder = checkpoint("qwen3", **sizes)

    @functools.cache
    def measure(*flags):
        flags += ("--num-gpu-blocks-override=32", *NO_TOKENIZER)
        with serving(folder, "portable", *flags) as server:
            server.client.completions.create(model="model", prompt=[5] * 200, max_tokens=4)
            text = urlopen(f"{server.url}/metrics").read().decode()
        return [float(size) for size in re.findall(r'memory_bytes\{kind="peak".*\} (\S+)', text)]

    return measure


@pytest.mark.parametrize("flag", [TENSOR, PIPELINE], ids=KINDS.get)
def test_each_rank_takes_about_half_the_memory(peaks, flag, record_property):
    (alone,) = peaks()
    first, second = (peak / alone for peak in peaks(flag))
    record_property("peaks", f"{first:.3f} and {second:.3f} of {alone / 2**20:.0f} MiB")
    assert 0.4 <= first <= 0.6 and 0.4 <= second <= 0.6


@every_kind
def test_a_killed_rank_ends_the_server(saved, flag, record_property):
    with serving(saved("dense"), "portable", flag, *matching.FLAGS) as server:
        record_property("error", break_in_stream([server], kill_worker))


@every_kind
def test_a_killed_rank_ends_both_nodes(network, saved, flag, record_property):
    with network.both(saved("dense"), flag, *matching.FLAGS) as servers:
        record_property("error", break_in_stream(servers, kill_worker))


@every_kind
def test_a_cut_link_ends_both_nodes(network, saved, flag, record_property):
    if not nodes.has_namespaces():
        pytest.skip("without network namespaces there is no link to cut")
    with network.both(saved("dense"), flag, *matching.FLAGS) as servers:
        record_property("error", break_in_stream(servers, lambda _: network.cut()))


@pytest.mark.parametrize(
    ("flag", "rank", "pattern"),
    [
        pytest.param(PIPELINE, 0, r"rank 1 \(--node-rank 1\) did not join", id="second"),
        pytest.param(PIPELINE, 1, r"rank 0 \(--node-rank 0\) did not join", id="first"),
        pytest.param(DATA, 0, "replica 1 did not join", id="replica"),
    ],
)
def test_a_node_that_never_joins_is_named(network, saved, flag, rank, pattern, record_property):
    flags = (flag, "--distributed-timeout-seconds=5", *NO_TOKENIZER)
    with network.node(rank, nodes.free_port(), saved("dense"), *flags) as server:
        record_property("message", last_words(server, pattern))


@pytest.mark.parametrize("flag", [PIPELINE, DATA], ids=KINDS.get)
def test_nodes_with_different_weights_are_refused(network, saved, tmp_path, flag, record_property):
    folder = saved("dense")
    weights = mx.load(folder / "model.safetensors")
    weights["model.layers.2.self_attn.v_proj.weight"] *= 1.01
    other = tiny.write(tmp_path, json.loads((folder / "config.json").read_text()), weights)
    with network.both(folder, flag, *NO_TOKENIZER, second_folder=other) as (leader, follower):
        record_property("message", last_words(leader, "Rank 1 differs from rank 0 in the weights"))
        follower.process.wait(60)


def last_words(server, pattern):
    """Wait for the server to exit, and return its log from `pattern` to the end of that line."""
    server.process.wait(300)
    found = re.search(f"{pattern}.*", server.log)
    assert found, server.log[-5000:]
    return found[0]


def kill_worker(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    titles = {process: " ".join(process.cmdline()) for process in family}
    next(child for child in family if re.search("Worker|EngineCore_DP1", titles[child])).kill()


def break_in_stream(servers, damage):
    """Call `damage` on the last server while the first one streams, and describe what follows.

    Within a minute the client must get an error, and every process of every server must end.
    """
    servers[0].wait_until_ready()
    parents = [psutil.Process(server.process.pid) for server in servers]
    family = parents + [child for parent in parents for child in parent.children(recursive=True)]
    options = {"max_tokens": 1000, "stream": True, "extra_body": {"ignore_eos": True}}
    if DATA in servers[0].process.args:
        options["extra_headers"] = {"X-data-parallel-rank": "1"}
    stream = servers[0].client.completions.create(model="model", prompt=[5], **options)
    next(iter(stream))
    began = time.monotonic()
    damage(servers[-1])
    # Keep-alives would defeat a time-out on the client, so a timer ends a server that hangs.
    deadline = threading.Timer(70, servers[0].process.kill)
    deadline.start()
    try:
        with pytest.raises(openai.APIError) as error:
            list(stream)
    finally:
        deadline.cancel()
    answered = time.monotonic() - began
    while (left := [p for p in family if not gone(p)]) and time.monotonic() < began + 60:
        time.sleep(0.1)
    for process in left:
        process.kill()
    assert not left and answered < 60, (
        f"{left} outlived the failure:\n{[server.log[-3000:] for server in servers]}"
    )
    return f"{error.value} after {answered:.0f} s, all gone after {time.monotonic() - began:.0f} s"
