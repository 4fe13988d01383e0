"""ASGI middleware that answers a bad LoRA adapter with HTTP 400, where vLLM would send 500."""

import json
from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from metal_plugin.errors import BAD_ADAPTER


class Adapters:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].endswith(("_lora_adapter", "/adapters")):
            return await self.app(scope, receive, send)
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        await self.app(scope, receive, keep)
        start, body = messages[0], b"".join(message.get("body", b"") for message in messages)
        if start["status"] == HTTPStatus.INTERNAL_SERVER_ERROR and BAD_ADAPTER.encode() in body:
            error = json.loads(body)["error"] | {"type": "BadRequestError", "code": 400}
            error["message"] = error["message"][error["message"].index(BAD_ADAPTER) :]
            response = JSONResponse({"error": error}, HTTPStatus.BAD_REQUEST)
            response.raw_headers += [
                h for h in start["headers"] if not h[0].startswith(b"content-")
            ]
            return await response(scope, receive, send)
        for message in messages:
            await send(message)
