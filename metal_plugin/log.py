"""The plugin's logger: a child of vLLM's, so that vLLM's format and flags apply to it."""

import logging
import re

logger = logging.getLogger("vllm.metal_plugin")


def one_line(error: Exception) -> str:
    """Return an error's message, without what pydantic wraps around those of vLLM's configs."""
    message = str(error)
    if hasattr(error, "errors"):
        first = error.errors()[0]
        message = ": ".join(
            [*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")]
        )
    return re.sub(r"\s*\n\s*", " ", message).strip()


def printable(text: str) -> str:
    """Escape whatever would reach a terminal as a line break or a control sequence."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
