"""Detects which of vLLM's tool-call and reasoning parsers a model's chat format needs."""

from collections.abc import Sequence

from vllm.parser.response_template import resolve_response_template

from metal_plugin.models.families.chat_formats import (
    ALWAYS_THINKING_RULES,
    PARSERS_BY_RENDERER,
    REASONING_RULES,
    RESPONSE_TEMPLATE_PARSER,
    THINK_START,
    TOOL_CALL_RULES,
    ParserRule,
)
from metal_plugin.platform.serving.chat import Chat


def detect_tool_call_parser(chat: Chat) -> str | None:
    """Return the value for `--tool-call-parser`, or None if the format is not a known one."""
    if chat.renderer in PARSERS_BY_RENDERER:
        return PARSERS_BY_RENDERER[chat.renderer].tool_call
    return _tool_call_by_markup(chat) or _by_response_template(chat, "tool_calls")


def detect_reasoning_parser(chat: Chat) -> str | None:
    """Return the value for `--reasoning-parser`, or None if the format is not a known one."""
    if chat.renderer in PARSERS_BY_RENDERER:
        return PARSERS_BY_RENDERER[chat.renderer].reasoning
    return _reasoning_by_markup(chat) or _by_response_template(
        chat, "reasoning_content", "thinking"
    )


def _tool_call_by_markup(chat: Chat) -> str | None:
    """Return the tool-call parser that the chat template's markup calls for, if any."""
    return _first_match(TOOL_CALL_RULES, chat.template)


def _reasoning_by_markup(chat: Chat) -> str | None:
    """Return the reasoning parser that the chat template's markup calls for, if any."""
    if name := _first_match(REASONING_RULES, chat.template):
        return name
    always_thinks = chat.render(chat.template, ("user", "Hi")).rstrip().endswith(THINK_START)
    return _first_match(ALWAYS_THINKING_RULES, chat.template) if always_thinks else None


def _by_response_template(chat: Chat, *fields: str) -> str | None:
    """Return the parser of the tokenizer's `response_template`, if that has one of `fields`.

    It is the last resort, because it combines with no other parser and cannot force a tool call.
    """
    described = (resolve_response_template(chat.tokenizer) or {}).get("fields")
    if not isinstance(described, dict) or described.keys().isdisjoint(fields):
        return None
    if _tool_call_by_markup(chat) or _reasoning_by_markup(chat):
        return None
    return RESPONSE_TEMPLATE_PARSER


def _first_match(rules: Sequence[ParserRule], template: str) -> str | None:
    """Return the parser of the first rule that the template satisfies."""
    for rule in rules:
        if all(marker in template for marker in rule.markers) and not any(
            marker in template for marker in rule.unless
        ):
            return rule.name
    return None
