"""ASGI middleware that refuses a request by its body, before vLLM spends time or memory on it.

The checks run as the route reads the body, and so after authentication.
"""

import json
from contextlib import suppress
from http import HTTPStatus

from fastapi import HTTPException
from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs

from metal_plugin.models.configs import Config
from metal_plugin.platform.serving.beam_search import allow_token_lists, dropped_by_beam_search
from metal_plugin.platform.serving.fields import Fields

# A token id takes a few bytes of JSON, and some 60 once it is parsed. So a body may have one comma
# for this many bytes of its limit, which by default allows two million token ids.
_BYTES_PER_COMMA = 16
_INTEGER = TypeAdapter(int)
_RAISE_LIMIT = "Send less at a time, or raise the server's VLLM_HTTP_MAX_REQUEST_BODY_SIZE."


class Bodies:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if engine := getattr(getattr(scope.get("app"), "state", None), "engine_client", None):
            allow_token_lists(engine.input_processor)
        is_read = False

        async def receive_checked() -> Message:
            nonlocal is_read
            if is_read:
                return await receive()
            is_read = True
            message = await _read_within_limit(scope, receive)
            if message["type"] == "http.request":
                _check_fields(await _fields(scope, message))
            return message

        await self.app(scope, receive_checked, send)


async def _read_within_limit(scope: Scope, receive: Receive) -> Message:
    """Return the whole body as one message, or else the client's disconnection."""
    limit = envs.VLLM_HTTP_MAX_REQUEST_BODY_SIZE or float("inf")
    declared = int(Request(scope).headers.get("content-length", 0))
    chunks, size, num_commas = [], 0, 0
    while max(size, declared) <= limit and num_commas <= limit / _BYTES_PER_COMMA:
        if (message := await receive())["type"] != "http.request":
            return message
        chunks.append(chunk := message.get("body", b""))
        size, num_commas = size + len(chunk), num_commas + chunk.count(b",")
        is_within = size <= limit and num_commas <= limit / _BYTES_PER_COMMA
        if is_within and not message.get("more_body"):
            return {"type": "http.request", "body": b"".join(chunks)}
    excess = f"{limit:,} bytes"
    if max(size, declared) <= limit:
        excess = f"{limit // _BYTES_PER_COMMA:,} token ids or other values"
    raise HTTPException(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The request has more than {excess}. {_RAISE_LIMIT}"
    )


async def _fields(scope: Scope, message: Message) -> Config:
    """Return the fields of a request that can ask for several sequences, and otherwise none.

    vLLM itself says what is wrong with a body that cannot be parsed.
    """

    async def replay() -> Message:
        return message

    fields, body = None, message["body"]
    if scope["path"].endswith("/chat/completions"):
        with suppress(ValueError, RecursionError):
            if not Fields(body).get("use_beam_search"):  # A long conversation is not parsed twice.
                return {}
    if scope["path"].endswith(("/completions", "/invocations")):
        with suppress(ValueError, RecursionError):
            fields = json.loads(body)
    elif b"use_beam_search" in body:
        async with Request(scope, replay).form() as form:
            fields = dict(form)
    return fields if isinstance(fields, dict) else {}


def _check_fields(fields: Config) -> None:
    if dropped := dropped_by_beam_search(fields):
        raise HTTPException(
            HTTPStatus.BAD_REQUEST,
            f"Beam search would ignore {', '.join(dropped)}. Leave that out, or use_beam_search.",
        )
    prompts, n = fields.get("prompt"), 1
    with suppress(ValueError):  # vLLM also takes 128.0 and "128".
        n = _INTEGER.validate_python(fields.get("n"))
    if not (isinstance(prompts, list) and n > 1):
        return
    num_sequences = n * sum(isinstance(prompt, str | list) for prompt in prompts)
    if num_sequences > (limit := max(envs.VLLM_MAX_COMPLETION_PROMPTS, envs.VLLM_MAX_N_SEQUENCES)):
        raise HTTPException(
            HTTPStatus.BAD_REQUEST,
            f"The prompts times n make {num_sequences} sequences, and the limit is {limit}. Send "
            "fewer at a time, or raise the server's VLLM_MAX_COMPLETION_PROMPTS.",
        )
