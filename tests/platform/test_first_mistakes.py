"""A wrong model argument, no network, and `--config` files. The Hub here is a local stand-in."""

import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from metal_plugin.log import logger
from metal_plugin.platform import hub
from tests.support import agent, drafts
from tests.support.arguments import serve_arguments
from tests.support.engine import engine, prompt

COMMIT = "a" * 40
# The status and the headers with which the Hub answers for each repository's name.
ANSWERS = {
    "tiny": (200, {"X-Repo-Commit": COMMIT}),
    "tinny": (404, {"X-Error-Code": "RepoNotFound"}),
    "gated": (401, {"X-Error-Code": "GatedRepo"}),
    "bare": (404, {"X-Error-Code": "EntryNotFound"}),
}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers = ANSWERS[self.path.split("/")[2]]
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def folder(checkpoint, tmp_path):
    """The snapshot of `owner/tiny` in a cache."""
    repo = tmp_path / "hub" / "models--owner--tiny"
    folder = shutil.copytree(checkpoint("llama"), repo / "snapshots" / COMMIT)
    agent.save_tokenizer(folder, agent.TEMPLATE)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(COMMIT)
    return folder


@pytest.fixture(autouse=True)
def network(request, tmp_path, monkeypatch):
    """Point the Hub's client at a local port, which answers, refuses or stays silent."""
    state = getattr(request, "param", "answers")
    with HTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1] if state == "refuses" else server.server_port
        endpoint = f"http://127.0.0.1:{port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        if state == "answers":
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield
        if state == "answers":
            server.shutdown()


def last_words(*words):
    """Return the one line with which `vllm serve` ends."""
    with pytest.raises(SystemExit) as end:
        serve_arguments(*words)
    assert end.value.code.startswith("error: ") and "\n" not in end.value.code
    return end.value.code


@pytest.mark.parametrize("network", ["refuses", "is silent"], indirect=True)
def test_a_cached_model_is_served_under_its_id_with_no_network(folder, monkeypatch):
    waits, ask = [], hub._within

    def timed(*arguments):
        waits.append(-time.monotonic())
        try:
            ask(*arguments)
        finally:
            waits[-1] += time.monotonic()

    monkeypatch.setattr(hub, "_within", timed)
    args = serve_arguments("owner/tiny", "--tokenizer", "owner/tiny")
    assert args.model_tag == args.tokenizer == str(folder)
    assert (args.served_model_name, args.tool_call_parser) == (["owner/tiny"], "hermes")
    assert "comes from the cache" in args.log
    assert len(waits) == 1 and waits[0] < 10


@pytest.mark.parametrize("network", ["refuses"], indirect=True)
def test_the_offline_api_finds_a_drafter_and_a_download_dir_in_the_cache(folder, tmp_path):
    moved = tmp_path / "downloads" / folder.relative_to(tmp_path / "hub")
    shutil.copytree(folder, moved)
    (folder / "model.safetensors").unlink()
    options = drafts.options("draft_model", "owner/tiny") | {
        "download_dir": f"{tmp_path}/downloads"
    }
    with engine("owner/tiny", **options) as running:
        running.folder = moved
        running.check([prompt(0, 9)])
        assert running.llm.model_config.served_model_name == "owner/tiny"


@pytest.mark.parametrize("network", ["refuses"], indirect=True)
def test_a_model_that_is_not_cached_needs_the_network():
    assert "cannot be reached" in (line := last_words("owner/other"))
    assert "first start needs the network" in line


def test_the_readme_of_a_gated_model_is_no_cached_copy(folder):
    repo = folder.parents[1].rename(folder.parents[2] / "models--owner--gated")
    (repo / "snapshots" / COMMIT / "config.json").rename(repo / "snapshots" / COMMIT / "README.md")
    assert "is gated" in last_words("owner/gated")


def test_an_id_stays_an_id_while_the_hub_answers(folder):
    assert hub.Hub(None, None).locate("owner/tiny", None) == "owner/tiny"


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("owner/tinny", "Did you mean owner/tiny?"),
        ("owner/gated", "hf auth login"),
        ("owner/bare", "has no config.json"),
        ("qwen3:8b", "Run `ollama pull qwen3:8b`"),
        ("{tmp}/sha256-0a1b", "sha256-0a1b is truncated"),
        ("https://huggingface.co/owner/tiny/tree/main", "Pass the model's id: owner/tiny"),
        ("{folder}b", "Did you mean {folder}?"),
        ("{folder}/model.safetensors", "Pass the model's folder: {folder}"),
        ("{tmp}/hub/models--owner--tiny", "Did you mean {folder}?"),
        ("{tmp}", "--lora-modules NAME={tmp}"),
        ("two words", "There is no folder 'two words'"),
        ("", "name is empty"),
    ],
)
def test_a_wrong_model_ends_with_one_line(folder, tmp_path, monkeypatch, model, advice):
    (tmp_path / "sha256-0a1b").write_bytes(b"GGUF\3")
    (tmp_path / "adapter_config.json").write_text("{}")
    monkeypatch.setattr(logger, "warning", lambda *message: pytest.fail(str(message)))
    places = {"folder": folder, "tmp": tmp_path}
    assert advice.format(**places) in last_words(model.format(**places))


@pytest.mark.parametrize(
    ("template", "problem"), [("", "has no chat template"), ("\n{% if %}", "a mistake in line 2")]
)
def test_a_chat_template_that_cannot_work(folder, template, problem):
    file = folder / "chat_template.jinja"
    file.write_text(template)
    assert problem in last_words(folder, "--chat-template", file)


def test_a_model_with_no_chat_template_gets_a_warning(folder):
    (folder / "chat_template.jinja").unlink()
    assert f"WARNING {folder} has no chat template" in serve_arguments(folder).log


def test_false_in_a_config_file_is_kept_and_the_command_line_wins(folder, tmp_path):
    (file := tmp_path / "serve.yaml").write_text(
        "enable-prefix-caching: false\nasync_scheduling: no\nuse-tqdm-on-load: false\n"
        "no-enable-chunked-prefill: false\nheadless: false\nallowed-origins: []\n"
        "tokenizer-revision: null\nskip-tokenizer-init: true\n"
    )
    args = serve_arguments(folder, "--config", file, "--use-tqdm-on-load")
    assert args.enable_prefix_caching is args.async_scheduling is args.headless is False
    assert args.use_tqdm_on_load is args.enable_chunked_prefill is True
    assert (args.allowed_origins, args.tokenizer_revision) == ([], None)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "has no settings"),
        ("port: [", "as YAML"),
        ("enable-prefix-cachin: false", "is not a flag"),
        ('enable-prefix-caching: "false"', "with no quotes"),
        ("reasoning-parser: off", "takes a value"),
        ("structured-outputs-config.disable_any_whitespace: false", "nested under"),
        ("served-model-name:", "served-model-name has no value"),
        ("api-key:", "api-key has no value"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(folder, tmp_path, text, problem):
    (file := tmp_path / "serve.yaml").write_text(text)
    line = last_words(folder, "--config", file)
    assert str(file) in line and problem in line


def test_a_config_file_that_vllm_would_not_read(folder):
    assert "--config serve.yaml" in last_words(folder, "--config=serve.yaml")
