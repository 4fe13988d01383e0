"""Names vLLM's tool-call and reasoning parsers for a model, from the markup in its template."""

from metal_plugin.platform.serving.chat import Chat

# Formats that vLLM renders with no template: (tool-call parser, reasoning parser)
_RENDERERS = {
    "harmony": ("openai", "openai_gptoss"),
    "deepseek_v32": ("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": ("deepseek_v4", "deepseek_v4"),
    "deepseek_v41": ("deepseek_v41", "deepseek_v41"),
    "kimi_k3": ("kimi_k3", "kimi_k3"),
    "mistral": ("mistral", "mistral"),
}
_DEEPSEEK = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
_KIMI = "<|tool_calls_section_begin|>"
# (parser, *markers). The first row whose markers are all in the template wins.
_TOOLS = [
    ("gemma4", "<|tool_call>"),
    ("functiongemma", "<start_function_call>"),
    ("minimax_m2", "<minimax:tool_call>"),
    ("seed_oss", "<seed:tool_call>"),
    ("glm47", "<tool_call>", "<arg_key>"),
    ("kimi_k2", _KIMI),
    ("deepseek_v3", _DEEPSEEK, "```json"),
    ("deepseek_v31", _DEEPSEEK),
    ("mistral", "[TOOL_CALLS]"),
    ("qwen3_coder", "<tool_call>", "<function="),
    ("hermes", "<tool_call>", "arguments"),
    ("llama4_json", "<|header_start|>", '"parameters": '),
    ("llama4_pythonic", "<|header_start|>", "tool_calls"),
    ("llama3_json", "<|start_header_id|>", '"parameters": '),
    ("pythonic", "<|start_header_id|>", "func_name1("),
]
_REASONING = [
    ("gemma4", "<|channel>"),
    ("minimax_m2", "<minimax:tool_call>", "<think>"),
    ("seed_oss", "<seed:think>"),
    ("glm47", "<arg_key>", "<think>"),
    ("kimi_k2", _KIMI, "<think>"),
    ("deepseek_v3", _DEEPSEEK, "</think>", "thinking is defined"),
    ("deepseek_r1", _DEEPSEEK, "</think>"),
    ("mistral", "[THINK]"),
    # Some models that never think have `<think>` in their template, for earlier turns. With a
    # parser, their whole reply would be taken for reasoning.
    ("qwen3", "<think>", "enable_thinking"),
]


def tool_call_parser(chat: Chat) -> str | None:
    if chat.renderer in _RENDERERS:
        return _RENDERERS[chat.renderer][0]
    return _match(_TOOLS, chat.template)


def reasoning_parser(chat: Chat) -> str | None:
    if chat.renderer in _RENDERERS:
        return _RENDERERS[chat.renderer][1]
    if name := _match(_REASONING, chat.template):
        return name
    always_thinks = chat.render(chat.template, ("user", "Hi")).rstrip().endswith("<think>")
    return "deepseek_r1" if always_thinks else None


def _match(table: list[tuple[str, ...]], template: str) -> str | None:
    return next((name for name, *marks in table if all(m in template for m in marks)), None)
