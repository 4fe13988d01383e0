"""Runs the OpenAI and Anthropic SDKs against one `vllm serve` with no flags but its address."""

import json
import re
import shlex
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import psutil
import pytest

from tests.support import agent
from tests.support.agent import ANSWER, RESULT, THOUGHT
from tests.support.server import Server, environment, serve_command

streamed_and_not = pytest.mark.parametrize("stream", [False, True])

QUESTION = {"role": "user", "content": "How is the weather in Paris?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
MID_CALL = 7  # A reply of this many tokens ends inside the arguments of its tool call.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = agent.save(tmp_path_factory.mktemp("agent"))
    command, port = serve_command(folder)  # The default of --host is tested without a socket.
    log = tmp_path_factory.mktemp("log") / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment("portable"), stdout=output, stderr=output
        )
    try:
        server = Server(process, port, log)
        server.model = server.wait_until_ready().data[0].id
        server.anthropic = anthropic.Anthropic(base_url=server.url, auth_token="-", max_retries=0)
        metrics = httpx.get(f"{server.url}/metrics").text
        server.block = int(re.search(r'\bblock_size="(\d+)"', metrics)[1])
        yield server
    finally:
        process.terminate()
        process.wait(60)


def chat(server, stream, messages, **options):
    tools = [{"type": "function", "function": FUNCTION}]
    request = {"model": server.model, "messages": messages, "tools": tools, **options}
    if not stream:
        return server.client.chat.completions.create(**request).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def respond(server, stream, items, **options):
    tools = [{"type": "function", **FUNCTION}]
    request = {"model": server.model, "input": items, "tools": tools, **options}
    if not stream:
        return server.client.responses.create(**request)
    with server.client.responses.stream(**request) as events:
        return list(events)[-1].response


def message(server, stream, messages, max_tokens=50, **options):
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    request = {"model": server.model, "messages": messages, "tools": tools, **options}
    if not stream:
        return server.anthropic.messages.create(**request, max_tokens=max_tokens)
    with server.anthropic.messages.stream(**request, max_tokens=max_tokens) as events:
        return events.get_final_message()


def test_each_choice_is_logged(server):
    for choice in (
        "Chose --tool-call-parser hermes",
        "Chose --reasoning-parser qwen3",
        "Adapted the chat template",
        "Cached tokens in `usage`: on",
        "Keep-alives on idle streams: every 10 s",
        "Only this machine can connect",
    ):
        assert server.log.count(choice) == 1
    assert "requires system-first ordering" not in server.log


@streamed_and_not
def test_a_tool_call_round_trips_on_chat(server, stream):
    first = chat(server, stream, [QUESTION])
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning) == ("tool_calls", THOUGHT)
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = chat(server, stream, [QUESTION, first.message.model_dump(exclude_none=True), result])
    assert (second.finish_reason, second.message.content) == ("stop", ANSWER)


@streamed_and_not
def test_a_tool_call_round_trips_on_responses(server, stream):
    thought, call = respond(server, stream, [QUESTION]).output
    assert thought.content[0].text == THOUGHT
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = respond(server, stream, [QUESTION, thought, call, result])
    assert (second.status, second.output_text) == ("completed", ANSWER)


