"""A real `vllm serve` on the loopback address."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import openai

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def environment(backend, **changes):
    inherited = {k: v for k, v in os.environ.items() if k != "VLLM_ENABLE_V1_MULTIPROCESSING"}
    return inherited | {"METAL_PLUGIN_BACKEND": str(backend)} | changes


def serve_command(model, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    vllm = Path(sys.executable).with_name("vllm")
    return [vllm, "serve", str(model), "--host", "127.0.0.1", "--port", str(port), *flags], port


class Server:
    def __init__(self, process, port, log):
        self.process, self._log = process, log
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @property
    def log(self):
        return Path(self._log).read_text()

    def wait_until_ready(self, seconds=600):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                return self.client.models.list()
            except openai.APIConnectionError:
                time.sleep(0.5)
        raise AssertionError(f"the server did not start:\n{self.log}")


@contextmanager
def started(model, backend, *flags, within=(), **variables):
    command, port = serve_command(model, "--served-model-name", "model", *flags)
    if "tests.support" in " ".join(map(str, flags)):
        variables["PYTHONPATH"] = str(Path(__file__).parents[2])
    with tempfile.NamedTemporaryFile() as log:
        env = environment(backend, **variables)
        process = subprocess.Popen([*within, *command], env=env, stdout=log, stderr=log)
        try:
            yield Server(process, port, log.name)
        except Exception as error:
            error.add_note(f"The server's log ends:\n{Path(log.name).read_text()[-4000:]}")
            raise
        finally:
            process.terminate()
            process.wait(60)


@contextmanager
def serving(*arguments, **variables):
    with started(*arguments, **variables) as server:
        server.wait_until_ready()
        yield server
