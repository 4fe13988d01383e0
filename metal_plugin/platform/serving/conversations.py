"""ASGI middleware that fits a conversation's request to what the served model can take.

It runs inside `Bodies`, which delivers a body in one message, after authentication.
"""

from contextlib import suppress

from starlette.datastructures import State
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.logger import init_logger

from metal_plugin.platform.serving.attachments import replace_attachments
from metal_plugin.platform.serving.fields import Fields
from metal_plugin.platform.serving.overflow import Overflows, reporting_full_context
from metal_plugin.platform.serving.thinking import Switches

logger = init_logger("vllm.metal_plugin")  # This adds `warning_once` to the plugin's logger.

_CHAT, _MESSAGES, _RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
_REPLY_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Conversations:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._overflows = Overflows()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removesuffix("/count_tokens").removesuffix("/render")
        if scope["type"] != "http" or not path.endswith((_CHAT, _MESSAGES, _RESPONSES)):
            return await self.app(scope, receive, send)

        async def receive_fitted() -> Message:
            nonlocal send
            message = await receive()
            # vLLM itself says what is wrong with a body that cannot be parsed.
            with suppress(ValueError, RecursionError):
                fields = Fields(message.get("body", b""))
                _fit(fields, path, scope["app"].state)
                if path.endswith(_RESPONSES):
                    if fields.get("stream"):
                        send = self._overflows.reporting(scope, fields.get("model"), send)
                elif all(fields.get(name) not in (0, "0") for name in _REPLY_LIMITS):
                    context = scope["app"].state.vllm_config.model_config.max_model_len
                    send = reporting_full_context(context, send)
                message = {**message, "body": fields.encode()}
            return message

        # Which `send` applies is known only once the route has read the body.
        await self.app(scope, receive_fitted, lambda message: send(message))


def _fit(fields: Fields, path: str, state: State) -> None:
    # A program can also start the server on arguments that it has not parsed.
    config, switches = state.vllm_config, getattr(state.args, "switches", Switches({}, {}))
    history = "input" if path.endswith(_RESPONSES) else "messages"
    replace_attachments(fields, history, config.model_config)
    _limit_reply(fields, config.model_config.max_model_len)
    if path.endswith(_MESSAGES):
        can_budget = bool(config.reasoning_config and config.reasoning_config.enabled)
        _honour_thinking(fields, switches, can_budget, state.args.reasoning_effort_map or {})
        _honour_context_management(fields, switches)
    elif path.endswith(_RESPONSES):
        match fields.get("reasoning"):
            case {"context": "all_turns"}:
                _add_kwargs(fields, switches.keep_thinking)


def _limit_reply(fields: Fields, context: int) -> None:
    """Lower a limit that exceeds the whole context. vLLM refuses those, and lowers any other."""
    for name in _REPLY_LIMITS:
        if isinstance(limit := fields.get(name), int) and limit > context:
            fields.set(name, context)
            match fields.get("thinking"):
                # No reply can reach this budget, and vLLM wants one that is under the limit.
                case {"type": "enabled", "budget_tokens": int(budget)} if context <= budget < limit:
                    fields.set("thinking", {"type": "adaptive"})


def _honour_thinking(
    fields: Fields, switches: Switches, can_budget: bool, effort_map: dict[str, str]
) -> None:
    think = switches.think
    match fields.get("output_config"):
        case {"effort": str(effort)} if effort_map.get(effort) == "none":
            think = {}  # The server's owner has turned thinking off for this effort.
    match fields.get("thinking"):
        case {"type": "enabled" | "adaptive" as kind}:
            _add_kwargs(fields, think)
            if kind == "enabled" and not can_budget:  # vLLM would refuse every such request.
                fields.set("thinking", {"type": "adaptive"})
                logger.warning_once(
                    "thinking.budget_tokens is not enforced, since no markers of this model's "
                    "thinking are known. If it thinks, pass --reasoning-config."
                )


def _honour_context_management(fields: Fields, switches: Switches) -> None:
    match fields.get("context_management"):
        case {"edits": [*edits]}:
            keeps = [_keeps_all_thinking(edit) for edit in edits]
            if any(keeps):
                _add_kwargs(fields, switches.keep_thinking)
            if not all(keeps):
                logger.warning_once("Of context_management, only keeping all thinking is applied.")


def _keeps_all_thinking(edit: object) -> bool:
    match edit:
        case {"type": str(kind), "keep": "all" | {"type": "all"}}:
            return kind.startswith("clear_thinking")
    return False


def _add_kwargs(fields: Fields, kwargs: dict[str, bool]) -> None:
    """Add to the request's `chat_template_kwargs` those that it does not have."""
    given = fields.get("chat_template_kwargs")
    if kwargs and isinstance(given, dict | None):
        fields.set("chat_template_kwargs", kwargs | (given or {}))
