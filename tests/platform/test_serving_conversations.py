"""Tests what the server makes of clients' thinking settings and attachments, with no engine."""

import json
import shlex
from argparse import Namespace
from codecs import BOM_UTF8
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Request, Response
from fastapi.testclient import TestClient
from vllm import SamplingParams
from vllm.entrypoints.anthropic.api_router import translate_error_response
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import REASONING_EFFORT
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.exception_handling.register import init_exception_handler
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.exceptions import VLLMValidationError

from metal_plugin.models.families.chat_formats import EFFORTS_BY_RENDERER
from metal_plugin.platform.serving.bodies import Bodies
from metal_plugin.platform.serving.chat import Chat
from metal_plugin.platform.serving.conversations import Conversations
from metal_plugin.platform.serving.ready import ready_block
from metal_plugin.platform.serving.thinking import Switches, find_switches, map_efforts
from tests.support import agent

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
REFUSE = "{{ raise_exception('No.') }}"
OFF = "{% if enable_thinking is false %}off{% else %}"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    tokenizer = agent.save_tokenizer(tmp_path_factory.mktemp("tokenizer"), "")
    return lambda template, renderer="hf": Chat(tokenizer, renderer, template)


def only(*efforts, otherwise=REFUSE):
    """Return a template that writes one of these efforts, or its first by default."""
    return (
        f"{{% set e = reasoning_effort | default('{efforts[0]}') %}}"
        f"{{% if e in {list(efforts)} %}}{{{{ e }}}}{{% else %}}{otherwise}{{% endif %}}"
    )


def prompts(chat, given=None):
    """Return the prompt for each effort, with the arguments that vLLM makes of it."""
    args = Namespace(reasoning_effort_map=given)
    map_efforts(args, chat)
    requests = (ChatCompletionRequest(messages=[], reasoning_effort=effort) for effort in EFFORTS)
    params = (r.build_chat_params(None, "auto", args.reasoning_effort_map) for r in requests)
    return " ".join(
        chat.tokenizer.apply_chat_template(
            [{}], chat_template=chat.template, tokenize=False, **each.chat_template_kwargs
        )
        for each in params
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (OFF + only("xhigh", "low", "medium") + "{% endif %}",
         "off low low medium xhigh xhigh xhigh"),
        (only("xhigh", "low", "medium"), "low low low medium xhigh xhigh xhigh"),
        (only("max", "low", "high", otherwise="max"), "low low low high high max max"),
        (only("none", "high"), "none high high high high high high"),
        (only("none", "high", otherwise="none"), "none high high high high high high"),
        ("{{ 'brief' if reasoning_effort == 'low' else '-' }}", "- - brief - - - -"),
        (OFF + "on{% endif %}{# 'max' #}", "off on on on on on on"),
        ("{{ reasoning_effort }}.", "none. minimal. low. medium. high. xhigh. max."),
        ("{% if reasoning_effort is defined %}" + REFUSE + "{% endif %}-", "- - - - - - -"),
    ],
)  # fmt: skip
def test_each_effort_gets_the_nearest_that_the_template_takes(chat, template, expected):
    assert prompts(chat(template)) == expected


def test_the_users_efforts_win(chat):
    given = {"high": "low", "medium": "low"}
    assert prompts(chat(only("xhigh", "low", "medium")), given) == "low low low low low xhigh xhigh"


def test_a_format_in_code_has_the_efforts_that_vllm_takes(chat):
    assert set(EFFORTS_BY_RENDERER["harmony"]) == set(REASONING_EFFORT)
    written = chat("{{ reasoning_effort }}", "harmony")
    assert prompts(written) == "low low low medium high high high"


@pytest.mark.parametrize(
    ("template", "think", "keep"),
    [
        ("Hi", {}, {}),
        (OFF + "on{% endif %}", {"enable_thinking": True}, {}),
        ("{{ thinking is true }}{{ clear_thinking }}",
         {"thinking": True}, {"clear_thinking": False}),
        ("Hi{{ preserve_thinking }}", {}, {"preserve_thinking": True}),
    ],
)  # fmt: skip
def test_only_the_templates_own_switches_are_found(chat, template, think, keep):
    assert find_switches(chat(template)) == (think, keep)


