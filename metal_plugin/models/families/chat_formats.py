"""Which of vLLM's tool-call and reasoning parsers belong to which family's chat format.

The API server imports this module while it parses its arguments, so it must not import MLX.
"""

from typing import NamedTuple


class ParserNames(NamedTuple):
    """The values of `--tool-call-parser` and `--reasoning-parser` for one chat format."""

    tool_call: str
    reasoning: str


class ParserRule(NamedTuple):
    """Says that a chat template that contains all of `markers` needs the parser `name`."""

    name: str
    markers: tuple[str, ...]


_HARMONY = "harmony"

# vLLM renders the chats of these model types in code, whatever the tokenizer mode is.
RENDERER_BY_MODEL_TYPE = {"gpt_oss": _HARMONY}

# The formats that vLLM renders in code, with no Jinja template. A key is either a tokenizer mode
# or a value of `RENDERER_BY_MODEL_TYPE`.
PARSERS_BY_RENDERER = {
    _HARMONY: ParserNames("openai", "openai_gptoss"),
    "deepseek_v32": ParserNames("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": ParserNames("deepseek_v4", "deepseek_v4"),
    "deepseek_v41": ParserNames("deepseek_v41", "deepseek_v41"),
    "kimi_k3": ParserNames("kimi_k3", "kimi_k3"),
    "mistral": ParserNames("mistral", "mistral"),
}

_DEEPSEEK_TOOL_CALLS = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
_KIMI_TOOL_CALLS = "<|tool_calls_section_begin|>"

# In both lists of rules the first match wins, so the more specific rules come first.
TOOL_CALL_RULES = [
    ParserRule("gemma4", ("<|tool_call>",)),
    ParserRule("functiongemma", ("<start_function_call>",)),
    ParserRule("minimax_m2", ("<minimax:tool_call>",)),
    ParserRule("seed_oss", ("<seed:tool_call>",)),
    ParserRule("glm47", ("<tool_call>", "<arg_key>")),
    ParserRule("kimi_k2", (_KIMI_TOOL_CALLS,)),
    ParserRule("deepseek_v3", (_DEEPSEEK_TOOL_CALLS, "```json")),
    ParserRule("deepseek_v31", (_DEEPSEEK_TOOL_CALLS,)),
    ParserRule("mistral", ("[TOOL_CALLS]",)),
    ParserRule("qwen3_coder", ("<tool_call>", "<function=")),
    ParserRule("hermes", ("<tool_call>", "arguments")),
    ParserRule("llama4_json", ("<|header_start|>", '"parameters": ')),
    ParserRule("llama4_pythonic", ("<|header_start|>", "tool_calls")),
    ParserRule("llama3_json", ("<|start_header_id|>", '"parameters": ')),
    ParserRule("pythonic", ("<|start_header_id|>", "func_name1(")),
]
REASONING_RULES = [
    ParserRule("gemma4", ("<|channel>",)),
    ParserRule("minimax_m2", ("<minimax:tool_call>", "<think>")),
    ParserRule("seed_oss", ("<seed:think>",)),
    ParserRule("glm47", ("<arg_key>", "<think>")),
    ParserRule("kimi_k2", (_KIMI_TOOL_CALLS, "<think>")),
    ParserRule("deepseek_v3", (_DEEPSEEK_TOOL_CALLS, "</think>", "thinking is defined")),
    ParserRule("deepseek_r1", (_DEEPSEEK_TOOL_CALLS, "</think>")),
    ParserRule("mistral", ("[THINK]",)),
    # `<think>` alone is not enough. Some models that never think have it in their template, for
    # earlier turns, and a parser would take their whole reply for reasoning.
    ParserRule("qwen3", ("<think>", "enable_thinking")),
]

# A template that matches no rule, but whose generation prompt ends with this tag, belongs to a
# model that always thinks. Such a model gets the reasoning parser below.
THINK_START = "<think>"
ALWAYS_THINKING_PARSER = "deepseek_r1"


def parser_options(renderer: str) -> dict[str, bool]:
    """Return the keyword arguments of `ParserManager.get_parser` that depend on the format."""
    return {"is_harmony": renderer == _HARMONY}
