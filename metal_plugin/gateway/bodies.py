"""Reads a request's body within vLLM's limit, and the two fields of it that the front needs."""

import json
import os
from http import HTTPStatus

import msgspec
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import Request
from starlette.types import Message

from metal_plugin.gateway.replies import Refusal

_LIMIT_VARIABLE = "VLLM_HTTP_MAX_REQUEST_BODY_SIZE"
_BYTES_PER_COMMA = 16  # As in a child, this bounds the memory that parsing a body takes.


class Fields(msgspec.Struct):
    model: str | None = None
    stream: object = False  # The child says what is wrong with any other value than a boolean.


_DECODER = msgspec.json.Decoder(Fields)  # It skips the other fields, without building them.


def body_limit() -> float:
    if not (text := os.getenv(_LIMIT_VARIABLE, str(32 * 2**20))).strip().isdecimal():
        raise ValueError(f"{_LIMIT_VARIABLE} is {text!r}. Set it to a number of bytes.")
    return int(text) or float("inf")


async def read_body(request: Request, limit: float) -> bytes:
    chunks, size = [], 0
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(f"{limit:,} bytes")
    async for chunk in request.stream():
        chunks.append(chunk)
        if (size := size + len(chunk)) > limit:
            raise _too_large(f"{limit:,} bytes")
    return b"".join(chunks)


async def read_fields(request: Request, body: bytes, limit: float) -> Fields:
    try:
        if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return await _read_form(request, body)
        try:
            return _DECODER.decode(body or b"{}")
        except msgspec.DecodeError:
            # vLLM's parser is slower and takes more, such as half of a surrogate pair, or a BOM.
            if body.count(b",") > limit / _BYTES_PER_COMMA:
                raise _too_large(f"{limit // _BYTES_PER_COMMA:,} values") from None
            return msgspec.convert(json.loads(body), Fields)
    except (ValueError, RecursionError, HTTPException, MultiPartException) as error:
        message = f"The request's body cannot be read ({error}). Send a JSON object, or a form."
        raise Refusal(HTTPStatus.BAD_REQUEST, "invalid_body", message) from None


async def _read_form(request: Request, body: bytes) -> Fields:
    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    async with Request(request.scope, replay).form() as form:
        model, stream = form.get("model"), str(form.get("stream")).lower()
        return Fields(model if isinstance(model, str) else None, stream in ("true", "1"))


def _too_large(limit: str) -> Refusal:
    return Refusal(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        "request_too_large",
        f"The request has more than {limit}. Send less at a time, or raise the server's "
        f"{_LIMIT_VARIABLE}.",
    )
