"""Sets the plugin's defaults in the argument parser of `vllm serve`.

A flag on the command line or in a `--config` file overrides any of them.
"""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from vllm.config import SchedulerConfig
from vllm.logger import configure_logging_from_args

from metal_plugin.log import logger, one_line
from metal_plugin.network import LOOPBACK
from metal_plugin.options import AUTO_DRAFT, SHARE
from metal_plugin.platform.install import check_install
from metal_plugin.platform.process import interrupt_start_up
from metal_plugin.platform.serving.config_file import honour_config_file
from metal_plugin.platform.serving.network import report_host


def configure_parser(parser: ArgumentParser) -> None:
    """Set the server's fixed defaults, and make the parser fill in the model's after it parses."""
    honour_config_file(parser)
    # vLLM also calls this for commands that have no HTTP server, and for snapshots, which allow
    # no middleware. Both are left alone.
    if parser.get_default("middleware") is None or "snapshot" in parser.prog.split():
        return
    parser.set_defaults(
        host=LOOPBACK,
        enable_prompt_tokens_details=True,
        sse_keep_alive_interval=10,
        # The first is innermost. The user's --middleware appends to this list.
        middleware=[
            "metal_plugin.platform.serving.conversations.Conversations",
            "metal_plugin.platform.serving.bodies.Bodies",
            "metal_plugin.platform.serving.adapters.Adapters",
            "metal_plugin.platform.serving.streams.Streams",
            "metal_plugin.platform.serving.vitals.Vitals",
            "metal_plugin.platform.serving.ready.Ready",
        ],
        # With vLLM's defaults for these four, a flag that was left out could not be told from
        # one that the user turned off. None marks a flag that was left out.
        enable_auto_tool_choice=None,
        reasoning_parser=None,
        long_prefill_token_threshold=None,
        prefill_schedule_interval=None,
    )
    original_parse = parser.parse_known_args

    def parse_known_args(
        args: Sequence[str] | None = None, namespace: Namespace | None = None
    ) -> tuple[Namespace, list[str]]:
        is_serve = parser.prog.endswith(" serve")
        parsed, unknown = original_parse(args, namespace)
        _leave_sharing_to_plan(parsed, is_served=is_serve or args != [])
        # vLLM also parses an empty command line with a second parser, only to learn the
        # defaults. No model is inspected for that.
        if not unknown and (is_serve or args != []):
            try:
                _finish_arguments(parsed, is_serve or _is_api_server_module(parser))
            except (ValueError, OSError) as error:
                logger.debug("The arguments were refused", exc_info=True)
                sys.exit(f"error: {one_line(error)}")
        parsed.enable_auto_tool_choice = bool(parsed.enable_auto_tool_choice)
        parsed.reasoning_parser = parsed.reasoning_parser or ""
        return parsed, unknown

    parser.parse_known_args = parse_known_args  # type: ignore[assignment]


def _is_api_server_module(parser: ArgumentParser) -> bool:
    """Return whether this is the parser of `python -m` on vLLM's API server."""
    return "RESTful API server" in (parser.description or "")


def _leave_sharing_to_plan(args: Namespace, is_served: bool) -> None:
    """Put vLLM's defaults back, and let the plan replace them unless the user has set either."""
    names = ("long_prefill_token_threshold", "prefill_schedule_interval")
    left_out = [name for name in names if getattr(args, name) is None]
    for name in left_out:
        setattr(args, name, getattr(SchedulerConfig, name))
    if is_served and len(left_out) == len(names):
        args.additional_config = args.additional_config | {SHARE: True}


def _finish_arguments(args: Namespace, is_http_server: bool) -> None:
    """Fill in the defaults that depend on the model or on other flags, and log the choices.

    `is_http_server` is False for a command that has no engine, or runs none of our middleware.
    """
    check_install()  # Some of the modules below import MLX.
    from metal_plugin.platform.model_argument import locate_models
    from metal_plugin.platform.serving.chat import load_chat
    from metal_plugin.platform.serving.idle import watch_idleness
    from metal_plugin.platform.serving.parsers import choose_parsers
    from metal_plugin.platform.serving.reminders import keep_reminders_in_place
    from metal_plugin.platform.serving.thinking import Switches, find_switches, map_efforts

    configure_logging_from_args(args)  # vLLM would do this later, and the lines below log.
    interrupt_start_up()
    if getattr(args, "model_tag", None) is not None:
        args.model = args.model_tag  # vLLM would do this later.
    locate_models(args)
    args.model_tag = args.model
    report_host(args)
    # One request with vLLM's 16,384 sequences would keep every other client waiting.
    os.environ.setdefault("VLLM_MAX_N_SEQUENCES", "128")
    if args.data_parallel_size > 1 and args.api_server_count is None and not args.headless:
        # vLLM would start an API server for each replica, each taking memory from the models.
        args.api_server_count = 1
    if is_http_server:
        args.additional_config = {AUTO_DRAFT: True} | args.additional_config
        watch_idleness(args)
    logger.info(
        "Cached tokens in `usage`: %s (--no-enable-prompt-tokens-details turns them off). "
        "Keep-alives on idle streams: %s (--sse-keep-alive-interval).",
        "on" if args.enable_prompt_tokens_details else "off",
        f"every {args.sse_keep_alive_interval} s" if args.sse_keep_alive_interval else "off",
    )
    chat = load_chat(args)
    # These two are no flags. The middleware reads them.
    args.switches = find_switches(chat) if chat else Switches({}, {})
    args.can_chat = bool(chat and (chat.template or chat.renderer != "hf"))
    if chat:
        choose_parsers(args, chat)
        map_efforts(args, chat)
        keep_reminders_in_place(args, chat)
    if args.enable_auto_tool_choice is None:
        args.enable_auto_tool_choice = bool(args.tool_call_parser)
