"""Tests the middleware on scripted streams, for cases that a real server cannot produce on cue."""

import asyncio
from argparse import Namespace

import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

from metal_plugin.platform.serving import streams

TOKEN = 'data: {"text": "error"}\n\n'
REFUSAL = 'data: {"error": {"code": 422}}\n\n'
FAILURE = 'data: {"error": {"code": 500}}\n\n'


def play(*script, interval=0):
    """Return the response to a stream that follows `script`.

    A string in it is sent, a number is that many seconds of sleep, and an exception is raised.
    """

    async def body():
        for step in script:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, str):
                yield step
            else:
                await asyncio.sleep(step)

    app = FastAPI()
    app.state.args = Namespace(sse_keep_alive_interval=interval)
    app.get("/")(lambda: StreamingResponse(body(), 200, {"x-id": "7"}, "text/event-stream"))
    app.add_middleware(streams.Streams)
    return TestClient(app).get("/")


def test_a_refusal_becomes_the_response_and_keeps_the_headers():
    response = play(REFUSAL, "data: [DONE]\n\n")
    assert (response.status_code, response.json()) == (422, {"error": {"code": 422}})
    assert (response.headers["content-type"], response.headers["x-id"]) == ("application/json", "7")


@pytest.mark.parametrize("script", [[], [FAILURE], [TOKEN, REFUSAL], [0.3, REFUSAL], ["data: 1"]])
def test_any_other_stream_is_unchanged(monkeypatch, script):
    monkeypatch.setattr(streams, "HOLD_SECONDS", 0.05)
    response = play(*script)
    assert response.status_code == 200
    assert response.text == "".join(step for step in script if isinstance(step, str))


def test_a_crash_is_not_taken_for_a_refusal():
    with pytest.raises(ZeroDivisionError):
        play(ZeroDivisionError())


def test_only_idle_gaps_get_keep_alives():
    before, gap, after = play(TOKEN, 0.7, TOKEN, interval=0.2).text.split(TOKEN)
    assert before == after == "" and gap in (": keep-alive\n\n" * count for count in (1, 2, 3, 4))
