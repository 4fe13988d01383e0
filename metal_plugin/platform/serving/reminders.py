"""Keeps reminders, the system messages in the middle of a conversation, where they are.

Some agents add a reminder on every turn. If vLLM or the chat template hoists it to the front,
the start of the prompt changes, and the whole conversation is prefilled again.
"""

import functools
import re
from argparse import Namespace
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from metal_plugin.log import logger
from metal_plugin.platform.serving.chat import Chat
from metal_plugin.upstream import hoists_system_messages

# Two conversations to try a template on, without and with reminders. The texts are numbered so
# that their order can be read from the rendered prompt.
_PLAIN = [("system", "<0>"), ("user", "<1>"), ("assistant", "<2>"), ("user", "<3>")]
_REMINDED = [*_PLAIN, ("system", "<4>"), ("assistant", "<5>"), ("system", "<6>"), ("user", "<7>")]


def keep_reminders_in_place(args: Namespace, chat: Chat) -> None:
    """Point `--chat-template` at a rewritten template if the model's would move reminders.

    If the template cannot be rewritten safely, it is left alone and the user is warned.
    """
    if not chat.template:
        return
    in_place = _keeps_order(chat, chat.template)
    if in_place and not hoists_system_messages(chat.template):
        return
    template = _with_guard(chat.template if in_place else _with_folding(chat.template))
    if args.chat_template is not None:
        obstacle = "--chat-template is used as given"
    elif chat.template != chat.template_without_tools:
        obstacle = "the model has a second template for tools"
    elif (
        hoists_system_messages(template)
        or not _keeps_order(chat, template)
        or chat.render(template, *_PLAIN) != chat.render(chat.template, *_PLAIN)
    ):
        obstacle = "the template could not be adapted"
    else:
        args.chat_template = str(Path(_save_template(template).name, "chat_template.jinja"))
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


def _keeps_order(chat: Chat, template: str) -> bool:
    """Return whether `template` renders a conversation with reminders in its original order."""
    # Some templates move the opening system message on purpose, so that one is not checked.
    expected = [text for _, text in _REMINDED[1:]]
    return re.findall("<[1-7]>", chat.render(template, *_REMINDED)) == expected


def _with_folding(template: str) -> str:
    """Return `template` behind a prelude that folds each reminder into the turn before it."""
    # vLLM hoists developer messages too, unless the template names that role.
    roles = ["system"] if re.search("""['"]developer['"]""", template) else ["system", "developer"]
    prelude = files(__package__).joinpath("reminders.jinja").read_text()
    return f"{{% set _system_roles = {roles} %}}{prelude}{template}"


def _with_guard(template: str) -> str:
    """Return `template` wrapped so that it renders nothing, and cannot fail, in bare Jinja.

    vLLM tries a template in bare Jinja, and hoists system messages if that raises any error.
    Bare Jinja lacks the special tokens, the functions and the `generation` tag that transformers
    supplies, so a template can fail there although it accepts reminders.
    """
    template = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", template)
    template = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", template)
    return "{% if raise_exception is defined %}\n" + template.removesuffix("\n") + "{% endif %}"


@functools.cache  # The cache holds a reference, which keeps the folder until the process ends.
def _save_template(template: str) -> TemporaryDirectory[str]:
    """Write `template` to `chat_template.jinja` in a temporary folder, and return the folder."""
    folder = TemporaryDirectory(prefix="metal-plugin-")
    Path(folder.name, "chat_template.jinja").write_text(template)
    return folder
