"""Hooks into the server's argument parser. Flags and `--config` files override all of it."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import yaml
from vllm.logger import configure_logging_from_args

from metal_plugin.log import logger
from metal_plugin.platform.process import interrupt_start_up
from metal_plugin.platform.serving.network import LOOPBACK, report_host

_SWITCHED_ON = {"enable-prompt-tokens-details", "enable-auto-tool-choice"}


def configure_parser(parser: ArgumentParser) -> None:
    # vLLM also calls this for commands with no HTTP server, and snapshots allow no middleware.
    if parser.get_default("middleware") is None or "snapshot" in parser.prog.split():
        return
    parser.set_defaults(
        host=LOOPBACK,
        enable_prompt_tokens_details=True,
        sse_keep_alive_interval=10,
        middleware=[
            "metal_plugin.platform.serving.streams.Streams",
            "metal_plugin.platform.serving.vitals.Vitals",
        ],  # --middleware appends
        # vLLM's own defaults for these two look the same as turning them off.
        enable_auto_tool_choice=None,
        reasoning_parser=None,
    )
    parse = parser.parse_known_args

    def parse_known_args(args: Any = None, namespace: Any = None) -> tuple[Namespace, list[str]]:
        is_serve = parser.prog.endswith(" serve")
        parsed, unknown = parse([*_switched_off(), *args] if is_serve else args, namespace)
        # vLLM parses an empty command line with a parser of its own, to learn the defaults.
        if not unknown and (is_serve or args != []):
            _complete(parsed)
        parsed.enable_auto_tool_choice = bool(parsed.enable_auto_tool_choice)
        parsed.reasoning_parser = parsed.reasoning_parser or ""
        return parsed, unknown

    parser.parse_known_args = parse_known_args  # type: ignore[assignment]


def _switched_off() -> list[str]:
    """`vllm serve` drops a config file's `false` values, and `--config`, before we see them."""
    if sys.argv[1:2] != ["serve"] or "--config" not in sys.argv:
        return []
    config = yaml.safe_load(Path(sys.argv[sys.argv.index("--config") + 1]).read_text())
    off = {key.replace("_", "-") for key, value in config.items() if value is False}
    return [f"--no-{key}" for key in off & _SWITCHED_ON]


def _complete(args: Namespace) -> None:
    from metal_plugin.platform.serving.chat import load_chat
    from metal_plugin.platform.serving.parsers import choose_parsers
    from metal_plugin.platform.serving.reminders import keep_reminders_in_place

    configure_logging_from_args(args)  # vLLM does so only after parsing
    interrupt_start_up()
    report_host(args)
    if args.data_parallel_size > 1 and args.api_server_count is None and not args.headless:
        args.api_server_count = 1  # vLLM would start one for each replica, out of the same memory.
    logger.info(
        "Cached tokens in `usage`: %s (--no-enable-prompt-tokens-details turns them off). "
        "Keep-alives on idle streams: %s (--sse-keep-alive-interval).",
        "on" if args.enable_prompt_tokens_details else "off",
        f"every {args.sse_keep_alive_interval} s" if args.sse_keep_alive_interval else "off",
    )
    if chat := load_chat(args):
        choose_parsers(args, chat)
        keep_reminders_in_place(args, chat)
    if args.enable_auto_tool_choice is None:
        args.enable_auto_tool_choice = bool(args.tool_call_parser)
