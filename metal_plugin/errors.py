"""The errors that fail one request, and not the engine. `worker/failures.py` delivers them."""

from dataclasses import dataclass, field

from vllm.outputs import RequestError
from vllm.v1.outputs import ModelRunnerOutput

# An error about a user's adapter starts with these words, by which the server knows it.
BAD_ADAPTER = "Cannot load the adapter"
# These are the codes of the HTTP 503 from an idle server that cannot wake.
NO_ROOM, FILES_CHANGED = "insufficient_memory", "model_files_changed"
NOT_FINITE = RequestError(
    "not_finite",
    "The model's output for this request is not finite. In float16 that is usually an overflow, "
    "so start with --dtype bfloat16. Otherwise the weights, an adapter or the prompt's embeddings "
    "may be damaged.",
)


def refusal(message: str) -> RequestError:
    """Return an error that is the client's mistake, and that the server sends with HTTP 400."""
    return RequestError("validation_error", message)


class RequestFailed(Exception):
    """A feature raises this from `add_request`, to fail that request alone with HTTP 500."""


@dataclass
class OutputWithErrors(ModelRunnerOutput):
    """A step's output, and the requests that have failed in it."""

    request_errors: dict[str, RequestError] = field(default_factory=dict)
