"""The tokenizer and the chat template that the server is about to use."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.hf import resolve_chat_template
from vllm.tokenizers.registry import cached_tokenizer_from_config, tokenizer_args_from_config

from metal_plugin.log import logger


@dataclass
class Chat:
    tokenizer: Any
    renderer: str  # "hf" for a Jinja template, or else the format that vLLM has code for
    template: str = ""
    template_without_tools: str = ""

    def render(self, template: str, *turns: tuple[str, str], **options: Any) -> str:
        """The prompt for (role, text) turns, or "" if the template rejects them."""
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
    if args.skip_tokenizer_init or args.tokens_only:
        return None
    try:
        named = Namespace(**vars(args) | {"model": args.model_tag or args.model})
        model = AsyncEngineArgs.from_cli_args(named).create_model_config()
        tokenizer = cached_tokenizer_from_config(model)  # The server reuses this one.
        if model.hf_config.model_type == "gpt_oss":
            return Chat(tokenizer, "harmony")
        if (mode := tokenizer_args_from_config(model)[0]) not in ("hf", "slow"):
            return Chat(tokenizer, mode)
        given = load_chat_template(args.chat_template)
        tool_lists: tuple[Any, ...] = ([], None)
        with_tools, without = (
            resolve_chat_template(tokenizer, given, tools, model_config=model) or ""
            for tools in tool_lists
        )
        return Chat(tokenizer, "hf", with_tools, without)
    except Exception as error:  # vLLM loads the same files next, and reports them in full.
        logger.warning(
            "The chat template could not be read (%s), so no parser is chosen. If the server "
            "starts, pass --tool-call-parser and --reasoning-parser.",
            type(error).__name__,
        )
        return None
