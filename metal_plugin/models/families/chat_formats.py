"""Which of vLLM's parsers, and which settings for thinking, belong to which chat format.

The API server imports this module while it parses its arguments, so it must not import MLX.
"""

from typing import NamedTuple


class ParserNames(NamedTuple):
    """The values of `--tool-call-parser` and `--reasoning-parser` for one chat format."""

    tool_call: str
    reasoning: str


class ParserRule(NamedTuple):
    """Says that a template with all of `markers` and none of `unless` needs the parser `name`."""

    name: str
    markers: tuple[str, ...]
    unless: tuple[str, ...] = ()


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
    "inkling": ParserNames("inkling", "inkling"),
    "kimi_k3": ParserNames("kimi_k3", "kimi_k3"),
    "mistral": ParserNames("mistral", "mistral"),
}

# The efforts of the formats that cannot be tried through their tokenizer.
EFFORTS_BY_RENDERER = {
    _HARMONY: ("low", "medium", "high"),
    "kimi_k3": ("none", "low", "high", "max"),
}

# The arguments with which a chat template turns thinking on. DeepSeek's and Kimi's have the second.
THINKING_KWARGS = ("enable_thinking", "thinking")
# The arguments with which it keeps the thinking of earlier turns: Qwen's, GLM's and Nemotron's.
KEEP_THINKING_KWARGS = {
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
}

_DEEPSEEK_TOOL_CALLS = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
_KIMI_TOOL_CALLS = "<|tool_calls_section_begin|>"
_LING_ASSISTANT = "<role>ASSISTANT</role>"
# This is Jinja source. The same two tags in a template's prose would not show the format.
_MIMO_TOOL_CALL = "'<tool_call><function=' ~"
_MUSE_TOOL_CALLS = "<atem:function_calls>"
_STEP_TOOL_TURN = "<|im_start|>tool_response"

# In all lists of rules the first match wins, so the more specific rules come first.
TOOL_CALL_RULES = [
    ParserRule("gemma4", ("<|tool_call>",)),
    ParserRule("functiongemma", ("<start_function_call>",)),
    ParserRule("minimax_m2", ("<minimax:tool_call>",)),
    ParserRule("minimax_m3", ("]<]minimax[>[",)),
    ParserRule("seed_oss", ("<seed:tool_call>",)),
    ParserRule("apertus", ("<|tools_prefix|>",)),
    ParserRule("cohere_command4", ("<|START_ACTION|>", "<|START_TEXT|>")),
    ParserRule("cohere_command3", ("<|START_ACTION|>", "<|START_RESPONSE|>")),
    ParserRule("dots", ("<dots_function_call>",)),
    ParserRule("gigachat3", ("<|role_sep|>", "function call", "render_function_call"), ("GCML",)),
    ParserRule("granite", ("<|start_of_role|>", "<|tool_call|>")),
    ParserRule("internlm", ("<|action_start|><|plugin|>",)),
    ParserRule("k2_horizon", ("<ifm|tool_call",)),
    ParserRule("lfm2", ("<|tool_call_start|>",)),
    # The earlier templates of this family list the tools, and never write a call.
    ParserRule("lfm2", ("<|im_start|>", "List of tools: "), ("<tool_call>", "tool_calls")),
    # Later models of this family write their arguments as tags, and the parser reads only JSON.
    ParserRule("longcat", ("<longcat_tool_call>",), ("<longcat_arg_key>",)),
    ParserRule("minicpm5", ('<function name="', '<param name="')),
    ParserRule("muse", (_MUSE_TOOL_CALLS, "to=commentary")),
    ParserRule("muse_glimmer", (_MUSE_TOOL_CALLS,)),
    ParserRule("olmo3", ("<function_calls>", "<functions>", "tool_calls"), ("<invoke",)),
    ParserRule("zaya", ("<zyphra_tool_call>",)),
    ParserRule("ling3", ("<tool_call>", "<arg_key>", _LING_ASSISTANT)),
    ParserRule("glm47", ("<tool_call>", "<arg_key>")),
    ParserRule("kimi_k2", (_KIMI_TOOL_CALLS,)),
    ParserRule("deepseek_v3", (_DEEPSEEK_TOOL_CALLS, "```json")),
    ParserRule("deepseek_v31", (_DEEPSEEK_TOOL_CALLS,)),
    ParserRule("mistral", ("[TOOL_CALLS]",)),
    ParserRule("mimo", (_MIMO_TOOL_CALL,)),
    ParserRule("step3p5", ("<tool_call>", "<function=", _STEP_TOOL_TURN)),
    ParserRule("qwen3_coder", ("<tool_call>", "<function=")),
    ParserRule("hermes", ("<tool_call>", "arguments")),
    ParserRule("llama4_json", ("<|header_start|>", '"parameters": ')),
    ParserRule("llama4_pythonic", ("<|header_start|>", "tool_calls")),
    ParserRule("llama3_json", ("<|start_header_id|>", '"parameters": ')),
    ParserRule("pythonic", ("<|start_header_id|>", "func_name1(")),
    ParserRule("pythonic", ("a python list of the function calls",)),
    ParserRule("xlam", ("make calls in a single JSON array",)),
    ParserRule("granite-20b-fc", ("<function_call>", "ASSISTANT:")),
]
REASONING_RULES = [
    ParserRule("gemma4", ("<|channel>",)),
    ParserRule("minimax_m2", ("<minimax:tool_call>", "<think>")),
    ParserRule("minimax_m3", ("<mm:think>",)),
    ParserRule("seed_oss", ("<seed:think>",)),
    # An empty thought is how these templates turn thinking off, so it shows that the model thinks.
    ParserRule("cohere_command4", ("<|START_THINKING|><|END_THINKING|>", "<|START_TEXT|>")),
    ParserRule("cohere_command3", ("<|START_THINKING|><|END_THINKING|>", "<|START_RESPONSE|>")),
    ParserRule("k2_horizon", ("<ifm|think",)),
    ParserRule("muse", (_MUSE_TOOL_CALLS, "to=commentary")),
    ParserRule("muse_glimmer", (_MUSE_TOOL_CALLS,)),
    ParserRule("ling3", ("<arg_key>", "<think>", _LING_ASSISTANT)),
    ParserRule("glm47", ("<arg_key>", "<think>")),
    ParserRule("kimi_k2", (_KIMI_TOOL_CALLS, "<think>")),
    ParserRule("deepseek_v3", (_DEEPSEEK_TOOL_CALLS, "</think>", "thinking is defined")),
    ParserRule("deepseek_r1", (_DEEPSEEK_TOOL_CALLS, "</think>")),
    ParserRule("mistral", ("[THINK]",)),
    # `<think>` alone is not enough. Some models that never think have it in their template, for
    # earlier turns, and a parser would take their whole reply for reasoning.
    ParserRule("mimo", ("<think>", "enable_thinking", _MIMO_TOOL_CALL)),
    ParserRule("nemotron_v3", ("<think>", "enable_thinking", "truncate_history_thinking")),
    ParserRule("zaya", ("<think>", "enable_thinking", "<zyphra_tool_call>")),
    ParserRule("qwen3", ("<think>", "enable_thinking")),
]

