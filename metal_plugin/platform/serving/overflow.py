"""Reports a prompt that overflows the context in the way that makes an agent compact it.

After any other error, an agent sends the same conversation again with every later turn.
"""

import json
import re
import time
from collections import deque
from contextlib import suppress
from http import HTTPStatus
from uuid import uuid4

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Scope, Send

from metal_plugin.models.configs import Config

# vLLM has no code for this error, so these are its wordings. They count only near the start of
# the message, since other errors go on to quote the conversation.
_OVERFLOW = re.compile(rb'"message":"[^"]{0,60}(maximum context length|exceeds the max_model_len)')
_NO_ROOM = re.compile(rb'(?<="message":")max_tokens must be at least 1, got 0[^"]*')


def reporting_full_context(context: int, send: Send) -> Send:
    """Return `send` for a Chat or Messages request that does not itself ask for zero tokens.

    If the prompt exactly fills the context, vLLM lowers `max_tokens` to 0 and then refuses that.
    """
    refusal: Message | None = None

    async def send_reported(message: Message) -> None:
        nonlocal refusal
        if message.get("status") == HTTPStatus.BAD_REQUEST:
            refusal = message
            return
        if refusal:
            wording = (
                f"This model's maximum context length is {context} tokens, and your prompt leaves "
                "none for a reply. Please reduce the length of the input prompt."
            )
            message = {**message, "body": _NO_ROOM.sub(wording.encode(), message["body"])}
            MutableHeaders(scope=refusal)["content-length"] = str(len(message["body"]))
            await send(refusal)
            refusal = None
        await send(message)

    return send_reported


class Overflows:
    """Turns vLLM's refusal of a streamed request to the Responses API into a stream.

    OpenAI's stream ends in `response.failed`. Codex compacts after that only early in a session,
    but always does after an interrupted response that has filled the context. It then tries again
    at once, so a turn that is still too long fails instead, which ends the retries.
    """

    def __init__(self) -> None:
        self._interrupted: deque[object] = deque(maxlen=256)  # The ids of Codex's turns

    def reporting(self, scope: Scope, model: object, send: Send) -> Send:
        """Return `send` for one streamed request."""
        refusal: Message | None = None
        turn = _codex_turn(scope)

        async def send_reported(message: Message) -> None:
            nonlocal refusal
            if message.get("status") == HTTPStatus.BAD_REQUEST:
                refusal = message
                return
            if message.get("status") == HTTPStatus.OK and turn in self._interrupted:
                self._interrupted.remove(turn)  # A long turn may overflow again.
            if refusal and _OVERFLOW.search(message["body"]):
                if turn is None or turn in self._interrupted:
                    ending = _failed(json.loads(message["body"])["error"]["message"])
                else:
                    self._interrupted.append(turn)
                    ending = _interrupted(scope["app"].state.vllm_config.model_config.max_model_len)
                message = {**message, "body": _stream(model, ending)}
                headers = [h for h in refusal["headers"] if not h[0].startswith(b"content-")]
                headers.append((b"content-type", b"text/event-stream"))
                refusal = {**refusal, "status": HTTPStatus.OK.value, "headers": headers}
            if refusal:
                await send(refusal)
                refusal = None
            await send(message)

        return send_reported


def _codex_turn(scope: Scope) -> object:
    """Return the id of Codex's turn, or None for its compactions and for other clients."""
    with suppress(ValueError, RecursionError):
        match json.loads(Headers(scope=scope).get("x-codex-turn-metadata", "null")):
            case {"request_kind": "turn", "turn_id": turn}:
                return turn
    return None


def _failed(message: str) -> Config:
    return {"status": "failed", "error": {"code": "context_length_exceeded", "message": message}}


def _interrupted(context: int) -> Config:
    # vLLM stops counting a prompt's tokens at the end of the context.
    usage = {"input_tokens": context, "output_tokens": 0, "total_tokens": context}
    return {"status": "incomplete", "incomplete_details": {"reason": "interrupted"}, "usage": usage}


def _stream(model: object, ending: Config) -> bytes:
    """Return the events of a response that has no output, and ends with these fields."""
    created = {
        "id": f"resp_{uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": model,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
    states = {"response.created": created, f"response.{ending['status']}": created | ending}
    events = (
        {"type": kind, "sequence_number": number, "response": response}
        for number, (kind, response) in enumerate(states.items())
    )
    return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode()
