"""Log-probabilities of sampled tokens and of prompts.

Wherever `normalize` is false, plain logits are reported instead, as `--logprobs-mode` can ask.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import LogprobsTensors

from metal_plugin.sampling.filters import top_k_ids

# A prompt is scored this many rows at a time, which bounds the memory that its logits take.
_MAX_PROMPT_ROWS = 32


class Logprobs(NamedTuple):
    """The three arrays of vLLM's `LogprobsTensors`, in its order, while they are on the device.

    Column 0 is the selected token: the sampled one, or the next one of a prompt. The remaining
    columns are the other tokens that were asked for.
    """

    ids: mx.array  # [rows, 1 + num_logprobs], token ids
    values: mx.array  # [rows, 1 + num_logprobs], the log-probability of each of `ids`
    ranks: mx.array  # [rows], the rank of the selected token, where 1 is the likeliest


def _gather_logprobs(
    logits: mx.array, selected_ids: mx.array, other_ids: mx.array, normalize: bool
) -> Logprobs:
    """Score each row's selected token, [rows], and its other tokens, [rows, num_logprobs]."""
    token_ids = mx.concatenate([selected_ids[:, None], other_ids], axis=-1)
    values = mx.take_along_axis(logits, token_ids, axis=-1)
    ranks = (logits >= values[:, :1]).sum(axis=-1)
    return Logprobs(token_ids, _to_logprobs(values, logits) if normalize else values, ranks)


def _likeliest_ids(logits: mx.array, num_logprobs: int) -> mx.array:
    """Return each row's `num_logprobs` likeliest token ids. As in vLLM, -1 means all of them."""
    if not num_logprobs:
        return mx.zeros((logits.shape[0], 0), mx.int32)
    return top_k_ids(logits, logits.shape[-1] if num_logprobs < 0 else num_logprobs)


def compute_logprobs(
    logits: mx.array, sampled_ids: mx.array, row_params: Sequence[SamplingParams], normalize: bool
) -> Logprobs:
    """Score each row's sampled token, and either its likeliest tokens or its `logprob_token_ids`.

    Every row is padded to the width of the widest. vLLM reads from a row only as many columns as
    its request asked for.
    """
    num_logprobs = [0 if params.logprob_token_ids else params.logprobs for params in row_params]
    other_ids = _likeliest_ids(logits, -1 if -1 in num_logprobs else max(num_logprobs))
    named_ids = [params.logprob_token_ids or [] for params in row_params]
    if any(named_ids):
        width = max(other_ids.shape[1], *map(len, named_ids))
        padded_ids = mx.array([ids + [0] * (width - len(ids)) for ids in named_ids])
        other_ids = mx.pad(other_ids, [(0, 0), (0, width - other_ids.shape[1])])
        other_ids = mx.where(mx.array([[bool(ids)] for ids in named_ids]), padded_ids, other_ids)
    return _gather_logprobs(logits, sampled_ids, other_ids, normalize)


def _to_logprobs(values: mx.array, logits: mx.array) -> mx.array:
    """Turn `values`, which were gathered from `logits`, into float32 log-probabilities."""
    return values.astype(mx.float32) - mx.logsumexp(logits.astype(mx.float32), -1, keepdims=True)


class PromptLogprobs:
    """Collects one request's prompt logprobs over the chunks of its prefill.

    The logits at position p score the prompt's token p + 1.
    """

    def __init__(
        self, params: SamplingParams, prompt_token_ids: list[int], normalize: bool
    ) -> None:
        self._params, self._prompt_token_ids, self._normalize = params, prompt_token_ids, normalize
        self._first_position = params.prompt_logprob_start or 0
        self._top_chunks: list[list[np.ndarray]] = []  # Each holds the arrays of a `Logprobs`.
        self._named_chunks: list[np.ndarray] = []

    def add_chunk(self, position: int, length: int, head: Callable[[np.ndarray], mx.array]) -> None:
        """Score the `length` tokens that a step computed from `position` on.

        `head` takes row numbers, counted from the start of the chunk, and returns the logits of
        those rows. The scores are copied to the host, so this waits for the device.
        """
        end = min(position + length, len(self._prompt_token_ids) - 1)
        for start in range(max(position, self._first_position), end, _MAX_PROMPT_ROWS):
            stop = min(start + _MAX_PROMPT_ROWS, end)
            logits = head(np.arange(start, stop) - position).astype(mx.float32)
            if (num_logprobs := self._params.prompt_logprobs) is not None:
                next_ids = mx.array(self._prompt_token_ids[start + 1 : stop + 1])
                other_ids = _likeliest_ids(logits, num_logprobs)
                logprobs = _gather_logprobs(logits, next_ids, other_ids, self._normalize)
                self._top_chunks.append([np.array(array) for array in logprobs])
            if (named_ids := self._params.prompt_logprob_token_ids) is not None:
                # A negative id is padding, and scores minus infinity.
                offset = self._first_position
                token_ids = mx.array(named_ids[start - offset : stop - offset])
                values = mx.take_along_axis(logits, mx.maximum(token_ids, 0), axis=-1)
                values = _to_logprobs(values, logits) if self._normalize else values
                self._named_chunks.append(np.array(mx.where(token_ids < 0, -mx.inf, values)))

    def has_nans(self) -> bool:
        arrays = (*(array for chunk in self._top_chunks for array in chunk), *self._named_chunks)
        return any(np.isnan(array).any() for array in arrays)

    def top_logprobs(self) -> LogprobsTensors | None:
        """Return the scores that `prompt_logprobs` asked for, or None if there are none."""
        fields = zip(*self._top_chunks, strict=True)
        tensors = [torch.from_numpy(np.concatenate(chunks)) for chunks in fields]
        return LogprobsTensors(*tensors) if tensors else None

    def token_id_logprobs(self) -> torch.Tensor | None:
        """Return the scores of `prompt_logprob_token_ids`, or None if there are none."""
        return torch.from_numpy(np.concatenate(self._named_chunks)) if self._named_chunks else None
