"""The forward context: what a step tells the interceptors inside an unmodified model.

mlx-lm's models take only token ids and caches. Everything else that a step has for them, and
everything that it wants back besides the logits, goes through the context of the call in progress.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar, cast

import mlx.core as mx

from metal_plugin.input_batch import InputsEmbeds

T = TypeVar("T")

# Calls a recurrent module on some spans of equal length, under the given context. With a nonzero
# count it takes only that many tokens of a single span, and stores the state that they leave.
RecurrentCall = Callable[[range, int, "ForwardContext"], object]


class DeferredStates(Protocol):
    """Takes over the recurrent layers' calls for the spans whose last tokens may be rejected."""

    spans: frozenset[int]  # The step does not store the recurrent state of these spans.

    def record(
        self, call: RecurrentCall, spans: range, query_len: int, context: "ForwardContext"
    ) -> object:
        """Run `call` on `spans` and return its output. It may be run again after the step."""


class Progress:
    """Follows a step through the model's layers. This base class does nothing about it."""

    def end_layer(self, cache: object) -> None:
        """A stand-in calls this when its layer has used the cache."""

    def has_writes_after(self, cache: object) -> bool:
        """Return whether the step has yet to write to a cache other than this stand-in's."""
        return True


@dataclass(slots=True)
class ForwardContext:
    """The inputs and outputs of one call of a model, other than its tokens, caches and logits."""

    # The rows of the batch that the running module was given, or None for all of them.
    rows: range | None = None
    inputs_embeds: InputsEmbeds | None = None
    deferred_states: DeferredStates | None = None
    # Set this when interceptors change what a module computes. Its compiled or fused form would
    # miss that. A gated delta layer stays fused around drafts, but calls each of its projections.
    skip_compiled: bool = False
    # If this is False, the step only fills the caches, and its hidden states must not be read.
    needs_hidden_states: bool = True
    progress: Progress = field(default_factory=Progress)
    # The backbone's output. If it is set before the call, the backbone is skipped.
    hidden_states: mx.array | None = None
    # The outputs of the layers that `set_aux_hidden_state_layers` chose, for a drafter.
    aux_hidden_states: dict[int, mx.array] = field(default_factory=dict)
    # Each feature defines a record of its own for its interceptors, and stores it by its type.
    feature_inputs: dict[type, object] = field(default_factory=dict)

    def set_input(self, kind: type[T], value: T) -> None:
        self.feature_inputs[kind] = value

    def with_input(self, kind: type[T], value: T) -> "ForwardContext":
        """Return a copy of this context that also holds `value`."""
        return replace(self, feature_inputs=self.feature_inputs | {kind: value})

    def get_input(self, kind: type[T]) -> T | None:
        return cast("T | None", self.feature_inputs.get(kind))


_current: ContextVar[ForwardContext | None] = ContextVar("forward_context", default=None)


# This returns the context of the call in progress. Unlike vLLM's, that may be None: at load, a
# model also runs on mlx-lm's own caches. Every layer calls it, so it is not wrapped in a function.
get_forward_context: Callable[[], ForwardContext | None] = _current.get


def get_feature_input(kind: type[T]) -> T | None:
    """Return the record of that type which the call in progress carries, if there is one.

    It describes the whole step. The running module may have only the context's `rows` of that.
    """
    context = _current.get()
    return None if context is None else context.get_input(kind)


@contextmanager
def set_forward_context(context: ForwardContext) -> Iterator[None]:
    """Make `context` current, and restore the previous one afterwards, even on an error."""
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
