"""Tests `metal-plugin bench`, through the real engine on tiny models."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator

from metal_plugin.bench import edit, rounds, sides
from metal_plugin.bench.attention import time_attention
from metal_plugin.bench.figures import Arrival, Reply, compute_figures
from metal_plugin.bench.servers import find_server
from metal_plugin.bench.workloads import Workload
from metal_plugin.cache.layers import AttentionLayer
from metal_plugin.cli import bench, main
from metal_plugin.kernels.interface import AttentionParams, PageFormat
from metal_plugin.worker.worker import MetalWorker
from tests.support import agent, tiny
from tests.support.architectures import config_for
from tests.support.backends import SHADERS

FLOAT32 = ["--dtype", "float32"]
NO_DRAFTS = ["--additional-config", '{"auto_draft": false}']


@contextmanager
def mock_server(models=("mock",), longest=100):
    """Run a server that sends two tokens in each chunk, and refuses prompts over `longest`.

    This yields the server's URL, and a list that collects the bodies of its requests.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, text=""):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            listing = json.dumps({"data": [{"id": name} for name in models]})
            self.send(200, listing) if self.path == "/v1/models" else self.send(404)

        def do_POST(self):
            requests.append(
                body := json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            )
            if len(body["prompt"]) > longest:
                return self.send(400)
            events = [{"choices": [{"text": "a b"}]}] * (body["max_tokens"] // 2)
            events.append({"usage": {"completion_tokens": body["max_tokens"]}})
            self.send(200, "".join(f"data: {json.dumps(event)}\n\n" for event in events))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def command(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["bench", *map(str, arguments)])
    return stopped.value.code


def spy(monkeypatch, owner, name):
    """Wrap `owner.name`, and return a list that collects the arguments and result of each call."""
    calls, original = [], getattr(owner, name)

    def recorded(*args, **kwargs):
        calls.append((args, original(*args, **kwargs)))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, recorded)
    return calls


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "WARNING")


def test_the_command_runs_every_workload_on_every_side(checkpoint, tmp_path, capsys, monkeypatch):
    runs = spy(monkeypatch, sides.Side, "run")
    generators = spy(monkeypatch, BatchGenerator, "__init__")
    twins = spy(monkeypatch, rounds, "load_mlx_lm_model")
    with mock_server() as (url, requests):
        sizes = ["--rounds", 2, "--max-tokens", 4, "--streams", 3, "--context", 256]
        flags = [*FLOAT32, *NO_DRAFTS, "--max-model-len", 200, "--against", f"{url}/v1"]
        assert "A server failed" in command(checkpoint("llama"), *sizes, *flags)
    results = json.loads((tmp_path / "bench-results/bench.json").read_text())
    workloads, server = results["workloads"], f"{url}#mock"
    assert "--streams 3" in results["command"] and results["backend"] == "portable"

    tokens = {"single": 4, "batch": 12, "mixed": 32, "long": 4, "agent": 16, "sampled": 4}
    for name, count in tokens.items():
        assert workloads[name]["matching"] == (None if name == "sampled" else 1)
        plugin, mlx_lm = (workloads[name]["sides"][side] for side in ("metal-plugin", "mlx-lm"))
        pairs = list(zip(plugin["rounds"], mlx_lm["rounds"], strict=True))
        assert [(a["output_tokens"], b["output_tokens"]) for a, b in pairs] == [(count, count)] * 2
        ratios = [a["tokens_per_s"] / b["tokens_per_s"] for a, b in pairs]
        assert mlx_lm["our_speedup"]["tokens_per_s"]["min"] == min(ratios)
    assert workloads["long"]["prompts"] == [196] and "clipped" in workloads["long"]["description"]

    assert [type(args[0]) for args, _ in runs[:4]] == [sides.Ours, *[sides.MlxLm] * 2, sides.Ours]
    assert len(generators) == 1, "each one moves the wired limit"
    (((served, *_), twin),) = twins
    assert all(type(module).__module__.startswith("mlx") for module in twin.modules())
    weights = dict(tree_flatten(served.parameters()))
    assert all(weights[path] is weight for path, weight in tree_flatten(twin.parameters()))

    assert workloads["batch"]["sides"][server]["output_tokens"]["median"] == 12
    assert "skipped" in workloads["agent"]["sides"][server]
    assert "Bad Request" in workloads["long"]["sides"][server]["failed"]
    assert len({tuple(request["prompt"]) for request in requests}) == len(requests)
    assert {(r["temperature"], r["top_p"]) for r in requests} == {(0, 1), (0.7, 0.9)}

    table = capsys.readouterr().out
    assert table.startswith(results["model"]) and "include HTTP" in table
    assert sum(line.startswith("|") for line in table.splitlines()) == 2 + 3 * len(tokens)
    assert ElementTree.parse(tmp_path / "bench-results/bench.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_5"])
