"""Finds out at start-up which efforts and which switches for thinking the chat format takes."""

import json
import re
from argparse import Namespace
from typing import NamedTuple, get_args

from vllm.renderers.params import ReasoningEffort

from metal_plugin.log import logger
from metal_plugin.models.families.chat_formats import (
    EFFORTS_BY_RENDERER,
    KEEP_THINKING_KWARGS,
    THINKING_KWARGS,
)
from metal_plugin.platform.quiet import quietly
from metal_plugin.platform.serving.chat import Chat

_EFFORTS = get_args(ReasoningEffort)  # They rise from "none" to "max".
_LEFT_OUT = "auto"  # vLLM passes no argument with this value to a template.


class Switches(NamedTuple):
    """The `chat_template_kwargs` for what a client can ask. One is empty if the format lacks it."""

    think: dict[str, bool]
    keep_thinking: dict[str, bool]  # With these, earlier turns' thinking stays in the prompt.


def find_switches(chat: Chat) -> Switches:
    think = {}
    for name in THINKING_KWARGS:
        on, off = (_prompt(chat, **{name: value}) for value in (True, False))
        if on and on != off:
            think[name] = True
    keep = {name: value for name, value in KEEP_THINKING_KWARGS.items() if name in chat.template}
    return Switches(think, keep)


def map_efforts(args: Namespace, chat: Chat) -> None:
    """Add each effort that the format lacks to `--reasoning-effort-map`, unless it is there."""
    given = {} if args.reasoning_effort_map is None else args.reasoning_effort_map
    taken = EFFORTS_BY_RENDERER.get(chat.renderer) or _taken_efforts(chat)
    nearest = {effort: _nearest(effort, taken) for effort in _EFFORTS if effort not in taken}
    if nearest and isinstance(given, dict):  # vLLM refuses any other value.
        args.reasoning_effort_map = nearest | given
        logger.info(
            "The chat format lacks some efforts, so --reasoning-effort-map is now '%s'.",
            json.dumps(args.reasoning_effort_map),
        )


def _taken_efforts(chat: Chat) -> tuple[str, ...]:
    """Return the efforts that the format neither refuses nor mistakes for another."""
    if not _prompt(chat):
        return _EFFORTS  # Nothing can be learnt from a format that refuses every prompt.
    prompts = {
        effort: _prompt(chat, reasoning_effort=effort, enable_thinking=effort != "none")
        for effort in (*_EFFORTS, "unknown")
    }
    fallback = prompts.pop("unknown")
    accepted = [effort for effort in _EFFORTS if prompts[effort]]
    distinct = [effort for effort in accepted if prompts[effort] != fallback]
    # A template may take every effort that it does not know for its default, which it names.
    named = [
        e for e in accepted if e not in distinct and re.search(f"['\"]{e}['\"]", chat.template)
    ]
    has_default = named and set(distinct) - {"none"}
    return tuple(distinct + named if has_default else accepted)


def _nearest(effort: str, taken: tuple[str, ...]) -> str:
    """Return the nearest effort that thinks, and the higher of two that are equally near."""
    place = _EFFORTS.index
    thinking = [each for each in reversed(_EFFORTS[1:]) if each in taken]
    return min(
        thinking or taken, key=lambda each: abs(place(each) - place(effort)), default=_LEFT_OUT
    )


def _prompt(chat: Chat, **options: object) -> str:
    with quietly():
        return chat.render(chat.template, ("user", "Hi"), **options)