THINK, KEEP = {"enable_thinking": True}, {"preserve_thinking": True}
CONTEXT = 2048


@pytest.fixture(scope="module")
def deliver():
    """deliver(route, body) returns the bytes that vLLM's route would read."""
    app = FastAPI()

    @app.post("/v1/{route:path}")
    async def echo(request: Request):
        return Response(await request.body())

    app.add_middleware(Conversations)
    app.add_middleware(Bodies)

    def post(route, body, switches=(THINK, KEEP), can_see=False, can_budget=True, efforts=None):
        app.state.args = Namespace(switches=Switches(*switches), reasoning_effort_map=efforts)
        app.state.vllm_config = SimpleNamespace(
            model_config=SimpleNamespace(supports_multimodal_inputs=can_see, max_model_len=CONTEXT),
            reasoning_config=SimpleNamespace(enabled=can_budget),
        )
        return client.post(f"/v1/{route}", content=body).content

    with TestClient(app) as client:
        yield post


@pytest.fixture
def fit(deliver):
    return lambda route, body, **server: json.loads(deliver(route, json.dumps(body), **server))


def keeping(keep):
    return {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}}


BUDGET = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


@pytest.mark.parametrize(
    ("route", "body", "kwargs"),
    [
        ("messages", BUDGET, THINK),
        ("messages/count_tokens", {"thinking": {"type": "adaptive"}}, THINK),
        ("messages", {"thinking": {"type": "disabled"}}, None),
        ("messages", BUDGET | keeping("all"), THINK | KEEP),
        ("messages", keeping({"type": "all"}), KEEP),
        ("messages", keeping({"type": "thinking_turns", "value": 1}), None),
        ("responses", {"reasoning": {"context": "all_turns"}}, KEEP),
        ("responses", {"reasoning": {"context": "current_turn"}}, None),
    ],
)
def test_thinking_settings_become_the_templates_arguments(fit, route, body, kwargs):
    assert fit(route, body) == body | ({"chat_template_kwargs": kwargs} if kwargs else {})
    assert fit(route, body, switches=({}, {})) == body


def test_the_requests_own_arguments_win(fit):
    given = {"enable_thinking": False, "other": 1}
    fitted = fit("messages", BUDGET | keeping("all") | {"chat_template_kwargs": given})
    assert fitted["chat_template_kwargs"] == KEEP | given


def test_a_budget_that_vllm_would_refuse_is_dropped(fit):
    assert fit("messages", BUDGET, can_budget=False)["thinking"] == {"type": "adaptive"}


@pytest.mark.parametrize(("mapped", "thinks"), [("none", False), ("low", True)])
def test_an_effort_that_is_mapped_to_none_turns_thinking_off(fit, mapped, thinks):
    body = {"model": "m", "messages": [], "max_tokens": 9, "thinking": {"type": "adaptive"}}
    efforts = {"high": mapped}
    fitted = fit("messages", body | {"output_config": {"effort": "high"}}, efforts=efforts)
    chat = AnthropicServingMessages.to_chat_completion_request(AnthropicMessagesRequest(**fitted))
    params = chat.build_chat_params(None, "auto", efforts)
    assert params.chat_template_kwargs["enable_thinking"] is thinks