# A template that matches no rule, but whose generation prompt ends with this tag, belongs to a
# model that always thinks. Such a model gets its reasoning parser from the rules below.
THINK_START = "<think>"
ALWAYS_THINKING_RULES = [
    ParserRule("olmo3", ("<functions>", "<function_calls>")),
    ParserRule("step3p5", ("<function=", _STEP_TOOL_TURN)),
    ParserRule("deepseek_r1", ()),
]

# With these reasoning parsers, vLLM applies a grammar only once a tool call has started.
WITHOUT_STRUCTURED_ANSWERS = ("muse", "muse_glimmer")

# This parser, of either kind, follows the `response_template` in a tokenizer's config.
RESPONSE_TEMPLATE_PARSER = "hf"

# The rest of vLLM's parsers are never chosen. An alias is another name for the class of a parser
# that is. Each of the others has a reason.
TOOL_CALL_ALIASES = {
    "glm45": "glm47",
    "musespark": "muse",
    "qwen3_json": "hermes",
    "qwen3_xml": "qwen3_coder",
    "zaya_xml": "zaya",
}
REASONING_ALIASES = {"glm45": "glm47", "musespark": "muse", "step5": "deepseek_r1"}

_NOT_SERVED = "Neither mlx-lm nor mlx-vlm has this family."
_OWN_CACHE = "This family keeps a cache of its own kind, so it is not served."
_NO_MARKUP = "No markup is known that tells this family's template from others of its format."
UNCHOSEN_TOOL_CALL_PARSERS = {
    "beam": _NOT_SERVED,
    "ernie45": "It goes with the reasoning parser of that name. `hermes` reads the same calls.",
    "granite4": "It does not enforce strict tools. `hermes` reads the same format, and does.",
    "granite_toolcall_parser": "It has the grammar of `qwen3_coder`, which its family gets.",
    "hunyuan_a13b": "It streams a call as text unless the reasoning parser of that name is on.",
    "hy_v3": _NOT_SERVED,
    "hy_v4": _OWN_CACHE,
    "phi4_mini_json": "It drops all the text of a streamed reply.",
    "plamo3": "The probe refuses this family.",
    "poolside_v1": "It cannot force a call. `glm47` reads the same format, and can.",
    "ripple": _NO_MARKUP,
    "step3": _NOT_SERVED,
    "step5": _NOT_SERVED,
}
UNCHOSEN_REASONING_PARSERS = {
    "beam": _NOT_SERVED,
    "ernie45": "It drops a tool call that follows text, in a reply that is not streamed.",
    "granite": "It never reports that reasoning has ended, so streamed tool calls come as text.",
    "granite_thinking_parser": "It has the grammar of `nemotron_v3` and `qwen3`.",
    "holo2": _NO_MARKUP,
    "hunyuan_a13b": "It raises an error when a stream delivers two tokens at once.",
    "hy_v3": _NOT_SERVED,
    "hy_v4": _OWN_CACHE,
    "minicpmv": _NO_MARKUP,
    "minimax_m2_append_think": "It leaves the reasoning in the answer. `minimax_m2` separates it.",
    "plamo3": "The probe refuses this family.",
    "poolside_v1": "It assumes that thinking is off, which only some templates do. `glm47` fits.",
    "ripple": _NO_MARKUP,
    "step3": _NOT_SERVED,
}


def parser_options(renderer: str) -> dict[str, bool]:
    """Return the keyword arguments of `ParserManager.get_parser` that depend on the format."""
    return {"is_harmony": renderer == _HARMONY}