def test_only_the_agent_reuses_a_cache_and_the_pool_is_enough(checkpoint, monkeypatch, model_type):
    steps = spy(monkeypatch, MetalWorker, "execute_model")
    inserts = spy(monkeypatch, BatchGenerator, "insert")
    workloads = [Workload("batch", (40,) * 6, 3), Workload("agent", (150,), 3, (5,))]
    results = rounds.run_bench(str(checkpoint(model_type)), workloads, 1, FLOAT32)
    assert [workload["matching"] for workload in results["workloads"].values()] == [1, 1]

    steps = [args[1] for args, _ in steps]
    hits = [new.num_computed_tokens for step in steps for new in step.scheduled_new_reqs]
    assert [hit > 0 for hit in hits] == [False] * 12 + [False, True] * 2
    assert [len(args[1][0]) for args, _ in inserts] == [40, 40, 150, 5, 150, 5]
    assert max(len(step.num_scheduled_tokens) for step in steps) == 6
    assert not any(step.preempted_req_ids for step in steps)
    assert results["plan"]["pool"] < 2**24 and results["plan"]["step"] >= 512


def test_a_given_pool_is_charged_to_us_alone_and_a_mismatch_shows(checkpoint, monkeypatch):
    monkeypatch.setattr(sides, "make_sampler", lambda *_: lambda scores: scores.argmin(-1))
    flags, limits = [*FLOAT32, "--kv-cache-memory-bytes", str(2**26)], sides.mlx_limits()
    results = rounds.run_bench(str(checkpoint("llama")), [Workload("one", (8,), 2)], 1, flags)
    plugin, mlx_lm = results["workloads"]["one"]["sides"].values()
    assert mlx_lm["peak_gib"]["max"] < 2**-6 < 2**-4 < plugin["peak_gib"]["min"] < 2**-3
    assert results["workloads"]["one"]["matching"] == 0
    assert sides.mlx_limits() == limits


def test_the_edit_drafts_as_the_server_does(tmp_path, capsys):
    # Each line of the file is a token, which keeps the workload short.
    lines = {line.strip() for line in (edit.SOURCE + edit.EDITED).splitlines()} - {""}
    tokenizer = agent.save_tokenizer(tmp_path, None, " " * 4, *sorted(lines))
    config = config_for("llama", vocab_size=len(tokenizer), max_position_embeddings=1024)
    weights = dict(tree_flatten(tiny.build(config).parameters()))
    weights["lm_head.weight"] *= 0  # The model says one token for ever, which a copy can draft.
    tiny.write(tmp_path, config, weights)

    assert "takes" in command(tmp_path, "--workloads", "edit", "--max-model-len", 200)
    assert command(tmp_path, "--workloads", "edit", "--rounds", 1, *FLOAT32) == 0
    results = json.loads((tmp_path / "bench-results/bench.json").read_text())
    workload = results["workloads"]["edit"]
    assert results["drafter"] == "ngram" and workload["matching"] == 1
    per_pass = {name: side["tokens_per_pass"]["max"] for name, side in workload["sides"].items()}
    assert per_pass == {"metal-plugin": workload["tokens_per_pass"], "mlx-lm": 1, "no drafts": 1}
    assert workload["tokens_per_pass"] > 1
    length = len(tokenizer.encode(edit.edit_texts(tokenizer)[1]))
    assert workload["reply"] == "!" * length and workload["edit_similarity"] == 0
    table = capsys.readouterr().out
    assert "Tokens a pass" in table and "0% like the edit" in table


