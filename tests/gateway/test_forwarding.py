"""The front's routes, guards and errors, with stand-in children."""

import hashlib
import json
import re
from importlib.util import find_spec
from pathlib import Path

import anthropic
import httpx
import openai
import pytest

from metal_plugin.gateway import routes
from tests.gateway.support import fake_model, front, wait_for

KEY, LIMIT = "sesame", 2**21
MESSAGES = [{"role": "user", "content": "Hello"}]
CONFIG = """
version = 1
default = "local"
[aliases]
local = "chat"
[flags]
held = '--kv-offloading-size 0'
chat = '''--additional_config '{"wire_memory": false}' --lora-modules tuned=/a --max-model-len 9'''
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name in ("chat", "held", "crashing", "unused"):
        fake_model(home / "models" / name)
    for kind in ("embedding", "speech"):
        fake_model(home / "models" / kind, kind)
    fake_model(home / "models" / "late", load_seconds=0.1)
    fake_model(home / "models" / "broken", error="The weights are damaged.")
    (home / "config.toml").write_text(CONFIG)
    flags = ("--models-dir=models", "--config=config.toml", f"--api-key={KEY}")
    variables = {"VLLM_HTTP_MAX_REQUEST_BODY_SIZE": LIMIT, "KEEP_ALIVE_SECONDS": 0.05}
    with front(home, *flags, **variables) as running:
        running.http.headers["authorization"] = f"Bearer {KEY}"
        running.post("/gateway/load").raise_for_status()
        yield running
        assert "metal_plugin/gateway" not in running.log  # A traceback would name it.
        assert not running.events("unused")


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_every_route_of_vllm_is_forwarded_or_left_out_on_purpose():
    entrypoints = Path(find_spec("vllm").origin).with_name("entrypoints")
    found = {
        (str(file.relative_to(entrypoints)), path)
        for file in entrypoints.rglob("*.py")
        for path in re.findall(r'@router\.post\(\s*"([^"]+)"', file.read_text())
    }
    managing = ("serve/dev/", "serve/lora/", "serve/profile/", "serve/elastic_ep/", "rl/")
    managing += ("serve/checkpoint/", "serve/fault_tolerance/")
    expected = {path for file, path in found if not file.startswith(managing)}
    expected -= {"/ping", "/v1/responses/{response_id}/cancel"}
    assert expected == {*routes.WITH_MODEL, *routes.WITHOUT_MODEL}


@pytest.mark.parametrize("name", ["chat", "local", "tuned", None])
def test_a_name_an_alias_an_adapter_and_no_name_reach_the_model(served, name):
    for path in ("/v1/messages?beta=true", "/v1/responses", "/tokenize"):
        echo = served.post(path, name).json()
        assert (echo["model"], echo["path"]) == ("chat", path)


@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt": {"model": "unused"}, "model": "chat"}',
        b'\xef\xbb\xbf{"model": "chat"}',
        b'{"prompt": "half a pair \\ud83d", "temperature": NaN, "model": "chat"}',
    ],
)
def test_a_body_that_vllm_takes_arrives_unchanged_and_without_the_key(served, body):
    echo = served.http.post("/v1/completions", content=body, headers={"x-request-id": "7"}).json()
    assert (echo["model"], echo["digest"]) == ("chat", hashlib.sha256(body).hexdigest())
    assert echo["headers"]["x-request-id"] == "7" and KEY not in str(echo)


def test_an_upload_goes_to_the_model_in_its_form(served):
    files = {"file": ("a.wav", bytes(range(256)) * 5000), "model": (None, "speech")}
    request = served.http.build_request("POST", "/v1/audio/transcriptions", files=files)
    digest, echo = hashlib.sha256(request.read()).hexdigest(), served.http.send(request).json()
    assert (echo["model"], echo["digest"]) == ("speech", digest)


def test_with_no_name_a_route_takes_the_only_model_of_its_kind(served):
    assert served.post("/v1/embeddings").json()["model"] == "embedding"


def test_the_users_flags_join_the_defaults(served):
    (start,) = served.events("chat", "start")
    assert start["offline"] == "1" and start["argv"][2] == str(served.home / "models/chat")
    flags = " ".join(start["argv"])
    for part in ("idle_seconds=600", "wire_memory=false", "-size=20", "tuned=/a --max-model-len 9"):
        assert part in flags


def test_a_request_can_choose_only_a_listed_model(served):
    outside = fake_model(served.home / "outside")
    for name in (str(outside), "../outside", "org/not-downloaded", "\ud83d"):
        response = served.http.post("/v1/completions", content=json.dumps({"model": name}))
        assert error_of(response) == (404, "model_not_found")
        assert "\n" not in response.json()["error"]["message"]
    for path in ("/v1/load_lora_adapter", "/sleep", "/v1/unknown"):
        assert error_of(served.post(path, "unused")) == (404, "no_route")


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"model": 7}', b"\xff\xfe\xfd", b"[" * 10**5])
def test_a_body_that_cannot_be_read(served, body):
    assert error_of(served.http.post("/v1/completions", content=body)) == (400, "invalid_body")


def test_the_body_limit_holds_with_and_without_a_length(served):
    body = b'{"model": "unused", "prompt": "%s"}' % (b"a" * LIMIT)
    for content in (body, iter([body])):
        response = served.http.post("/v1/completions", content=content)
        assert error_of(response) == (413, "request_too_large")


def test_every_route_needs_the_key(served):
    posts = (*routes.WITH_MODEL, *routes.WITHOUT_MODEL, "/gateway/load", "/v1/idle/release")
    gets = (*routes.ABOUT_A_CHILD, "/health", "/v1/models", "/gateway/status", "/v1/responses/a")
    for method, path in [*(("POST", path) for path in posts), *(("GET", path) for path in gets)]:
        response = served.http.request(
            method, path, headers={"authorization": "Bearer sésame".encode()}
        )
        assert error_of(response) == (401, "invalid_api_key")
        assert response.headers["server"] == "metal-plugin"
    assert served.http.get("/health", headers={"authorization": "", "x-api-key": KEY}).is_success


def test_a_page_of_another_site_is_refused(served):
    for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
        response = served.http.post("/gateway/load", headers={"origin": origin})
        assert error_of(response) == (403, "foreign_origin")
    assert served.http.post("/gateway/load", headers={"origin": served.url}).is_success


def test_the_list_and_the_status_start_nothing(served):
    cards = {card["id"]: card for card in served.http.get("/v1/models").json()["data"]}
    assert cards["local"]["parent"] == cards["tuned"]["parent"] == "chat"
    assert (cards["local"]["max_model_len"], cards["unused"]["max_model_len"]) == (32768, None)
    before = served.status("chat")["counters"]
    served.chat("chat", max_tokens=5)
    grown = {name: n - before[name] for name, n in served.status("chat")["counters"].items()}
    assert grown == {
        "prompt_tokens": 10,
        "generation_tokens": 5,
        "cached_tokens": 8,
        "disk_cached_tokens": 0,
    }
    assert "generation_tokens_total" in served.http.get("/metrics?model=local").text
    assert error_of(served.http.get("/metrics?model=unused")) == (404, "model_not_running")
    assert served.http.get("/v1/responses/of-chat").is_success
    assert served.http.get("/v1/responses/of-unused").status_code == 404


def test_streams_get_keep_alives_while_the_model_loads(served):
    (hold := served.home / "models/held/hold").touch()
    with (
        served.stream("held") as chat,
        served.stream("held", "/v1/messages", refuse="Too long.") as messages,
        served.stream("held", "/v1/responses", refuse="Too long.") as responses,
    ):
        with served.stream("held"):
            assert served.status("held")["requests"] == {"running": 0, "waiting": 4}
        wait_for(lambda: served.status("held")["requests"]["waiting"] == 3)
        hold.unlink()
        chat, messages, responses = (x.read().decode() for x in (chat, messages, responses))
    assert re.fullmatch(r"(: keep-alive\n\n)+(data: \{.*word.*\n\n){3}data: \[DONE\]\n\n", chat)
    assert re.fullmatch(r"(event: ping\n.*\n\n)+event: error\n.*Too long.*\n\n", messages)
    assert re.fullmatch(r"(: keep-alive\n\n)+event: response.failed\n.*Too long.*\n\n", responses)
    assert len(served.events("held", "request")) == 3
    assert "offloading" not in str(served.events("held", "start"))


def test_a_route_that_cannot_stream_gets_no_keep_alives(served):
    assert served.post("/v1/completions/render", "late", stream=True).json()["model"] == "late"


def test_a_refused_stream_keeps_its_status(served):
    assert served.chat("chat", stream=True, refuse="Too long.").status_code == 400


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_aborts_the_work(served, stream):
    before = len(served.events("chat", "abort"))
    body = {"model": "chat", "stream": stream, "token_seconds": 60}
    with pytest.raises(httpx.ReadTimeout):
        served.http.post("/v1/completions", json=body, timeout=0.2)
    wait_for(lambda: len(served.events("chat", "abort")) > before)
    assert served.status("chat")["requests"]["running"] == 0


def test_a_model_that_cannot_start_says_why(served):
    response = served.chat("broken")
    assert error_of(response) == (500, "model_failed")
    message = "broken could not start: The weights are damaged."
    assert response.json()["error"]["message"] == message
    assert (served.status("broken")["state"], served.status("broken")["error"]) == (
        "failed",
        message,
    )


def test_a_crash_fails_only_its_own_requests_with_the_cause(served):
    options = {"model": "crashing", "messages": MESSAGES, "max_tokens": 9, "stream": True}
    options |= {"extra_body": {"crash_at": 2}}
    chat = openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY, max_retries=0).chat.completions
    messages = anthropic.Anthropic(base_url=served.url, api_key=KEY, max_retries=0).messages
    with served.stream("chat", max_tokens=20, token_seconds=0.02) as other:
        with pytest.raises(openai.APIError, match=r"crashing has crashed.*The GPU has gone"):
            list(chat.create(**options))
        with pytest.raises(anthropic.APIError, match="The GPU has gone"):
            list(messages.create(**options))
        assert other.read().count(b"word") == 20
    assert error_of(served.chat("crashing", crash_at=0)) == (500, "model_failed")
    assert served.chat("crashing").is_success and len(served.events("crashing", "start")) == 4
