"""Tests the defaults of `vllm serve` by parsing command lines. No socket is opened."""

import subprocess
import sys
from pathlib import Path

import pytest
from vllm.renderers.hf import _detect_content_format

from metal_plugin.models.families import chat_formats
from metal_plugin.platform.serving.chat import Chat
from metal_plugin.platform.serving.detection import detect_reasoning_parser, detect_tool_call_parser
from tests.support import agent, tiny
from tests.support.arguments import serve_arguments
from tests.support.server import environment

OURS = [
    f"metal_plugin.platform.serving.{name}"
    for name in (
        *("conversations.Conversations", "bodies.Bodies", "adapters.Adapters"),
        *("streams.Streams", "vitals.Vitals", "ready.Ready"),
    )
]
LOOP = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
FIRST = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('first') }}{% endfor %}"
)
DEEPSEEK = "<\uff5ctool\u2581calls\u2581begin\uff5c>"


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """serve(*flags, template=...) parses a command line for a tiny model with that template."""

    def parse(*flags, template=agent.TEMPLATE, words=("<think>", "</think>")):
        folder = tiny.save(tmp_path_factory.mktemp("model"), "llama")
        tokenizer = agent.save_tokenizer(folder, template, *words)
        args = serve_arguments(folder, *flags)
        args.chat = Chat(tokenizer, "hf", template)
        return args

    return parse


def test_no_flags(serve):
    args = serve()
    assert (args.host, args.middleware) == ("127.0.0.1", OURS)
    assert (args.tool_call_parser, args.reasoning_parser) == ("hermes", "qwen3")
    assert args.enable_auto_tool_choice is args.enable_prompt_tokens_details is True
    assert "--host 0.0.0.0 --api-key KEY" in args.log and "WARNING" not in args.log


@pytest.mark.parametrize(
    ("flags", "key", "warned"),
    [
        ("--host 0.0.0.0", "", True),
        ("--host=", "", True),
        ("--host ::1", "", False),
        ("--host 0.0.0.0 --api-key secret", "", False),
        ("--host 0.0.0.0", "secret", False),
    ],
)
def test_an_open_host_with_no_key_is_warned_of(serve, monkeypatch, flags, key, warned):
    monkeypatch.setattr("vllm.envs.VLLM_API_KEY", key, raising=False)
    assert ("with no API key" in serve(*flags.split(), "--skip-tokenizer-init").log) == warned


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tool-call-parser pythonic", ("pythonic", True, "qwen3")),
        ("--tool-call-parser from_a_plugin", ("from_a_plugin", True, "qwen3")),
        ("--no-enable-auto-tool-choice", (None, False, "qwen3")),
        ("--reasoning-parser none", ("hermes", True, "")),
        ("--structured-outputs-config.reasoning_parser deepseek_r1", ("hermes", True, "")),
        ("--tool-call-parser hf", ("hf", True, "")),  # It combines with no reasoning parser.
        ("--skip-tokenizer-init", (None, False, "")),
    ],
)
def test_an_explicit_flag_wins(serve, flags, expected):
    args = serve(*flags.split())
    assert (args.tool_call_parser, args.enable_auto_tool_choice, args.reasoning_parser) == expected