@pytest.fixture(scope="module")
def ask():
    """ask(route, prompt_len, **fields) gets the reply's limit, or the refusal, from vLLM."""
    app, model = FastAPI(), SimpleNamespace(supports_multimodal_inputs=False, max_model_len=CONTEXT)
    reasoning = SimpleNamespace(enabled=True)
    app.state.vllm_config = SimpleNamespace(model_config=model, reasoning_config=reasoning)
    app.state.args = Namespace(reasoning_effort_map=None, log_error_stack=False)

    def limit(request, prompt_len):
        params = request.build_tok_params(model)
        params.apply_post_tokenization(None, {"prompt_token_ids": [0] * prompt_len})
        lowered = get_max_tokens(CONTEXT, params.max_output_tokens, prompt_len, {})
        return SamplingParams(max_tokens=lowered).max_tokens

    @app.post("/v1/chat/completions")
    async def chat(request: ChatCompletionRequest, prompt_len: int):
        return limit(request, prompt_len)

    @app.post("/v1/responses")
    async def respond(request: ResponsesRequest, prompt_len: int):
        return limit(request, prompt_len)

    @app.post("/v1/messages")
    async def message(request: AnthropicMessagesRequest, prompt_len: int):
        try:
            return limit(AnthropicServingMessages.to_chat_completion_request(request), prompt_len)
        except VLLMValidationError as error:
            return translate_error_response(create_error_response(error))

    init_exception_handler(app)
    app.add_middleware(Conversations)
    app.add_middleware(Bodies)

    def post(route, prompt_len, **fields):
        turns = {
            "input" if route == "responses" else "messages": [{"role": "user", "content": "x"}]
        }
        body = {"model": "m"} | turns | fields
        return client.post(f"/v1/{route}", params={"prompt_len": prompt_len}, json=body)

    with TestClient(app) as client:
        yield post


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"max_tokens": 32_000}),
        ("chat/completions", {"max_completion_tokens": CONTEXT + 1}),
        ("responses", {"max_output_tokens": 32_000}),
        ("messages", {"max_tokens": 32_000} | BUDGET),
        (
            "messages",
            {"max_tokens": 9999, "thinking": {"type": "enabled", "budget_tokens": CONTEXT}},
        ),
    ],
)
def test_a_reply_may_be_allowed_more_than_the_context(ask, route, fields):
    assert ask(route, 48, **fields).json() == CONTEXT - 48


def test_a_budget_that_a_reply_can_reach_stays(fit):
    assert fit("messages", {"max_tokens": 32_000} | BUDGET)["thinking"] == BUDGET["thinking"]


@pytest.mark.parametrize("route", ["chat/completions", "messages"])
@pytest.mark.parametrize("excess", [0, 1])
def test_a_full_context_is_worded_as_an_overflow(ask, route, excess):
    reply = ask(route, CONTEXT + excess, max_tokens=5)
    assert (reply.status_code, int(reply.headers["content-length"])) == (400, len(reply.content))
    assert f"maximum context length is {CONTEXT} tokens" in reply.json()["error"]["message"]


def test_other_refusals_are_not_taken_for_overflows(ask):
    assert "at least 1" in ask("chat/completions", 1, max_tokens=0).json()["error"]["message"]
    assert "context_length_exceeded" in ask("responses", CONTEXT + 1, stream=True).text
    quoting = ask("responses", 1, stream=True, temperature="The maximum context length")
    assert quoting.status_code == 400 and "maximum context length" in quoting.text


def test_a_byte_order_mark_changes_nothing(deliver):
    body = json.dumps(BUDGET).encode()
    assert deliver("messages", BOM_UTF8 + body) == deliver("messages", body) != body


@pytest.mark.parametrize("route", ["messages", "responses", "chat/completions"])
def test_any_other_body_arrives_byte_for_byte(deliver, route):
    for body in (
        *(b"", b"[]", b"{", b'{"thinking": "\xff"}', b'{"a":' + b"[" * 100_000),
        b'{ "messages": [{"role": "user", "content": "An \\"image\\""}], "stream": true }',
        b'{"messages": "image", "input": ["image", {"content": [{"type": ["image"]}, 1]}]}',
        b'{"max_tokens": [1], "max_output_tokens": 1e999, "output_config": {"effort": []}}',
        b'{"thinking": [], "context_management": {"edits": [1]}, "reasoning": 1}',
        b'{"thinking": {"type": "adaptive"}, "chat_template_kwargs": []}',
    ):
        assert deliver(route, body) == body


