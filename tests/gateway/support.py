"""Runs the real `metal-plugin serve`, with real children or with stand-ins."""

import json
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

ROOT, MIB = Path(__file__).parents[2], 2**20
_WITH_STAND_INS = f"""
import os, sys
from metal_plugin.cli import main
from metal_plugin.gateway import command, fleet, replies, slot
command.VLLM = (sys.executable, {str(Path(__file__).with_name("stand_in.py"))!r})
replies.KEEP_ALIVE_SECONDS = float(os.getenv("KEEP_ALIVE_SECONDS", replies.KEEP_ALIVE_SECONDS))
slot.TURN_SECONDS = fleet.SETTLING_SECONDS = 0.05
fleet.HUNG_SECONDS = float(os.getenv("HUNG_SECONDS", fleet.HUNG_SECONDS))
main()
"""
_CONFIGS = {
    "chat": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "embedding": {"model_type": "bert", "architectures": ["BertModel"]},
    "reranking": {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification"],
        "id2label": {"0": "LABEL_0"},
    },
    "speech": {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]},
}


def fake_model(folder, kind="chat", size=1024, **behaviour):
    """Write a model that the front lists. stand_in.py's DEFAULTS has the keys of `behaviour`."""
    folder.mkdir(parents=True)
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"weight": tensor}).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + size)
    (folder / "config.json").write_text(json.dumps(_CONFIGS[kind]))
    (folder / "tokenizer.json").write_text("{}")
    (folder / "stand_in.json").write_text(json.dumps(behaviour))
    return folder


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def budget_flags(size):
    """Return the flag that gives the models `size` bytes together."""
    from metal_plugin.memory.device import read_device

    return "--gpu-memory-utilization", str(size / read_device().working_set)


def serve_command(*arguments, real=False):
    start = ("-m", "metal_plugin.cli") if real else ("-c", _WITH_STAND_INS)
    return [sys.executable, *start, "serve", "--port=0", *map(str, arguments)]


def environment(home, **changes):
    """Return an environment in which the front finds no model or setting of the user's."""
    dropped = ("HF_", "XDG_", "VLLM_API_KEY", "VLLM_ENABLE_V1_MULTIPROCESSING")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    ours = {"HOME": home, "VLLM_CACHE_ROOT": home / "vllm", "STAND_IN_EVENTS": home}
    ours |= {"PYTHONPATH": ROOT} | changes
    if sys.platform != "darwin":
        ours.setdefault("METAL_PLUGIN_BACKEND", "portable")
    return inherited | {name: str(value) for name, value in ours.items()}


class Front:
    def __init__(self, home, process, log):
        self.home, self.process, self._log = home, process, log
        listening = wait_for(
            lambda: re.search(r"Listening on (http\S+),", self.log) or process.poll() is not None
        )
        assert process.poll() is None, self.log
        self.url = listening[1]
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False, verify=False)

    @property
    def log(self):
        return Path(self._log).read_text()

    def post(self, path, model=None, **fields):
        return self.http.post(path, json=({"model": model} if model else {}) | fields)

    def chat(self, model=None, **fields):
        return self.post("/v1/chat/completions", model, **fields)

    def stream(self, model, path="/v1/chat/completions", **fields):
        return self.http.stream("POST", path, json={"model": model, "stream": True} | fields)

    def status(self, model):
        return next(
            x for x in self.http.get("/gateway/status").json()["models"] if x["id"] == model
        )

    def wait_for_state(self, model, state, seconds=30):
        wait_for(lambda: self.status(model)["state"] == state, seconds)

    def events(self, model=None, event=None):
        file = self.home / "events.jsonl"
        lines = map(json.loads, file.read_text().splitlines() if file.exists() else ())
        return [x for x in lines if model in (None, x["model"]) and event in (None, x["event"])]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def servers(self):
        """Return each child's process, by the name of its model."""
        found = {}
        for keeper in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error, ValueError):
                (server,) = keeper.children()
                found[flag_of(server, "--served-model-name")] = server
        return found


def flag_of(process, flag):
    (value,) = (x.partition("=")[2] for x in process.cmdline() if x.startswith(f"{flag}="))
    return value


@contextmanager
def front(home, *arguments, real=False, **variables):
    """Run the front with `home` as its home folder, until the block ends."""
    with tempfile.NamedTemporaryFile() as log:
        command, env = serve_command(*arguments, real=real), environment(home, **variables)
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=home)
        try:
            running = Front(home, process, log.name)
            with running.http:
                yield running
        except BaseException as error:
            error.add_note(f"The front's log ends:\n{Path(log.name).read_text()[-6000:]}")
            raise
        finally:
            process.terminate()
            process.wait(60)