def test_a_config_file_wins_and_keeps_our_middleware(serve, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text(
        "middleware: [a.B]\nreasoning-parser: none\nenable-prompt-tokens-details: false\n"
        "sse-keep-alive-interval: 0\n"
    )
    args = serve("--config", config, "--middleware", "c.D")
    assert args.middleware == [*OURS, "a.B", "c.D"]
    assert (args.tool_call_parser, args.reasoning_parser) == ("hermes", "")
    assert (args.enable_prompt_tokens_details, args.sse_keep_alive_interval) == (False, 0)
    assert serve("--config", config, "--enable-prompt-tokens-details").enable_prompt_tokens_details


def test_a_given_template_names_the_parsers_and_is_left_alone(serve):
    given = FIRST + LOOP + "{# <tool_call> <function= #}"
    args = serve("--chat-template", given)
    assert (args.chat_template, args.tool_call_parser) == (given, "qwen3_coder")
    assert "--chat-template is used as given" in args.log


def test_a_parser_that_lacks_its_tokens_is_left_out(serve):
    args = serve(template=LOOP + "{# [TOOL_CALLS] #}")
    assert (args.tool_call_parser, args.enable_auto_tool_choice) == (None, False)
    assert "WARNING Left out a parser" in args.log


def test_a_template_that_thinks_only_when_asked_tells_the_parser(serve):
    template = LOOP + "<think>{% if not enable_thinking %}</think>{% endif %}"
    assert serve(template=template).default_chat_template_kwargs == {"enable_thinking": False}
    args = serve("--default-chat-template-kwargs.enable_thinking", "true", template=template)
    assert args.default_chat_template_kwargs == {"enable_thinking": True}
    assert serve().default_chat_template_kwargs is None


@pytest.mark.parametrize(
    ("markup", "tools", "reasoning"),
    [
        ("", None, None),
        ("<tool_call> arguments <think>", "hermes", None),
        ("<tool_call> arguments #}<think>\n{#", "hermes", "deepseek_r1"),
        ("<tool_call><function= <think> enable_thinking", "qwen3_coder", "qwen3"),
        ("<|tool_call> <|channel>", "gemma4", "gemma4"),
        ("<tool_call> <arg_key> arguments <think> enable_thinking", "glm47", "glm47"),
        ('<|start_header_id|> "parameters": ', "llama3_json", None),
        ("<|header_start|> tool_calls", "llama4_pythonic", None),
        ("[TOOL_CALLS] [THINK]", "mistral", "mistral"),
        (f"{DEEPSEEK} ```json </think>", "deepseek_v3", "deepseek_r1"),
        (f"{DEEPSEEK} </think> thinking is defined", "deepseek_v31", "deepseek_v3"),
        ("<|tool_calls_section_begin|> <think>", "kimi_k2", "kimi_k2"),
    ],
)
def test_parsers_follow_the_markup(tmp_path, markup, tools, reasoning):
    template = f"{LOOP}{{# {markup} #}}"
    chat = Chat(agent.save_tokenizer(tmp_path, template), "hf", template)
    assert (detect_tool_call_parser(chat), detect_reasoning_parser(chat)) == (tools, reasoning)


def test_every_parser_that_can_be_chosen_exists():
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    tools, reasoning = map(set, zip(*chat_formats.PARSERS_BY_RENDERER.values(), strict=True))
    tools |= {rule.name for rule in chat_formats.TOOL_CALL_RULES}
    assert tools <= {*ToolParserManager.list_registered()}
    reasoning |= {rule.name for rule in chat_formats.REASONING_RULES}
    reasoning |= {rule.name for rule in chat_formats.ALWAYS_THINKING_RULES}
    assert reasoning <= {*ReasoningParserManager.list_registered()}


TURNS = [
    ("system", "a"),
    ("developer", "b"),
    ("user", "c"),
    ("system", "d"),
    ("assistant", "e"),
    ("tool", "f"),
    ("system", "g"),
    ("assistant", "h"),
    ("system", "i"),
    ("user", "j"),
]
FOLDED = "<|system|>a b<|user|>c d<|assistant|>e<|tool|>f g<|assistant|>h<|user|>i j"
HOISTING = (
    "{% for m in messages if m.role == 'system' %}<|system|>{{ m.content }}{% endfor %}"
    + LOOP.replace("messages", "messages if m.role != 'system'")
)
PARTS = LOOP.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}")


@pytest.mark.parametrize("template", [FIRST + LOOP, HOISTING, FIRST + PARTS])
def test_reminders_are_folded_into_the_turn_before(serve, template):
    kind = _detect_content_format(template, default="string")
    if kind == "openai":  # A real template of this kind takes strings too.
        template = template.replace("{% for p", "{{ m.content if m.content is string }}{% for p")
    args = serve(template=template)
    adapted = Path(args.chat_template).read_text()
    assert _detect_content_format(adapted, default="string") == kind
    turns = [(r, [{"type": "text", "text": t}] if kind == "openai" else t) for r, t in TURNS]
    assert args.chat.render(adapted, *turns) == FOLDED.replace(" ", "\n\n")


@pytest.mark.parametrize(
    "extra", ["{{ bos_token + strftime_now('%Y') }}", "{% generation %}x{% endgeneration %}\n"]
)
def test_a_template_that_vllm_mistakes_for_system_first_renders_as_before(serve, extra):
    args = serve(template=LOOP + extra)
    before = args.chat.render(LOOP + extra, *TURNS)
    assert "<|system|>d" in before
    assert args.chat.render(Path(args.chat_template).read_text(), *TURNS) == before


def test_a_template_that_keeps_reminders_is_left_alone(serve):
    assert serve(template=LOOP).chat_template is None


def test_help_and_other_commands_work_and_import_no_mlx():
    program = """import sys
from vllm.entrypoints.cli.main import main
for sys.argv[1:] in (["--help"], ["serve", "--help=host"], ["run-batch", "--help"]):
    try:
        main()
    except SystemExit as end:
        assert end.code == 0
assert "metal_plugin.platform.serving" in sys.modules and "mlx" not in sys.modules"""
    output = subprocess.check_output([sys.executable, "-c", program], env=environment("portable"))
    assert b"default: 127.0.0.1" in output
