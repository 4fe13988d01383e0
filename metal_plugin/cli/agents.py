"""The arguments and environment variables that point each coding agent at a local model.

Nothing here writes a file. docs/agents.md gives the reason for each setting.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from typing import NamedTuple

PROVIDER = "metal"
_HOUR_IN_MS = 3_600_000  # A long prompt can keep a Mac busy for longer than the agents wait.
_CLAUDE_CLOUDS = ("ANTHROPIC_AWS", "BEDROCK", "FOUNDRY", "GATEWAY", "MANTLE", "VERTEX")


class Endpoint(NamedTuple):
    """A model on a running server. `url` has no path, and `context` is in tokens."""

    url: str
    model: str
    context: int
    key: str | None

    @property
    def reply_tokens(self) -> int:
        """The part of the context that an agent keeps free for a reply."""
        return min(self.context // 8, 32_000)


class Settings(NamedTuple):
    """What goes before the user's arguments, and on top of the user's environment."""

    arguments: list[str]
    variables: dict[str, str]


def _claude(endpoint: Endpoint) -> Settings:
    roles = ("FABLE", "OPUS", "SONNET", "HAIKU")
    limits = {
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.reply_tokens),
        "API_TIMEOUT_MS": str(_HOUR_IN_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_HOUR_IN_MS),
    }
    if endpoint.context >= 65_536:
        # A tool that is loaded later changes the prompt's start, so all of it is computed again.
        # In a small context, the room that the unloaded tools leave is worth more.
        limits["ENABLE_TOOL_SEARCH"] = os.getenv("ENABLE_TOOL_SEARCH", "false")
    # The `env` of the user's settings files overrides the environment, but not this argument.
    settings = {"env": limits, "disableAutoMode": "disable", "permissions": {"deny": ["WebSearch"]}}
    variables = {
        # With this, the settings files cannot change the address, the key or the models.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in _CLAUDE_CLOUDS},
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.key or "none",
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_MODEL": endpoint.model,
        "ANTHROPIC_SMALL_FAST_MODEL": endpoint.model,
        "CLAUDE_CODE_SUBAGENT_MODEL": endpoint.model,
        **{f"ANTHROPIC_DEFAULT_{role}_MODEL": endpoint.model for role in roles},
    }
    return Settings(["--settings", json.dumps(settings)], limits | variables)


def _codex(endpoint: Endpoint) -> Settings:
    provider = f"model_providers.{PROVIDER}"
    config = {
        "model": endpoint.model,
        "review_model": endpoint.model,
        "model_provider": PROVIDER,
        "model_context_window": endpoint.context,
        "model_auto_compact_token_limit": endpoint.context - endpoint.reply_tokens,
        "web_search": "disabled",
        f"{provider}.name": "Metal",
        f"{provider}.base_url": f"{endpoint.url}/v1",
        f"{provider}.wire_api": "responses",
        f"{provider}.stream_idle_timeout_ms": _HOUR_IN_MS,
        f"{provider}.env_key": "METAL_API_KEY",
    }
    # Codex reads each value as TOML, whose strings and integers are written as JSON's are.
    pairs = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in config.items()]
    arguments = [word for pair in pairs for word in ("-c", pair)]
    return Settings(arguments, {"METAL_API_KEY": endpoint.key or "none"})


def _opencode(endpoint: Endpoint) -> Settings:
    model = {
        "limit": {"context": endpoint.context, "output": endpoint.reply_tokens},
        # The server tells a text-only model that an image was left out.
        "modalities": {"input": ["text", "image"], "output": ["text"]},
    }
    provider = {
        "name": "Metal",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": endpoint.key or "none"},
        "models": {endpoint.model: model},
    }
    config = {
        "model": f"{PROVIDER}/{endpoint.model}",
        "small_model": f"{PROVIDER}/{endpoint.model}",
        "enabled_providers": [PROVIDER],
        "provider": {PROVIDER: provider},
    }
    try:
        config = json.loads(os.getenv("OPENCODE_CONFIG_CONTENT") or "{}") | config
    except (ValueError, TypeError):
        raise ValueError(
            "OPENCODE_CONFIG_CONTENT is not a plain JSON object, so the model cannot be added to "
            "it. Correct it, or unset it."
        ) from None
    # OpenCode 2 hands its work to a background service, which would not see this environment.
    command = [shutil.which("opencode") or "opencode", "--help"]
    usage = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    arguments = ["--standalone"] if b"--standalone" in usage.stdout else []
    return Settings(arguments, {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


class Agent(NamedTuple):
    """A coding agent. In less than `least_context` tokens, it does little but compact."""

    title: str
    package: str
    least_context: int
    settings: Callable[[Endpoint], Settings]


AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", 40_960, _claude),
    "codex": Agent("Codex", "@openai/codex", 24_576, _codex),
    "opencode": Agent("OpenCode", "opencode-ai", 16_384, _opencode),
}
