"""The real Claude Code, Codex and OpenCode through one session each, started by `launch`.

They share a server, a scratch HOME and one restart. The fixtures are the session's turns, in order.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from PIL import Image
from transformers import AutoTokenizer

from tests.agents import script
from tests.parallel.nodes import free_port, loopback_only
from tests.support import tiny
from tests.support.architectures import FULL, LINEAR
from tests.support.server import SMOL

pytestmark = pytest.mark.agents
each_agent = pytest.mark.parametrize("agent", script.TOOLS)

CONTEXT = 65_536
SECONDS = 900  # The limit on one turn, which may include the model's start.
QUIET = (
    *("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DO_NOT_TRACK"),
    *("OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH", "VLLM_NO_USAGE_STATS"),
)
# For each agent: the arguments that send one message, and those that make it go on with a session.
COMMANDS = {
    "claude": (["--output-format=json", "--print"], ["--continue"]),
    "codex": (["exec", "--skip-git-repo-check"], ["resume", "--last"]),
    "opencode": (["run"], ["--continue"]),
}
# The user's own files name another model, at a port of this machine on which nothing listens.
OWN_FILES = {
    ".claude/settings.json": """{"model": "opus", "env": {"ANTHROPIC_BASE_URL": "ELSEWHERE",
        "ANTHROPIC_AUTH_TOKEN": "theirs", "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "1000000"}}""",
    ".codex/config.toml": """model = "theirs"
        model_provider = "theirs"
        check_for_update_on_startup = false
        analytics.enabled = false
        model_providers.theirs = { name = "Theirs", base_url = "ELSEWHERE" }""",
    ".config/opencode/opencode.json": """{"$schema": "https://opencode.ai/config.json",
        "model": "theirs/theirs", "provider": {"theirs": {"npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": "ELSEWHERE"}, "models": {"theirs": {}}}}}""",
}


def save_model(folder, template):
    """Save a tiny hybrid with a real vocabulary, so that prompts have their real sizes."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tags = ("think", "tool_call", "tool_response")
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])
    tokenizer.chat_template, tokenizer.model_max_length = template, CONTEXT
    tokenizer.save_pretrained(folder)
    heads = ("num_attention_heads", "num_key_value_heads")
    heads += ("linear_num_key_heads", "linear_num_value_heads")
    tiny.save(
        folder,
        "qwen3_5",
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        max_position_embeddings=CONTEXT,
        num_hidden_layers=2,
        layer_types=[LINEAR, FULL],
        **dict.fromkeys(heads, 1),
    )
    return tokenizer


class User:
    """Runs `launch` as one user would, with a project folder for each agent."""

    def __init__(self, root, prefix, template):
        self.root, self.home, self._prefix, self._port = root, root / "home", prefix, free_port()
        self.servers, self._begun = [], set()
        self.tokenizer = save_model(root / "models/org/hybrid", template)
        flags = "--logits-processors tests.agents.script:Replies --max-num-seqs 4"
        flags += " --middleware tests.agents.script.Responses --gpu-memory-utilization 0.2"
        self.files = {
            name: text.replace("ELSEWHERE", f"http://127.0.0.1:{free_port()}")
            for name, text in OWN_FILES.items()
        } | {".config/metal-plugin/config.toml": f'version = 1\nflags."org/hybrid" = "{flags}"'}
        for name, text in self.files.items():
            (self.home / name).parent.mkdir(parents=True)
            (self.home / name).write_text(text)
        for agent in COMMANDS:
            (root / agent).mkdir()
            Image.new("RGB", (64, 64), "red").save(root / agent / "picture.png")
            lines = "".join(f"{number} is a line of the large file\n" for number in range(700))
            (root / agent / "large.txt").write_text(f"{lines}cue-large\n")
            (root / agent / "small.txt").write_text("cue-small\n")
        kept = ("PATH", "TMPDIR", "LD_PRELOAD", "VLLM_CACHE_ROOT")
        self._variables = {name: os.environ[name] for name in kept if name in os.environ} | {
            "HOME": str(self.home),
            "LANG": "en_US.UTF-8",
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "METAL_PLUGIN_BACKEND": "portable",
            "MLX_DISABLE_COMPILE": "1",  # On a CPU, each fused kernel calls a C++ compiler.
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_API_KEY": "a-key",
            script.FOLDER_VARIABLE: str(root),
            **dict.fromkeys(QUIET, "1"),
        }

    def launch(self, agent, *arguments):
        command = [*self._prefix, sys.executable, "-m", "metal_plugin.cli", "launch", agent]
        command += [f"--port={self._port}", f"--models-dir={self.root / 'models'}"]
        errors = self.root / f"{agent}-{time.monotonic_ns()}.log"
        try:
            with errors.open("w") as file:
                result = subprocess.run(
                    [*command, "--", *arguments],
                    cwd=self.root / agent,
                    env=self._variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=file,
                    text=True,
                    timeout=SECONDS,
                )
        finally:
            started = re.findall(r"To stop it: kill (\d+)", errors.read_text())
            self.servers += [psutil.Process(int(pid)) for pid in started]
        result.stderr = errors.read_text()
        return result

    def say(self, agent, message):
        sending, continuing = COMMANDS[agent]
        continuing = continuing if agent in self._begun else []
        self._begun.add(agent)
        return self.launch(agent, *sending, *continuing, message)

    def start_server(self):
        result = self.launch("claude", "--version")
        assert result.returncode == 0, result.stderr

    def stop_server(self):
        while self.servers:
            with suppress(psutil.NoSuchProcess):
                server = self.servers.pop()
                server.terminate()
                server.wait(60)

    def records(self, name):
        return [json.loads(line) for line in (self.root / f"{name}.jsonl").read_text().splitlines()]

    def prompts(self, agent, *cues):
        return [p for p in self.records("prompts") if p["agent"] == agent and p["cue"] in cues]


def assert_said(result, text):
    assert text in result.stdout, f"{result.stdout[-2000:]}\n{result.stderr[-2000:]}"


@pytest.fixture(scope="module")
def user(request, tmp_path_factory):
    if missing := [agent for agent in COMMANDS if not shutil.which(agent)]:
        pytest.fail(f"{', '.join(missing)} must be on the PATH: see docs/agents.md.")
    if not (template := request.config.getoption("chat_template")):
        pytest.fail("Give Qwen3.6's template with --chat-template=FILE: see docs/agents.md.")
    with loopback_only() as prefix:
        user = User(tmp_path_factory.mktemp("agents"), prefix, Path(template).read_text())
        try:
            user.start_server()
            yield user
        finally:
            user.stop_server()


@pytest.fixture(scope="module")
def looked(user):
    return {agent: user.say(agent, "cue-look") for agent in COMMANDS}


@pytest.fixture(scope="module")
def thanked(user, looked):
    return user.say("claude", "cue-thanks")


@pytest.fixture(scope="module")
def restarted(user, thanked):
    with ThreadPoolExecutor() as pool:
        turns = {agent: pool.submit(user.say, agent, "cue-restart") for agent in COMMANDS}
        while not all(user.prompts(a, "cue-restart") or turn.done() for a, turn in turns.items()):
            time.sleep(1)
        time.sleep(10)  # Each is now some way into a reply that does not end.
        user.stop_server()
        (user.root / script.RESTARTED).touch()
        time.sleep(5)  # Each finds the port closed.
        user.start_server()
    return {agent: turn.result() for agent, turn in turns.items()}


@pytest.fixture(scope="module")
def overflowed(user, restarted):
    """Have each agent read just more than fits, in a script whose tokens it underestimates."""
    results, rng = {}, random.Random(0)
    for agent in COMMANDS:
        room = CONTEXT - user.prompts(agent, "cue-restart", "cue-small")[-1]["size"]
        for number in range(script.NUM_DENSE_FILES):
            text = ""
            while len(user.tokenizer.encode(text)) < room / script.NUM_DENSE_FILES:
                text += "".join(chr(rng.randrange(0xA000, 0xA400)) for _ in range(40)) + "\n"
            (user.root / agent / f"dense{number}.txt").write_text(f"{text}cue-dense\n")
        earlier = len(user.records("responses"))
        results[agent] = user.say(agent, "cue-overflow"), user.records("responses")[earlier:]
    return results


@each_agent
def test_it_calls_tools_and_goes_on_after_an_image(user, looked, agent):
    assert_said(looked[agent], "I have read the large file.")
    assert user.prompts(agent, "[An image was left out")


def test_claude_code_recomputes_under_a_tenth_after_a_short_message(user, thanked, record_property):
    assert_said(thanked, "You are welcome.")
    usage = json.loads(thanked.stdout)["usage"]
    size = user.prompts("claude", "cue-thanks")[0]["size"]
    recomputed = size - usage["cache_read_input_tokens"]
    record_property("recomputed", f"{recomputed:,} of {size:,} tokens")
    # If the first turn's thinking were dropped, all that follows the first prompt would be new.
    assert size - user.prompts("claude", "cue-look")[0]["size"] > size / 5
    assert 0 < recomputed < size / 10


@each_agent
def test_its_turn_survives_a_restart_in_mid_stream(user, restarted, agent):
    assert_said(restarted[agent], "I have read the small file.")
    assert len(user.prompts(agent, "cue-restart")) > 1


@each_agent
def test_it_compacts_after_an_overflow_and_ends_its_session(user, overflowed, agent):
    result, responses = overflowed[agent]
    assert any(re.search("maximum context length|interrupted", r["body"]) for r in responses)
    assert_said(result, "I have read the dense files.")
    last = user.say(agent, "cue-goodbye")
    assert_said(last, "Goodbye.")
    assert last.returncode == 0
    assert user.prompts(agent, "cue-goodbye")[-1]["compacted"]


def test_the_users_own_files_are_unchanged(user, overflowed):
    assert {name: (user.home / name).read_text() for name in user.files} == user.files
