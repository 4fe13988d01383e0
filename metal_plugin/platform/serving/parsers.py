"""Fills in the parser flags that the user left out."""

from argparse import Namespace

from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from metal_plugin.log import logger
from metal_plugin.platform.serving import families
from metal_plugin.platform.serving.chat import Chat


def choose_parsers(args: Namespace, chat: Chat) -> None:
    reasoning = args.reasoning_parser
    if reasoning is None:  # It has two more spellings.
        configs = (args.structured_outputs_config, args.reasoning_config)
        reasoning = next((c.reasoning_parser for c in configs if c and c.reasoning_parser), None)

    if args.tool_call_parser is None and args.enable_auto_tool_choice is not False:
        name = families.tool_call_parser(chat)
        if name is None:
            logger.info(
                "The chat template has no known tool-call format, so requests with tools are "
                "refused. If the model has one, name it with --tool-call-parser."
            )
        elif _fits(chat, name, reasoning):
            args.tool_call_parser = name
            logger.info(
                "Chose --tool-call-parser %s for this model's chat format. Pass another, or "
                "--no-enable-auto-tool-choice.",
                name,
            )

    if reasoning is None:
        name = families.reasoning_parser(chat)
        if name is None:
            logger.info("The chat template has no known reasoning format (--reasoning-parser).")
        elif _fits(chat, args.tool_call_parser, name):
            args.reasoning_parser = name
            logger.info(
                "Chose --reasoning-parser %s for this model's chat format. Pass another, or none.",
                name,
            )
            _declare_thinking_off(args, chat)


def _fits(chat: Chat, tools: str | None, reasoning: str | None) -> bool:
    """vLLM would not start with a parser that lacks its tokens or clashes with the other one."""
    try:
        ParserManager.get_parser(
            # A user's parser plugin is not loaded yet.
            tools if tools in ToolParserManager.list_registered() else None,
            reasoning if reasoning in ReasoningParserManager.list_registered() else None,
            enable_auto_tools=True,
            model_name=chat.tokenizer.name_or_path,
            is_harmony=chat.renderer == "harmony",
            tokenizer=chat.tokenizer,
        )
    except Exception as error:  # Each parser has its own way to fail.
        logger.warning(
            "Left out a parser that the chat template suggests: %s. Choose with "
            "--tool-call-parser and --reasoning-parser.",
            error,
        )
        return False
    return True


def _declare_thinking_off(args: Namespace, chat: Chat) -> None:
    """Parsers assume that thinking is on, and would take a whole reply for reasoning."""
    given = args.default_chat_template_kwargs or {}
    default, off, on = (
        chat.render(chat.template, ("user", "Hi"), **options)
        for options in ({}, {"enable_thinking": False}, {"enable_thinking": True})
    )
    if default == off != on and not given.keys() & {"enable_thinking", "thinking"}:
        args.default_chat_template_kwargs = given | {"enable_thinking": False}
        logger.info(
            "This template thinks only when asked, so --default-chat-template-kwargs now has "
            "enable_thinking=false for the parser. Set it to true there, or in a request."
        )