@pytest.mark.parametrize(
    ("template", "start", "is_escaped"),
    [
        (agent.TEMPLATE, "<|tools|>", True),
        ("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}", "[user]", False),
        ("{{ raise_exception('No.') }}", "<s>user:", False),
        (None, "<s>user:", False),
    ],
)
def test_the_edit_is_a_tool_call_in_the_models_own_form(tmp_path, template, start, is_escaped):
    prompt, reply = edit.edit_texts(agent.save_tokenizer(tmp_path, template))
    assert prompt.startswith(start) and edit.SOURCE in prompt
    written = json.dumps(edit.EDITED.rstrip())[1:-1] if is_escaped else edit.EDITED.rstrip()
    assert (prompt + reply).partition("<tool_call>")[2].endswith(written)
    assert reply.count("quantity") == edit.EDITED.count("quantity") - 1 == 6


def test_figures_count_tokens_and_not_steps():
    early = Reply(0, [Arrival(1, 1), Arrival(2, 1), Arrival(4, 4), Arrival(4.1, 1)])
    late = Reply(0, [Arrival(2, 1), Arrival(4, 4), Arrival(4.1, 1)])
    assert compute_figures([[early, late]]) == {
        "output_tokens": 13,
        "tokens_per_s": 13 / 4.1,
        "decode_tokens_per_s": 8 / 2,
        "ttft_ms": 1500,
        "itl_ms": 500,
        "tokens_per_pass": 13 / 7,
    }
    assert "itl_ms" not in compute_figures([[Reply(0, [Arrival(1, 4)])]])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        (["--tensor-parallel-size", "x"], "--tensor-parallel-size"),
        (["--pipeline-parallel-size", 2], "It runs one worker"),
        (["--cpu-offload-gb", 1], "bench: metal-plugin does not support --cpu-offload-gb"),
        (["--max-model-len", 32], "Lower --max-tokens"),
        (["--workloads", "single", "--streams", 4], "--streams needs batch"),
        (["--workloads", "edit", "--max-tokens", 4], "--max-tokens needs single or"),
        (["--workloads", "edit"], "needs a tokenizer"),
        (["--against", "127.0.0.1"], "is not a URL"),
        (["--output", f"{__file__}/folder"], "Choose another --output"),
    ],
)
def test_bad_input_names_its_cause(checkpoint, flags, message):
    assert message in command(checkpoint("llama"), *flags)


def test_what_is_missing_is_named_before_the_model_is_read(monkeypatch):
    with mock_server(models=["a", "b"]) as (url, _):
        assert find_server(f"{url}#b", "a").model == "b" and find_server(url, "a").model == "a"
        assert "#NAME" in command("absent", "--against", url)
        assert "Start the server" in command("absent", "--against", f"{url}/elsewhere")
    monkeypatch.setattr(bench, "find_spec", lambda name: None)
    assert "pip install 'metal-plugin[bench]'" in command("absent")


@pytest.mark.parametrize("backend", SHADERS)
def test_both_kernels_are_timed_on_the_same_keys(backend):
    layout = PageFormat(2, 32, 32, mx.float32)
    layers = [AttentionLayer(layout, attn_variants=frozenset([AttentionParams(4, 32**-0.5)]))]
    kernel = time_attention(backend, layers, 16, rounds=1, contexts=(40, 300), footprint=2**16)
    assert [row["launches"] for row in kernel["contexts"]] == [4, 1]
    for row in kernel["contexts"]:
        assert row["error"] < 1e-4
        read = row["paged"]["gb_per_s"] * row["paged"]["us"]["median"] * 1e3
        assert read == pytest.approx(row["context"] * layout.token_bytes)
    results = dict.fromkeys(["model", "dtype", "backend", "rounds", "servers"], "")
    results |= {"hardware": {"device": ""}, "plan": {"pool": 0}, "workloads": {}, "kernel": kernel}
    assert bench.as_table(results).count("| contiguous") == 2
    assert "skipped" in time_attention(backend, [], 16, rounds=1)
