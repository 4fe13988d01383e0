"""ASGI middleware that ends start-up with the address, the context and a command to try."""

import asyncio
import json
import shlex
from argparse import Namespace

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs

from metal_plugin.log import logger
from metal_plugin.network import LOOPBACK

_CHAT, _AUDIO = "/v1/chat/completions", "/v1/audio/transcriptions"
# The command to try is for the first of these routes that the server has.
_EXAMPLES: dict[str, dict[str, object]] = {
    _AUDIO: {},
    _CHAT: {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/completions": {"prompt": "Once upon a time"},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "Which is a fruit?", "documents": ["A chair", "A pear"]},
    "/classify": {"input": "Hello"},
    "/pooling": {"input": "Hello"},
}


class Ready:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            return await self.app(scope, receive, send)
        announcing = asyncio.create_task(_announce(scope["app"]))
        try:
            await self.app(scope, receive, send)
        finally:
            announcing.cancel()


async def _announce(app: FastAPI) -> None:
    """Log the block once the socket listens. Of several API servers, only the first does."""
    server, engine = (getattr(app.state, name, None) for name in ("server", "engine_client"))
    if server is None or engine is None or engine.renderer.api_process_rank > 0:
        return
    while not server.started:
        await asyncio.sleep(0.01)
    args, routes = app.state.args, {getattr(route, "path", "") for route in app.routes}
    logger.info("%s", ready_block(args, routes, engine.model_config.max_model_len))


def ready_block(args: Namespace, routes: set[str], context: int) -> str:
    name = (args.served_model_name or [args.model])[0]
    scheme = "https" if args.ssl_keyfile and args.ssl_certfile else "http"
    host = {"": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}.get(args.host or "", args.host)
    url = f"{scheme}://[{host}]:{args.port}" if ":" in host else f"{scheme}://{host}:{args.port}"
    route, options = _example(args, routes, name)
    if args.uds:
        target = ["--unix-socket", args.uds, f"{scheme}://localhost{route}"]
    else:
        target = [url + route]
    command = shlex.join(["curl", *target, *options])
    if any(args.api_key or [envs.VLLM_API_KEY]):
        command += ' -H "Authorization: Bearer $VLLM_API_KEY"'
    return (
        f"Ready to serve {name}\n"
        f"  Address  {f'unix:{args.uds}' if args.uds else url}\n"
        f"  Context  {context:,} tokens\n"
        f"  Try      {command}"
    )


def _example(args: Namespace, routes: set[str], name: str) -> tuple[str, list[str]]:
    """Return a route that suits the model, and curl's options for a request to it."""
    usable = routes if getattr(args, "can_chat", True) else routes - {_CHAT}
    route = next((route for route in _EXAMPLES if route in usable), None)
    if route is None or args.skip_tokenizer_init or args.tokens_only:
        return "/v1/models", []
    if route == _AUDIO:
        return route, ["--form-string", f"model={name}", "-F", "file=@speech.wav"]
    return route, ["--json", json.dumps({"model": name} | _EXAMPLES[route], ensure_ascii=False)]
