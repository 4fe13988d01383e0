"""Loads the tokenizer and the chat template that the server is about to use."""

import os
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jinja2 import TemplateSyntaxError
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.hf import resolve_chat_template
from vllm.tokenizers import TokenizerLike
from vllm.tokenizers.registry import cached_tokenizer_from_config, tokenizer_args_from_config

from metal_plugin.log import logger
from metal_plugin.models.families.chat_formats import RENDERER_BY_MODEL_TYPE
from metal_plugin.models.user_files import read_text
from metal_plugin.platform.folders import check_vocabulary


@dataclass
class Chat:
    """How the served model turns chat messages into a prompt."""

    tokenizer: TokenizerLike
    renderer: str  # "hf" means a Jinja template. Any other name is a format built into vLLM.
    template: str = ""  # The Jinja source for requests with tools. It is empty if there is none.
    template_without_tools: str = ""  # It differs only if the model has two templates.

    def render(self, template: str, *turns: tuple[str, str], **options: object) -> str:
        """Return the prompt for some (role, text) turns, or "" if `template` rejects them."""
        messages = [{"role": role, "content": text} for role, text in turns]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=True,
                **options,
            )
        except Exception:  # A template is a program, and can raise anything.
            return ""


def load_chat(args: Namespace) -> Chat | None:
    """Return the model's chat format, or None if the server is to run with no tokenizer.

    vLLM loads the same files next, so whatever fails here would end start-up anyway.
    """
    if args.skip_tokenizer_init or args.tokens_only:
        return None
    model_config = AsyncEngineArgs.from_cli_args(args).create_model_config()
    check_vocabulary(model_config)
    # vLLM caches the tokenizer, so the server does not load it a second time.
    tokenizer = cached_tokenizer_from_config(model_config)
    if renderer := RENDERER_BY_MODEL_TYPE.get(model_config.hf_config.model_type):
        return Chat(tokenizer, renderer)
    if (tokenizer_mode := tokenizer_args_from_config(model_config)[0]) not in ("hf", "slow"):
        return Chat(tokenizer, tokenizer_mode)
    if file := _template_file(args):
        read_text(file)  # vLLM would put a byte-order mark in every prompt.
    user_template = load_chat_template(args.chat_template)
    resolve = partial(resolve_chat_template, tokenizer, user_template, model_config=model_config)
    # Any list of tools, even an empty one, selects a model's template for tool use.
    chat = Chat(tokenizer, "hf", resolve([]) or "", resolve(None) or "")
    if model_config.runner_type == "generate" and not model_config.is_encoder_decoder:
        _check_template(chat, args)
    return chat


def _template_file(args: Namespace) -> Path | None:
    """Return the file that --chat-template names. The flag can also hold the template itself."""
    given = args.chat_template or ""
    return Path(given) if os.access(given, os.F_OK) else None  # `Path.exists` raises if it is long.


def _check_template(chat: Chat, args: Namespace) -> None:
    """Refuse a --chat-template that cannot work. For the model's own, warn: completions work."""
    template, problem = chat.template_without_tools, ""
    if not template.strip():
        problem = "has no chat template"
    else:
        try:
            turns = [{"role": "user", "content": "Hi"}]
            chat.tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False)
        except TemplateSyntaxError as error:
            problem = f"has a mistake in line {error.lineno} of its chat template ({error.message})"
        except Exception:  # A sound template may want other turns than these.
            return
    if problem and args.chat_template is not None:
        source = _template_file(args) or "The text"
        raise ValueError(f"{source}, given as --chat-template, {problem}. Correct it.")
    if problem:
        logger.warning(
            "%s %s, so chat requests will fail and only completions work. Serve the model's "
            "instruct release, download its chat_template.jinja, or pass --chat-template.",
            (args.served_model_name or [args.model])[0],
            problem,
        )
