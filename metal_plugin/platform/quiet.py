"""Keeps out of the log those of vLLM's messages on which a user could not act."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

# vLLM judges a step's budget for speculation before the memory plan has chosen it, and by what its
# own drafters need.
_BUDGET_WARNINGS = ("This may lead to suboptimal performance", "draft pass fits at most")


def hide_budget_warnings() -> None:
    logging.getLogger("vllm.config.vllm").addFilter(_is_useful)


def _is_useful(record: logging.LogRecord) -> bool:
    message = str(record.msg)
    is_of_drafts = "num_speculative_tokens" in message or "draft pass" in message
    return not (is_of_drafts and any(words in message for words in _BUDGET_WARNINGS))


def hide_routes() -> None:
    """Leave the server's list of routes to the debug level. It would bury the address."""
    launcher = logging.getLogger("vllm.entrypoints.launchers.launcher")
    launcher.addFilter(
        lambda record: (
            launcher.isEnabledFor(logging.DEBUG)
            or not str(record.msg).startswith(("Available routes", "Route: "))
        )
    )


@contextmanager
def quietly() -> Iterator[None]:
    """Log nothing during a trial, whose outcome the caller reports."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(previous)
