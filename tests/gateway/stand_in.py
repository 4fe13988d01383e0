"""Stands in for `vllm serve` as a child of the front, and starts in a fraction of a second.

It asks for memory and records its claim as an engine does. The model's `stand_in.json` sets its
behaviour, and what happens to it goes to `events.jsonl` in the folder that $STAND_IN_EVENTS names.
"""

import argparse
import hashlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

from metal_plugin.memory import grants, ledger

DEFAULTS = {"plan": 2**20, "least": None, "load_seconds": 0, "error": None, "context": 32768}


class Engine:
    def __init__(self, options):
        self.options, self.folder = options, Path(options.model)
        self.settings = DEFAULTS | json.loads((self.folder / "stand_in.json").read_text())
        self.claim = ledger.claims_folder() / f"{os.getpid()}.json"
        self.is_ending = False
        self.lock, self.counters = threading.Lock(), Counter()
        self.num_running, self.is_awake, self.last_used = 0, False, time.monotonic()

    def note(self, event, **more):
        line = {"model": self.options.served_model_name, "event": event, "pid": os.getpid()} | more
        with Path(os.environ["STAND_IN_EVENTS"], "events.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")

    def load(self):
        self.note("start", argv=sys.argv, offline=os.getenv("HF_HUB_OFFLINE"))
        if self.settings.get("has_helper"):  # Unlike an engine, this does not end with its parent.
            subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        time.sleep(self.settings["load_seconds"])
        while (self.folder / "hold").exists():
            time.sleep(0.01)
        if self.settings["error"]:
            raise ValueError(self.settings["error"])
        room = grants.ask_for_room(0)
        wanted = self.settings["plan"] or int(0.9 * room["free"])  # 0 takes what a real plan would.
        self.plan = grants.wait_for_grant(self.settings["least"] or wanted, wanted)
        self.wake()
        self.last_used = time.monotonic()

    def end(self, number, frame):
        self.is_ending = True
        time.sleep(0.1 if self.num_running else 0)
        os._exit(0)

    def wake(self):
        ledger.write_claim(self.claim, str(os.getpid()), self.plan, True)
        self.is_awake = True
        self.note("wake", size=self.plan)

    def release(self, after=0):
        with self.lock:
            if self.is_awake and not self.num_running and time.monotonic() > self.last_used + after:
                self.note("release")
                self.claim.unlink()
                self.is_awake = False
            return not self.is_awake

    def admit(self):
        """Return the code of what keeps the engine from waking, or count a request."""
        with self.lock:
            if not self.is_awake:
                if (obstacle := self.folder / "obstacle").exists():
                    return obstacle.read_text()
                self.wake()
            self.num_running += 1

    def finish(self):
        with self.lock:
            self.num_running, self.last_used = self.num_running - 1, time.monotonic()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def answer(self, content, status=200):
        body = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        path, name = self.path.partition("?")[0], engine.options.served_model_name
        if path == "/v1/models":
            self.answer({"data": [{"id": name, "max_model_len": engine.settings["context"]}]})
        elif path == "/metrics":
            counters = engine.counters.items()
            self.answer("".join(f'vllm:{key}_total{{engine="0"}} {n}.0\n' for key, n in counters))
        else:
            self.answer({}, 200 if path in ("/health", f"/v1/responses/of-{name}") else 404)

    def do_POST(self):
        path, body = self.path.partition("?")[0], b""
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        echo = {"model": engine.options.served_model_name, "path": self.path}
        echo |= {"digest": hashlib.sha256(body).hexdigest(), "headers": dict(self.headers)}
        if path == "/v1/idle/release":
            return self.answer({}, 200 if engine.release() else 409)
        if path.endswith(("tokenize", "count_tokens", "render")):
            return self.answer(echo)
        if code := engine.admit():
            return self.answer({"error": {"message": "It cannot wake.", "code": code}}, 503)
        fields = {}
        with suppress(ValueError):
            fields = json.loads(body)
        try:
            self.generate(fields, echo)
        except OSError:
            engine.note("abort")
            self.close_connection = True
        finally:
            engine.finish()

    def generate(self, fields, echo):
        engine.note("request")
        if fields.get("refuse"):
            return self.answer({"error": {"message": fields["refuse"], "code": 400}}, 400)
        engine.counters.update(prompt_tokens=10, prompt_tokens_cached=8)
        if is_stream := fields.get("stream"):
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
        for index in range(fields.get("max_tokens", 3)):
            if select.select([self.connection], [], [], fields.get("token_seconds", 0))[0]:
                raise ConnectionResetError
            if engine.is_ending:  # vLLM reports an aborted request as a success.
                break
            if index == fields.get("crash_at"):
                print("(EngineCore pid=1) ERROR [core.py:1] RuntimeError: The GPU has gone.")
                os._exit(1)
            engine.counters["generation_tokens"] += 1
            if is_stream:
                delta = {"content": fields.get("token", f"word{index} ")}
                self.chunk(f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta}]})}\n\n")
        if is_stream:
            self.chunk("data: [DONE]\n\n")
            self.chunk("")
        else:
            self.answer(echo)

    def chunk(self, text):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(text.encode()), text.encode()))


class Server(ThreadingUnixStreamServer):
    daemon_threads, request_queue_size = True, 128

    def service_actions(self):
        engine.release(after=engine.options.idle_seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("command", "model", "--uds", "--served-model-name"):
        parser.add_argument(name)
    parser.add_argument("--additional-config.idle_seconds", dest="idle_seconds", type=float)
    engine = Engine(parser.parse_known_args()[0])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # vLLM is slow to end while it loads.
    engine.load()
    signal.signal(signal.SIGTERM, engine.end)
    Server(engine.options.uds, Handler).serve_forever(0.05)