@streamed_and_not
def test_a_tool_call_round_trips_on_messages(server, stream):
    first = message(server, stream, [QUESTION])
    thought, call = first.content
    assert (first.stop_reason, thought.thinking) == ("tool_use", THOUGHT)
    assert (call.name, call.input) == ("weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = message(server, stream, [QUESTION, *turns])
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", ANSWER)


@streamed_and_not
def test_a_call_cut_off_by_max_tokens_ends_cleanly(server, stream):
    assert chat(server, stream, [QUESTION], max_tokens=MID_CALL).finish_reason == "length"
    assert message(server, stream, [QUESTION], max_tokens=MID_CALL).stop_reason == "max_tokens"
    response = respond(server, stream, [QUESTION], max_output_tokens=MID_CALL)
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("reminder_first", [False, True])
def test_turns_with_system_reminders_stay_warm(server, reminder_first):
    history, before = [], 0
    for turn in range(5):
        new = [
            {"role": "user", "content": f"{RESULT} {reminder_first} " + f"Question {turn}. " * 20},
            {"role": "system", "content": f"Reminder {turn}."},
        ]
        history += new[::-1] if reminder_first else new
        reply = message(server, True, history, system="Be brief. " * 30)
        history.append({"role": "assistant", "content": reply.content})
        usage = reply.usage
        prefilled = usage.input_tokens + usage.cache_creation_input_tokens
        total = prefilled + usage.cache_read_input_tokens
        # The prompt grows by the previous reply and the new turn.
        assert total - before > sum(len(each["content"]) for each in new) - len(RESULT)
        assert prefilled <= total - before + server.block
        before = total


def test_chat_reports_cached_tokens(server):
    request = {"model": server.model, "messages": [{"role": "user", "content": "Again. " * 20}]}
    _, second = (server.client.chat.completions.create(**request).usage for _ in range(2))
    assert second.prompt_tokens - second.prompt_tokens_details.cached_tokens <= server.block


def test_a_refused_stream_has_its_real_status(server):
    huge = {"extra_body": {"top_k": 2**64}}
    with pytest.raises(openai.BadRequestError, match="must fit in 64 bits"):
        server.client.completions.create(model=server.model, prompt="Hi", stream=True, **huge)
    with pytest.raises(openai.BadRequestError, match="must fit in 64 bits"):
        chat(server, True, [QUESTION], **huge)
    with pytest.raises(openai.BadRequestError, match="must fit in 64 bits"):
        respond(server, True, [QUESTION], **huge)
    with pytest.raises(anthropic.BadRequestError, match="must fit in 64 bits"):
        message(server, True, [QUESTION], **huge)


def test_start_up_ends_with_a_command_that_works(server):
    start_up = server.log.partition("HTTP/1.1")[0]
    assert "Route: " not in start_up and start_up.count("Importing vLLM") == 1
    assert start_up.index("Starting the engine") < start_up.index("Loaded ")
    block = start_up.partition("Application startup complete")[2]
    assert f"Address  {server.url}\n" in block and "Context  4,096 tokens\n" in block
    curl, url, _, body = shlex.split(re.search("Try +(.*)", block)[1])
    assert curl == "curl" and httpx.post(url, json=json.loads(body)).json()["choices"]


def test_an_effort_that_the_template_lacks_is_served(server):
    assert chat(server, False, [QUESTION], reasoning_effort="max").finish_reason == "tool_calls"
    assert respond(server, False, [QUESTION], reasoning={"effort": "minimal"}).output
    assert message(server, False, [QUESTION], output_config={"effort": "high"}).content


def test_thinking_is_kept_if_the_client_asks(server):
    def count(**fields):
        turns = [QUESTION, {"role": "assistant", "content": [thought]}, QUESTION]
        reply = server.anthropic.messages.count_tokens(
            model=server.model, messages=turns, extra_body=fields
        )
        return reply.input_tokens

    thought = {"type": "thinking", "thinking": "Hm.", "signature": "-"}
    edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
    assert count(context_management={"edits": edits}) - count() == len(["<think>", *"Hm.", "</>"])


def test_a_tools_image_is_noted_and_the_users_is_refused(server):
    url = "data:image/png;base64,AAAA"

    image = {"type": "image_url", "image_url": {"url": url}}
    call = chat(server, False, [QUESTION]).message
    content = [{"type": "text", "text": RESULT}, image]
    result = {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": content}
    turns = [QUESTION, call.model_dump(exclude_none=True), result]
    assert chat(server, False, turns).message.content == ANSWER
    with pytest.raises(openai.BadRequestError, match="not a multimodal model"):
        chat(server, False, [{"role": "user", "content": content}])

    content = [
        {"type": "input_text", "text": RESULT},
        {"type": "input_image", "image_url": url, "detail": "auto"},
    ]
    _, call = respond(server, False, [QUESTION]).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": content}
    assert respond(server, True, [QUESTION, call, result]).output_text == ANSWER
    with pytest.raises(openai.BadRequestError, match="not a multimodal model"):
        respond(server, True, [{"role": "user", "content": content}])

    image = {"type": "image", "source": {"type": "url", "url": url}}
    content = [{"type": "text", "text": RESULT}, image]
    call = message(server, False, [QUESTION]).content
    result = {"type": "tool_result", "tool_use_id": call[-1].id, "content": content}
    turns = [
        QUESTION,
        {"role": "assistant", "content": call},
        {"role": "user", "content": [result]},
    ]
    assert message(server, True, turns).content[-1].text == ANSWER
    with pytest.raises(anthropic.BadRequestError, match="not a multimodal model"):
        message(server, True, [{"role": "user", "content": content}])


# vLLM words the error differently for a full context, for more tokens, and for far more text.
@pytest.mark.parametrize("excess", [0, 1, 100_000])
def test_an_overflow_fails_a_stream_of_responses_with_its_code(server, excess):
    empty = respond(server, False, [{"role": "user", "content": "x"}]).usage.input_tokens - 1
    turns = [{"role": "user", "content": "x" * (4096 - empty + excess)}]
    response = respond(server, True, turns)
    assert (response.status, response.error.code) == ("failed", "context_length_exceeded")
    assert "4096" in response.error.message
    with pytest.raises(openai.BadRequestError, match="4096"):
        respond(server, False, turns)


def test_codex_is_interrupted_once_for_each_overflow(server):
    def send(text, kind="turn"):
        metadata = json.dumps({"request_kind": kind, "turn_id": "7"})
        turns, headers = [{"role": "user", "content": text}], {"x-codex-turn-metadata": metadata}
        return respond(server, True, turns, extra_headers=headers)

    long = "x" * 5000
    first = send(long)
    assert (first.incomplete_details.reason, first.usage.total_tokens) == ("interrupted", 4096)
    assert send(long, "compaction").status == "failed"
    assert send("Hi", "compaction").status == "completed"
    assert send(long).status == "failed"  # The compaction did not help.
    assert [send(text).status for text in ("Hi", long)] == ["completed", "incomplete"]


def test_a_stalled_engine_gives_keep_alives_that_the_sdks_accept(server):
    def raw(route, **request):
        request |= {"model": server.model, "stream": True}
        return httpx.post(f"{server.url}/v1/{route}", json=request, timeout=60).text

    children = psutil.Process(server.process.pid).children()
    with ThreadPoolExecutor(6) as pool:
        for child in children:
            child.suspend()
        try:
            calls = [pool.submit(api, server, True, [QUESTION]) for api in (chat, respond, message)]
            calls += [
                pool.submit(raw, "chat/completions", messages=[QUESTION]),
                pool.submit(raw, "responses", input=[QUESTION]),
                pool.submit(raw, "messages", messages=[QUESTION], max_tokens=50),
            ]
            time.sleep(14)
        finally:
            for child in children:
                child.resume()
    choice, response, reply, raw_chat, raw_response, raw_reply = (call.result() for call in calls)
    assert choice.finish_reason == "tool_calls"
    assert (response.status, reply.stop_reason) == ("completed", "tool_use")
    assert raw_chat.startswith(": keep-alive\n\n") and raw_reply.startswith("event: ping\n")
    assert raw_response.count("event: response.in_progress\n") >= 2
