"""Keeps mid-conversation system messages where they are.

Some agents add one on every turn. Moved to the front, by vLLM or by the template, each of them
changes the start of the prompt, and the whole conversation is prefilled again.
"""

import functools
import re
from argparse import Namespace
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

from metal_plugin.log import logger
from metal_plugin.platform.serving.chat import Chat

_PLAIN = [("system", "<0>"), ("user", "<1>"), ("assistant", "<2>"), ("user", "<3>")]
_REMINDED = [*_PLAIN, ("system", "<4>"), ("assistant", "<5>"), ("system", "<6>"), ("user", "<7>")]
_vllm_hoists = AnthropicServingMessages._detect_merge_inline_system


def keep_reminders_in_place(args: Namespace, chat: Chat) -> None:
    if not chat.template:
        return
    in_place = _stay_in_place(chat, chat.template)
    if in_place and not _vllm_hoists(chat.template):
        return
    template = _guarded(chat.template if in_place else _folding(chat.template))
    if args.chat_template is not None:
        obstacle = "--chat-template is used as given"
    elif chat.template != chat.template_without_tools:
        obstacle = "the model has a second template for tools"
    elif (
        _vllm_hoists(template)
        or not _stay_in_place(chat, template)
        or chat.render(template, *_PLAIN) != chat.render(chat.template, *_PLAIN)
    ):
        obstacle = "the template could not be adapted"
    else:
        args.chat_template = str(Path(_saved(template).name, "chat_template.jinja"))
        logger.info(
            "Adapted the chat template to keep mid-conversation system messages in place, so that "
            "agents' turns hit the prefix cache. Pass --chat-template to use another."
        )
        return
    logger.warning(
        "Mid-conversation system messages will not stay in place (%s), so an agent that sends "
        "them misses the prefix cache on every turn. Pass a --chat-template that accepts them.",
        obstacle,
    )


def _stay_in_place(chat: Chat, template: str) -> bool:
    later = [text for _, text in _REMINDED[1:]]  # Some templates move the first on purpose.
    return re.findall("<[1-7]>", chat.render(template, *_REMINDED)) == later


def _folding(template: str) -> str:
    # vLLM hoists developer messages too, unless the template names that role.
    roles = ["system"] if re.search("""['"]developer['"]""", template) else ["system", "developer"]
    prelude = files(__package__).joinpath("reminders.jinja").read_text()
    return f"{{% set _system_roles = {roles} %}}{prelude}{template}"


def _guarded(template: str) -> str:
    """vLLM tries a template in bare Jinja, and takes any error for a demand of system-first order.

    Bare Jinja lacks the tokens, functions and `generation` tag that transformers supplies.
    """
    template = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", template)
    template = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", template)
    return "{% if raise_exception is defined %}\n" + template.removesuffix("\n") + "{% endif %}"


@functools.cache  # which keeps the folder until the process ends
def _saved(template: str) -> TemporaryDirectory[str]:
    folder = TemporaryDirectory(prefix="metal-plugin-")
    Path(folder.name, "chat_template.jinja").write_text(template)
    return folder
