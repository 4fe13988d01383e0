"""The `metal-plugin launch` command, which runs a coding agent on a local model."""

import argparse
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from metal_plugin.cli import models
from metal_plugin.cli.agents import AGENTS, Endpoint
from metal_plugin.cli.serve import DEFAULT_PORT
from metal_plugin.gateway.catalog import Kind, UnknownModel
from metal_plugin.models.stores import full_path, gguf_at
from metal_plugin.network import LOOPBACK

START_SECONDS = 60  # The server has this long to answer. Loading a model has no limit.


def run(arguments: list[str]) -> int:
    """Replace this process with the agent, or return the exit status of a failure."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = _parse(arguments[:end])
    try:
        _launch(options, arguments[end + 1 :])
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="metal-plugin launch",
        usage=f"%(prog)s {'|'.join(AGENTS)} [MODEL] [options] [-- the agent's arguments]",
        description="Run a coding agent on a local model, and start the server if none is running.",
        allow_abbrev=False,
    )
    parser.add_argument("agent", choices=AGENTS)
    parser.add_argument("model", nargs="?", help="a name, an alias or a path")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="the server's port")
    parser.add_argument(
        "--api-key", default=os.getenv("VLLM_API_KEY"), help="the server's key, or VLLM_API_KEY"
    )
    models.add_arguments(parser)
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        parser.error(f"unknown argument {unknown[0]}. Put the agent's arguments after --")
    if not 0 < options.port < 2**16:
        parser.error("--port must be between 1 and 65535")
    return options


def _launch(options: argparse.Namespace, arguments: list[str]) -> NoReturn:
    agent = AGENTS[options.agent]
    if not shutil.which(options.agent):
        raise ValueError(
            f"{agent.title} is not installed, or `{options.agent}` is not on the PATH. "
            f"Run: npm install -g {agent.package}"
        )
    endpoint = _find_endpoint(options)
    if endpoint.context < agent.least_context:
        _say(
            f"warning: {agent.title} needs a context of about {agent.least_context:,} tokens, and "
            f"{endpoint.model} has {endpoint.context:,}. `metal-plugin list` shows the others'."
        )
    settings = agent.settings(endpoint)
    bypassed = ",".join(filter(None, [os.getenv("no_proxy") or os.getenv("NO_PROXY"), LOOPBACK]))
    variables = {**os.environ, "no_proxy": bypassed, "NO_PROXY": bypassed, **settings.variables}
    _say(f"Running {agent.title} on {endpoint.model}, with {endpoint.context:,} tokens of context.")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The agent would inherit Python's SIG_IGN.
    os.execvpe(options.agent, [options.agent, *settings.arguments, *arguments], variables)


class _Reply(NamedTuple):
    is_front: bool  # It came from `metal-plugin serve`, and not from a plain `vllm serve`.
    body: dict[str, Any]


def _find_endpoint(options: argparse.Namespace) -> Endpoint:
    """Return the model that the options name, once a server has loaded it."""
    if not (listing := _request(options, "/v1/models")):
        listing = _start_server(options)
    elif options.models_dirs or options.config:
        _say("warning: A server is running already, so --models-dir and --config have no effect.")
    served, name = {entry["id"]: entry for entry in listing.body["data"]}, options.model
    if name and name not in served and (Path(name).exists() or gguf_at(name)):
        name = str(full_path(Path(name)))
    if listing.is_front:
        _say(f"Loading {name or 'the default model'}, unless it is running.")
        loaded = _request(options, "/gateway/load", {"model": name} if name else {})
        if not loaded:
            raise ValueError(f"The server on port {options.port} has stopped. Try again.")
        entry = loaded.body
        if entry["kind"] != Kind.CHAT:
            raise ValueError(f"{entry['id']} is for {entry['kind']}. An agent needs a chat model.")
    else:
        matches = [e for e in served.values() if name in (None, e["id"], e.get("root"))]
        if not matches:
            raise ValueError(
                f"The server on port {options.port} has {', '.join(served)}, and not {name}. "
                "Leave the model out, or choose another --port."
            )
        # An adapter has the context of its base, which is listed first.
        entry = matches[0] | {"max_model_len": listing.body["data"][0]["max_model_len"]}
    url = f"http://{LOOPBACK}:{options.port}"
    return Endpoint(url, entry["id"], entry["max_model_len"], options.api_key)


def _request(
    options: argparse.Namespace, path: str, body: dict[str, str] | None = None
) -> _Reply | None:
    """GET `path`, or POST `body` and wait for as long as it takes. None means that none listens."""
    headers = {"Content-Type": "application/json"}
    if options.api_key:
        headers["Authorization"] = f"Bearer {options.api_key}"
    method, text, timeout = ("GET", None, 10) if body is None else ("POST", json.dumps(body), None)
    connection = http.client.HTTPConnection(LOOPBACK, options.port, timeout=timeout)
    try:
        connection.request(method, path, text, headers)
        response = connection.getresponse()
        data = response.read()
    except ConnectionRefusedError:
        return None
    except (OSError, http.client.HTTPException) as error:
        raise ValueError(
            f"The program on port {options.port} did not answer ({error!r}). "
            "Try again, or choose another --port."
        ) from None
    finally:
        connection.close()
    if response.status == 401:
        raise ValueError(
            f"The server on port {options.port} needs its key, in --api-key or VLLM_API_KEY."
        )
    if response.getheader("Server") == "metal-plugin":
        if response.status != 200:
            raise ValueError(json.loads(data)["error"]["message"])
        return _Reply(True, json.loads(data))
    with suppress(ValueError, LookupError, TypeError):
        if json.loads(data)["data"][0]["max_model_len"]:
            return _Reply(False, json.loads(data))
    raise ValueError(
        f"Port {options.port} belongs to a program other than `metal-plugin serve` and "
        "`vllm serve`. Choose another --port."
    )


def _start_server(options: argparse.Namespace) -> _Reply:
    """Start `metal-plugin serve` apart from this terminal, and return its list of models."""
    # The server outlives the agent, so it keeps no hold on the project's folder.
    flags = [f"--port={options.port}"]
    flags += [f"--models-dir={folder}" for folder in options.models_dirs]
    flags += [f"--config={options.config}"] if options.config else []
    try:
        models.read_catalog(options).get(options.model)
    except UnknownModel:
        if not options.model:
            raise
        models.read_catalog(options, [options.model])  # This raises unless it is a model's path.
        flags.append(str(full_path(Path(options.model))))
    log = _log_file(options.port)
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "metal_plugin.cli", "serve", *flags],
            cwd="/",
            env=os.environ | ({"VLLM_API_KEY": options.api_key} if options.api_key else {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    deadline = time.monotonic() + START_SECONDS
    while not (listing := _request(options, "/v1/models")):
        if server.poll() is not None or time.monotonic() > deadline:
            server.terminate()
            lines = log.read_text(errors="replace").splitlines() or ["It printed nothing."]
            raise ValueError(f"The server did not start: {lines[-1].removeprefix('error: ')}")
        time.sleep(0.1)
    _say(f"Started the server at http://{LOOPBACK}:{options.port}, with its log in {log}.")
    _say(f"It stays for the next session. To stop it: kill {server.pid}")
    return listing


def _log_file(port: int) -> Path:
    state = Path(os.getenv("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "metal-plugin" / f"serve-{port}.log"


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
