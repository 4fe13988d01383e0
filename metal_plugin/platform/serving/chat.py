"""Loads the tokenizer and the chat template that the server is about to use."""

from argparse import Namespace
from dataclasses import dataclass
from functools import partial

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.hf import resolve_chat_template
from vllm.tokenizers import TokenizerLike
from vllm.tokenizers.registry import cached_tokenizer_from_config, tokenizer_args_from_config

from metal_plugin.log import logger
from metal_plugin.models.families.chat_formats import RENDERER_BY_MODEL_TYPE


@dataclass
class Chat:
    """How the served model turns chat messages into a prompt."""

    tokenizer: TokenizerLike
    renderer: str  # "hf" means a Jinja template. Any other name is a format built into vLLM.
    template: str = ""  # The Jinja source for requests with tools. It is empty if there is none.
    template_without_tools: str = ""  # It differs only if the model has two templates.

    def render(self, template: str, *turns: tuple[str, str], **options: bool) -> str:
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
    """Return the model's chat format, or None if it has no tokenizer or cannot be read."""
    if args.skip_tokenizer_init or args.tokens_only:
        return None
    try:
        args_with_model = Namespace(**vars(args) | {"model": args.model_tag or args.model})
        model_config = AsyncEngineArgs.from_cli_args(args_with_model).create_model_config()
        # vLLM caches the tokenizer, so the server does not load it a second time.
        tokenizer = cached_tokenizer_from_config(model_config)
        if renderer := RENDERER_BY_MODEL_TYPE.get(model_config.hf_config.model_type):
            return Chat(tokenizer, renderer)
        if (tokenizer_mode := tokenizer_args_from_config(model_config)[0]) not in ("hf", "slow"):
            return Chat(tokenizer, tokenizer_mode)
        user_template = load_chat_template(args.chat_template)
        resolve = partial(
            resolve_chat_template, tokenizer, user_template, model_config=model_config
        )
        # Any list of tools, even an empty one, selects a model's template for tool use.
        return Chat(tokenizer, "hf", resolve([]) or "", resolve(None) or "")
    except Exception as error:  # vLLM loads the same files next, and reports the error in full.
        logger.warning(
            "The chat template could not be read (%s), so no parser is chosen. If the server "
            "starts, pass --tool-call-parser and --reasoning-parser.",
            type(error).__name__,
        )
        return None
