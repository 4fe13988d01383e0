"""Tests the choice of tool-call and reasoning parsers against vLLM's registries and parsers."""

import json
import re
from importlib.util import find_spec

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from metal_plugin.models.families import chat_formats as formats
from metal_plugin.platform.serving.chat import Chat
from metal_plugin.platform.serving.detection import detect_reasoning_parser, detect_tool_call_parser
from tests.support import agent, tiny
from tests.support.arguments import serve_arguments

LOOP = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
THINKS = "#}<think>\n{#"  # Inside a comment, it ends the generation prompt with the tag.
CITY = {"city": "Paris"}
CALL = json.dumps({"name": "weather", "arguments": CITY})
XML = "<function=weather>\n<parameter=city>\nParis\n</parameter>\n</function>"
INVOKE = '<invoke name="weather">\n<parameter name="city">Paris</parameter>\n</invoke>'
MUSE = (
    " to=self<|message|>Hm.<|eom|><|start|>assistant to=weather<|message|><atem:function_calls>\n"
    + re.sub("<(/?)", r"<\1atem:", INVOKE)
    + "\n</atem:function_calls>"
)
MINIMAX = "]<]minimax[>["
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
RESPONSE_FIELDS = {
    "thinking": {"open": "<why>", "close": "</why>", "content": "text"},
    "content": {"content": "text"},
    "tool_calls": {
        "open": "<do>",
        "close": "</do>",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
}

KINDS = {
    "tool-call": (
        ToolParserManager.list_registered,
        ToolParserManager.get_tool_parser,
        {rule.name for rule in formats.TOOL_CALL_RULES}
        | {names.tool_call for names in formats.PARSERS_BY_RENDERER.values()},
        formats.TOOL_CALL_ALIASES,
        formats.UNCHOSEN_TOOL_CALL_PARSERS,
    ),
    "reasoning": (
        ReasoningParserManager.list_registered,
        ReasoningParserManager.get_reasoning_parser,
        {rule.name for rule in formats.REASONING_RULES + formats.ALWAYS_THINKING_RULES}
        | {names.reasoning for names in formats.PARSERS_BY_RENDERER.values()},
        formats.REASONING_ALIASES,
        formats.UNCHOSEN_REASONING_PARSERS,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_parser_of_vllm_is_accounted_for_once(kind):
    registered, load, chosen, aliases, unchosen = KINDS[kind]
    ours = [*chosen, formats.RESPONSE_TEMPLATE_PARSER, *aliases, *unchosen]
    assert sorted(ours) == sorted(registered()), (
        f"Give each of vLLM's {kind} parsers a rule, an alias or a reason in chat_formats.py."
    )
    for alias, name in aliases.items():
        assert name in chosen
        assert load(alias) is load(name)


@pytest.mark.parametrize(
    "rules", [formats.TOOL_CALL_RULES, formats.REASONING_RULES, formats.ALWAYS_THINKING_RULES]
)
def test_no_rule_is_hidden_by_an_earlier_one(rules):
    for rule in rules:
        text = " ".join(rule.markers)
        assert rule == next(r for r in rules if all(marker in text for marker in r.markers))


def chat_with(folder, markup, reply=""):
    """Return a chat whose template has `markup`, and whose tokenizer has the special tags."""
    template = f"{LOOP}{{# {markup} #}}"
    tags = re.findall(r"<\|\w+\|>|</?(?:\w+[:|])?think>", markup + reply)
    return Chat(agent.save_tokenizer(folder, template, *tags), "hf", template)


def detect(chat):
    return detect_tool_call_parser(chat), detect_reasoning_parser(chat)


def read(chat, reply):
    """Return the reasoning and the calls that the detected parsers find, whole and streamed."""
    tokenizer = chat.tokenizer
    request = ChatCompletionRequest(model="m", messages=[], tools=TOOLS, tool_choice="auto")
    parser = ParserManager.get_parser(*detect(chat), enable_auto_tools=True, tokenizer=tokenizer)
    ids = tokenizer.encode(reply, add_special_tokens=False)
    thought, _, calls = parser(tokenizer, request.tools).parse(reply, request, True, ids)
    whole = (thought or "").strip(), [(call.name, json.loads(call.arguments)) for call in calls]

    stream = parser(tokenizer, request.tools)
    prompt = tokenizer.encode(chat.render(chat.template, ("user", "Hi")))
    thought = name = arguments = ""
    for count, token in enumerate(ids, 1):
        text = tokenizer.decode([token])
        if delta := stream.parse_delta(text, [token], request, prompt, finished=count == len(ids)):
            thought += delta.reasoning or ""
            for call in delta.tool_calls:
                name += call.function.name or ""
                arguments += call.function.arguments or ""
    return whole, (thought.strip(), [(name, json.loads(arguments))])


# Each row has a template's markup, the parsers that it calls for, and a reply in that format.
FORMATS = [
    ("<|tools_prefix|>", "apertus", None,
     '<|tools_prefix|>[{"weather": {"city": "Paris"}}]<|tools_suffix|>'),
    ("<dots_function_call>", "dots", None, f"<dots_function_call>{INVOKE}</dots_function_call>"),
    ("function call<|role_sep|> render_function_call", "gigachat3", None,
     f"<|function_call|>{CALL}"),
    ("<|start_of_role|> <|tool_call|>", "granite", None, f"<|tool_call|>[{CALL}]"),
    ("<|start_of_role|> <tool_call> arguments", "hermes", None, f"<tool_call>{CALL}</tool_call>"),
    ("ASSISTANT: <function_call>", "granite-20b-fc", None, f"<function_call> {CALL}"),
    ("<|action_start|><|plugin|>", "internlm", None,
     f"<|action_start|><|plugin|>\n{CALL}<|action_end|>"),
    ("<ifm|tool_call> <ifm|think>", "k2_horizon", "k2_horizon",
     "Hm.</ifm|think><ifm|tool_calls><ifm|tool_call>weather<ifm|arg_key>city</ifm|arg_key>"
     "<ifm|arg_value>Paris</ifm|arg_value></ifm|tool_call></ifm|tool_calls>"),
    *(
        (markup, "lfm2", None, '<|tool_call_start|>[weather(city="Paris")]<|tool_call_end|>')
        for markup in ("<|tool_call_start|>", "<|im_start|> List of tools: [")
    ),
    ("<role>ASSISTANT</role> <think> <tool_call> <arg_key>", "ling3", "ling3",
     "Hm.</think><tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Paris</arg_value>\n"
     "</tool_call>"),
    ("<longcat_tool_call>", "longcat", None, f"<longcat_tool_call>\n{CALL}\n</longcat_tool_call>"),
    ("'<tool_call><function=' ~ name <think> enable_thinking", "mimo", "mimo",
     "Hm.</think><tool_call>" + XML.replace("\n", "") + "</tool_call>"),
    ('<function name=" <param name=" <think> enable_thinking', "minicpm5", "qwen3",
     'Hm.</think><function name="weather"><param name="city">Paris</param></function>'),
    (f"{MINIMAX} <tool_call> arguments <mm:think>", "minimax_m3", "minimax_m3",
     "<mm:think>Hm.</mm:think>"
     + '<tool_call><invoke name="weather"><city>Paris</city></invoke></tool_call>'.replace(
         "<", MINIMAX + "<")),
    ("<atem:function_calls> to=commentary", "muse", "muse", MUSE),
    ("<atem:function_calls>", "muse_glimmer", "muse_glimmer", MUSE),
    ("<tool_call> <function= <think> enable_thinking truncate_history_thinking", "qwen3_coder",
     "nemotron_v3", f"Hm.\n</think>\n<tool_call>\n{XML}\n</tool_call>"),
    ("<functions> <function_calls> tool_calls", "olmo3", None,
     '<function_calls>weather(city="Paris")</function_calls>'),
    ("a python list of the function calls", "pythonic", None, '[weather(city="Paris")]'),
    (f"<tool_call> <function= <|im_start|>tool_response {THINKS}", "step3p5", "step3p5",
     f"Hm.\n</think>\n<tool_call>\n{XML}\n</tool_call>"),
    ("make calls in a single JSON array", "xlam", None, f"[{CALL}]"),
    ("<zyphra_tool_call> <function= <think> enable_thinking", "zaya", "zaya",
     f"Hm.</think><zyphra_tool_call>\n{XML}\n</zyphra_tool_call>"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("markup", "tools", "reasoning", "reply"), FORMATS, ids=[row[1] for row in FORMATS]
)
def test_the_chosen_parsers_read_a_reply(tmp_path, markup, tools, reasoning, reply):
    chat = chat_with(tmp_path, markup, reply)
    assert detect(chat) == (tools, reasoning)
    expected = ("Hm." if reasoning else "", [("weather", CITY)])
    assert read(chat, reply) == (expected, expected)


@pytest.mark.parametrize(
    ("markup", "tools", "reasoning"),
    [
        ("<longcat_tool_call> <longcat_arg_key>", None, None),
        ("function call<|role_sep|> render_function_call GCML", None, None),
        ("<functions> <function_calls> tool_calls <invoke", None, None),
        (f"<functions> <function_calls> {THINKS}", None, "olmo3"),
        ("<|im_start|> List of tools: <tool_call> arguments", "hermes", None),
        (f"<tool_call> <function= {THINKS}", "qwen3_coder", "deepseek_r1"),
        ("<|START_RESPONSE|>", None, None),
        ("<|START_ACTION|> <|START_RESPONSE|> <|START_THINKING|>", "cohere_command3", None),
        (
            "<|START_ACTION|> <|START_RESPONSE|> <|START_THINKING|><|END_THINKING|>",
            "cohere_command3",
            "cohere_command3",
        ),
        (
            "<|START_ACTION|> <|START_TEXT|> <|START_THINKING|><|END_THINKING|>",
            "cohere_command4",
            "cohere_command4",
        ),
    ],
)
def test_similar_formats_are_told_apart(tmp_path, markup, tools, reasoning):
    assert detect(chat_with(tmp_path, markup)) == (tools, reasoning)


def test_a_response_template_is_the_last_resort(tmp_path):
    def described(markup, *fields):
        chat = chat_with(tmp_path, markup)
        chat.tokenizer.response_template = {
            "start_anchor": "assistant: ",
            "fields": {name: RESPONSE_FIELDS[name] for name in fields},
        }
        return chat

    chat = described("", *RESPONSE_FIELDS)
    assert detect(chat) == ("hf", "hf")
    expected = ("Hm.", [("weather", CITY)])
    assert read(chat, f"<why>Hm.</why><do>{CALL}</do>") == (expected, expected)
    assert detect(described("", "content", "tool_calls")) == ("hf", None)
    assert detect(described("<tool_call> arguments", *RESPONSE_FIELDS)) == ("hermes", None)


@pytest.mark.skipif(find_spec("cohere_melody") is not None, reason="The package is installed.")
def test_a_parser_that_lacks_its_package_is_left_out_with_the_fix(tmp_path):
    folder = tiny.save(tmp_path, "llama")
    chat_with(folder, "<|START_ACTION|> <|START_TEXT|> <|START_THINKING|><|END_THINKING|>")
    args = serve_arguments(folder)
    assert (args.tool_call_parser, args.reasoning_parser) == (None, "")
    assert "pip install 'cohere-melody" in args.log


def test_a_parser_that_drops_structured_output_comes_with_a_warning(tmp_path):
    folder = tiny.save(tmp_path, "llama")
    chat_with(folder, "<atem:function_calls>", MUSE)
    args = serve_arguments(folder)
    assert args.reasoning_parser == "muse_glimmer"
    assert "does not enforce response_format" in args.log
