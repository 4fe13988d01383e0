"""Runs a recurrent module again on the tokens that were accepted, without reading its weights.

The module is causal, so each projection's output for those tokens is what it was the first time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx

Tape = dict[int, list[mx.array]]  # by the id of a projection, its output in each call

_recording: ContextVar[Tape | None] = ContextVar("recording", default=None)
_playing: ContextVar[Tape | None] = ContextVar("playing", default=None)


def projected_once(original: Any, x: mx.array) -> mx.array:
    """Wraps each projection of a recurrent module."""
    if (tape := _playing.get()) and (outputs := tape.get(id(original.__self__))):
        return outputs[0]
    output = original(x)
    if (tape := _recording.get()) is not None:
        tape.setdefault(id(original.__self__), []).append(output)
    return output


@contextmanager
def _set(variable: ContextVar[Tape | None], tape: Tape) -> Iterator[None]:
    token = variable.set(tape)
    try:
        yield
    finally:
        variable.reset(token)


def recorded(call: Callable[[], Any]) -> tuple[Any, Tape]:
    tape: Tape = {}
    with _set(_recording, tape):
        return call(), tape


def replay(call: Callable[[], Any], tape: Tape, shape: tuple[int, int], part: Any) -> None:
    """`call` takes that `part` of the [sequences, tokens] of `shape` that were recorded."""
    # A module that loops over its tokens calls a projection several times. Those run again.
    whole = {k: x for k, (x, *others) in tape.items() if not others and x.shape[:2] == shape}
    with _set(_playing, {key: [x[part]] for key, x in whole.items()}):
        call()
