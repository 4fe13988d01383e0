"""`metal-plugin launch`, with stand-ins for the agents and for the front's children."""

import json
import os
import re
import subprocess
import sys
import threading
import tomllib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from metal_plugin.cli import main
from metal_plugin.cli.agents import AGENTS, Endpoint
from tests.gateway.support import ROOT, environment, fake_model
from tests.parallel.nodes import free_port

NAME = 'org/a "model" $HOME é'
AGENT = f"""#!{sys.executable} -S
import json, os, sys
print(json.dumps([sys.argv[1:], dict(os.environ)]))
sys.exit(7)
"""
# Python runs this at the start of the front that `launch` starts.
WITH_STAND_INS = f"""
import sys
if sys.orig_argv[3:5] == ["metal_plugin.cli", "serve"]:
    from metal_plugin.gateway import command
    command.VLLM = (sys.executable, {str(ROOT / "tests/gateway/stand_in.py")!r})
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home, with the agents' stand-ins on the PATH."""
    (tmp_path / "bin").mkdir()
    for agent in AGENTS:
        (tmp_path / "bin" / agent).write_text(AGENT)
        (tmp_path / "bin" / agent).chmod(0o755)
    (tmp_path / "bin/sitecustomize.py").write_text(WITH_STAND_INS)
    path, python_path = f"{tmp_path / 'bin'}:{os.defpath}", f"{ROOT}:{tmp_path / 'bin'}"
    monkeypatch.setattr(os, "environ", environment(tmp_path, PATH=path, PYTHONPATH=python_path))
    return tmp_path


def launch(home, *arguments):
    command = [sys.executable, "-P", "-m", "metal_plugin.cli", "launch", *arguments]
    return subprocess.run(command, env=os.environ, cwd=home, capture_output=True, text=True)


def refusal(capsys, *arguments):
    """Run a launch that fails before it reaches the agent, and return its last line."""
    with pytest.raises(SystemExit) as exit:
        main(["launch", *arguments])
    assert exit.value.code
    return capsys.readouterr().err.splitlines()[-1]


@contextmanager
def other_server(body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"--port={server.server_port}"
        finally:
            server.shutdown()


def test_it_starts_a_server_that_stays_for_the_next_launch(home, capsys):
    fake_model(home / "models" / NAME, context=70_000)
    fake_model(home / "models/embedder", "embedding")
    (home / "json.py").write_text("raise SystemExit('the server imported a file of the project')")
    port = free_port()
    flags = f"--port={port}", "--api-key=secret"
    first = launch(home, "claude", *flags, "--models-dir=models", "--", "-p", "--", "a b")
    server = psutil.Process(int(re.search(r"kill (\d+)", first.stderr)[1]))
    try:
        assert first.returncode == 7, first.stderr
        arguments, variables = json.loads(first.stdout)
        assert arguments[2:] == ["-p", "--", "a b"]
        assert variables["ANTHROPIC_BASE_URL"] == f"http://127.0.0.1:{port}"
        assert variables["ANTHROPIC_MODEL"] == NAME
        assert variables["ANTHROPIC_AUTH_TOKEN"] == "secret"
        assert json.loads(arguments[1])["env"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "70000"
        assert "secret" not in " ".join(arguments + server.cmdline())

        assert "needs its key" in refusal(capsys, "codex", flags[0])
        assert "absent" in refusal(capsys, "codex", "absent", *flags)
        assert "needs a chat model" in refusal(capsys, "codex", *flags, "embedder")
    finally:
        server.terminate()
        server.wait(60)


def test_it_uses_a_plain_vllm_serve(home, capsys):
    os.environ["no_proxy"] = "example.test"
    listing = {"data": [{"id": "local", "root": "org/chat", "max_model_len": 8192}]}
    with other_server(json.dumps(listing)) as port:
        result = launch(home, "codex", port, "--", "exec")
        assert "has local, and not other" in refusal(capsys, "codex", "other", port)
    arguments, variables = json.loads(result.stdout)
    assert {'model="local"', "model_context_window=8192"} < set(arguments)
    assert arguments[-1] == "exec"
    assert variables["no_proxy"] == "example.test,127.0.0.1"
    assert "warning: Codex needs a context of about" in result.stderr


@pytest.mark.parametrize("body", ["<html>", "[]", '{"data": [{"id": "a"}]}', '"max_model_len"'])
def test_another_program_on_the_port(home, capsys, body):
    with other_server(body) as port:
        assert "Choose another --port" in refusal(capsys, "claude", port)


def test_mistakes_start_no_server(home, capsys):
    port = f"--port={free_port()}"
    (line,) = launch(home, "claude", "org/absent", port).stderr.splitlines()
    assert line.startswith("error: 'org/absent'") and "hf download" in line
    assert "arguments after --" in refusal(capsys, "claude", port, "--resume")
    (home / "bin/codex").unlink()
    os.environ["PATH"] = str(home / "bin")
    assert "npm install -g @openai/codex" in refusal(capsys, "codex", port)
    assert not (home / ".local").exists()


def test_codex_gets_valid_toml_and_no_key_in_its_arguments():
    name = f"{NAME}\\\n😀"
    settings = AGENTS["codex"].settings(Endpoint("http://127.0.0.1:1", name, 80_000, "secret"))
    config = tomllib.loads("\n".join(settings.arguments[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == (name, 80_000)
    assert provider["base_url"] == "http://127.0.0.1:1/v1"
    assert settings.variables[provider["env_key"]] == "secret"
    assert "secret" not in " ".join(settings.arguments)


def test_opencode_keeps_the_users_inline_config(home):
    endpoint = Endpoint("http://127.0.0.1:1", NAME, 80_000, None)
    os.environ["OPENCODE_CONFIG_CONTENT"] = '{"permission": "ask", "model": "theirs/theirs"}'
    settings = AGENTS["opencode"].settings(endpoint)
    config = json.loads(settings.variables["OPENCODE_CONFIG_CONTENT"])
    provider, _, model = config["model"].partition("/")
    assert (config["permission"], model, settings.arguments) == ("ask", NAME, [])
    assert config["provider"][provider]["models"][model]["limit"]["context"] == 80_000

    (home / "bin/opencode").write_text("#!/bin/sh\necho '  --standalone  A private server'")
    assert AGENTS["opencode"].settings(endpoint).arguments == ["--standalone"]
    os.environ["OPENCODE_CONFIG_CONTENT"] = "[]"
    with pytest.raises(ValueError, match="OPENCODE_CONFIG_CONTENT is not"):
        AGENTS["opencode"].settings(endpoint)
