"""Fills in `--tool-call-parser` and `--reasoning-parser` when the user leaves them out."""

from argparse import Namespace

from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from metal_plugin.log import logger
from metal_plugin.models.families.chat_formats import WITHOUT_STRUCTURED_ANSWERS, parser_options
from metal_plugin.platform.serving.chat import Chat
from metal_plugin.platform.serving.detection import detect_reasoning_parser, detect_tool_call_parser


def choose_parsers(args: Namespace, chat: Chat) -> None:
    """Set in `args` each parser that the user left out and that the chat format calls for."""
    reasoning = args.reasoning_parser
    if reasoning is None:  # The user can also name the reasoning parser inside two other flags.
        configs = (args.structured_outputs_config, args.reasoning_config)
        reasoning = next((c.reasoning_parser for c in configs if c and c.reasoning_parser), None)

    if args.tool_call_parser is None and args.enable_auto_tool_choice is not False:
        name = detect_tool_call_parser(chat)
        if name is None:
            logger.info(
                "The chat template has no known tool-call format, so requests with tools are "
                "refused. If the model has one, name it with --tool-call-parser."
            )
        elif _vllm_accepts(chat, name, reasoning):
            args.tool_call_parser = name
            logger.info(
                "Chose --tool-call-parser %s for this model's chat format. Pass another, or "
                "--no-enable-auto-tool-choice.",
                name,
            )

    if reasoning is None:
        name = detect_reasoning_parser(chat)
        if name is None:
            logger.info("The chat template has no known reasoning format (--reasoning-parser).")
        elif _vllm_accepts(chat, args.tool_call_parser, name):
            args.reasoning_parser = name
            logger.info(
                "Chose --reasoning-parser %s for this model's chat format. Pass another, or none.",
                name,
            )
            if name in WITHOUT_STRUCTURED_ANSWERS:
                logger.warning(
                    "With that parser, vLLM does not enforce response_format or structured outputs "
                    "on an answer. If you need them, pass --reasoning-parser none."
                )
            _declare_thinking_off(args, chat)


def _vllm_accepts(chat: Chat, tools: str | None, reasoning: str | None) -> bool:
    """Return whether vLLM accepts this tool-call parser and this reasoning parser together.

    vLLM would refuse to start if the tokenizer lacks a parser's tokens, or if the two parsers
    clash. A guess of ours must not cause that, so it is tried here first.
    """
    try:
        ParserManager.get_parser(
            # A parser from the user's plugin is not registered yet, so it cannot be tried.
            tools if tools in ToolParserManager.list_registered() else None,
            reasoning if reasoning in ReasoningParserManager.list_registered() else None,
            enable_auto_tools=True,
            model_name=chat.tokenizer.name_or_path,
            tokenizer=chat.tokenizer,
            **parser_options(chat.renderer),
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
    """Set `enable_thinking` to false by default if the template thinks only when asked to.

    vLLM's reasoning parsers assume that thinking is on unless the template's arguments say
    otherwise, and would take such a model's whole reply for reasoning.
    """
    user_kwargs = args.default_chat_template_kwargs or {}
    default, off, on = (
        chat.render(chat.template, ("user", "Hi"), **options)
        for options in ({}, {"enable_thinking": False}, {"enable_thinking": True})
    )
    if default == off != on and not user_kwargs.keys() & {"enable_thinking", "thinking"}:
        args.default_chat_template_kwargs = user_kwargs | {"enable_thinking": False}
        logger.info(
            "This template thinks only when asked, so --default-chat-template-kwargs now has "
            "enable_thinking=false for the parser. Set it to true there, or in a request."
        )
