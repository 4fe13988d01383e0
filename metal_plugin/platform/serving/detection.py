"""Detects which of vLLM's tool-call and reasoning parsers a model's chat format needs."""

from collections.abc import Sequence

from metal_plugin.models.families.chat_formats import (
    ALWAYS_THINKING_PARSER,
    PARSERS_BY_RENDERER,
    REASONING_RULES,
    THINK_START,
    TOOL_CALL_RULES,
    ParserRule,
)
from metal_plugin.platform.serving.chat import Chat


def detect_tool_call_parser(chat: Chat) -> str | None:
    """Return the value for `--tool-call-parser`, or None if the format is not a known one."""
    if chat.renderer in PARSERS_BY_RENDERER:
        return PARSERS_BY_RENDERER[chat.renderer].tool_call
    return _first_match(TOOL_CALL_RULES, chat.template)


def detect_reasoning_parser(chat: Chat) -> str | None:
    """Return the value for `--reasoning-parser`, or None if the format is not a known one."""
    if chat.renderer in PARSERS_BY_RENDERER:
        return PARSERS_BY_RENDERER[chat.renderer].reasoning
    if name := _first_match(REASONING_RULES, chat.template):
        return name
    always_thinks = chat.render(chat.template, ("user", "Hi")).rstrip().endswith(THINK_START)
    return ALWAYS_THINKING_PARSER if always_thinks else None


def _first_match(rules: Sequence[ParserRule], template: str) -> str | None:
    """Return the parser of the first rule whose markers all occur in the template."""
    for rule in rules:
        if all(marker in template for marker in rule.markers):
            return rule.name
    return None