def test_a_chat_for_beam_search_is_still_checked(fit):
    refusal = fit("chat/completions", {"use_beam_search": "true", "stop": "x"})
    assert "Beam search would ignore stop" in refusal["detail"]


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words):
    return {"type": "text", "text": words}


def result(*parts):
    return {"type": "tool_result", "content": list(parts)}


# The part named "lost" is to be replaced, and the one named "kept" is not.
LOST, KEPT = ({"type": "image", "source": name} for name in ("lost", "kept"))
REPLY, TOOL = {"role": "assistant", "content": "So."}, {"role": "tool", "content": "Done."}
REMINDER = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    "turns",
    [
        [user(KEPT)],
        [user(KEPT), REMINDER],
        [user(LOST), REPLY, user(text("And this?"), KEPT)],
        [user(LOST), user(text("Never mind."))],
        [user(LOST), REPLY, TOOL],
        [REPLY, TOOL | {"content": [LOST]}, user(text("And this?"), KEPT)],
        [REPLY, TOOL, user(text("Attached media from tool result:"), LOST)],
        [REPLY, TOOL, user(LOST)],
        [REPLY, user(result(text("See."), LOST), text("And this?"), KEPT), REMINDER],
        [REPLY, user(result(), LOST)],
        [user(result()), REPLY, user(KEPT)],
    ],
)
def test_only_what_the_user_has_just_sent_stays(fit, turns):
    [note] = fit("messages", {"messages": [TOOL | {"content": [LOST]}]})["messages"][0]["content"]
    assert note["text"].startswith("[An image was left out")
    expected = json.loads(json.dumps(turns).replace(json.dumps(LOST), json.dumps(note)))
    assert fit("messages", {"messages": turns})["messages"] == expected
    assert fit("messages", {"messages": turns}, can_see=True)["messages"] == turns


def test_a_model_that_sees_loses_only_files(fit):
    parts = [{"type": "input_image"}, {"type": "input_file"}]
    item = {"type": "function_call_output", "output": parts}
    image, note = fit("responses", {"input": [item]}, can_see=True)["input"][0]["output"]
    assert (image, note["type"]) == (parts[0], "input_text") and "A file" in note["text"]


def block(routes=("/v1/chat/completions", "/v1/completions"), **flags):
    unset = ("served_model_name", "ssl_keyfile", "ssl_certfile", "uds", "api_key", "tokens_only")
    args = dict.fromkeys((*unset, "skip_tokenizer_init"))
    args |= {"model": "it's $mine", "host": "127.0.0.1", "port": 81, "can_chat": True}
    lines = ready_block(Namespace(**args | flags), set(routes), 32768).splitlines()
    return lines[1].split()[1], shlex.split(lines[3])[2:]


@pytest.mark.parametrize(
    ("flags", "address", "target"),
    [
        ({"host": "0.0.0.0"}, "http://127.0.0.1:81", ["http://127.0.0.1:81/v1/chat/completions"]),
        ({"host": "::", "can_chat": False}, "http://[::1]:81", ["http://[::1]:81/v1/completions"]),
        (
            {"uds": "/a/b", "routes": ["/pooling", "/v1/rerank", "/v1/embeddings"]},
            "unix:/a/b",
            ["--unix-socket", "/a/b", "http://localhost/v1/embeddings"],
        ),
        (
            {"ssl_keyfile": "k", "ssl_certfile": "c", "routes": ["/classify", "/v1/rerank"]},
            "https://127.0.0.1:81",
            ["https://127.0.0.1:81/v1/rerank"],
        ),
    ],
)
def test_the_command_to_try_suits_the_server(flags, address, target):
    shown, (*words, option, body) = block(**flags)
    assert (shown, words, option) == (address, target, "--json")
    assert json.loads(body)["model"] == "it's $mine"


def test_the_command_to_try_does_not_show_the_key():
    assert block(api_key=["secret"])[1][-1] == "Authorization: Bearer $VLLM_API_KEY"
