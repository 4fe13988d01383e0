"""The records that the model runner shares with the features: a request, and a packed step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from vllm.multimodal.inputs import MultiModalKwargsItem

from metal_plugin.input_batch import InputBatch
from metal_plugin.sampling.sampler import SamplingState


@dataclass(slots=True, eq=False)
class RequestState:
    """The worker's copy of one running request. A preempted request comes back as a new one.

    vLLM's class of this name is a table of all the requests.
    """

    req_id: str
    token_ids: list[int]  # The prompt and the output. The latest token may still be on the device.
    prefill_len: int  # The request samples once this many tokens are computed.
    num_computed_tokens: int  # This counts the steps in flight, and no draft that was rejected.
    block_tables: list[np.ndarray]  # Block ids, for each KV cache group.
    sampling: SamplingState
    prompt_embeds: mx.array | None  # [prompt_len, hidden_size]
    is_embed: np.ndarray | None  # [prompt_len], true where an embedding replaces the token


DraftTokens = dict[RequestState, mx.array]
# A step with drafts has at most this many rows. Beyond that, it is bound by arithmetic and not by
# memory bandwidth, so a rejected draft is no longer cheap.
MAX_ROWS = 48
LONG_CONTEXT = 32768  # `StepTimes` gives the time of attention over this many tokens.


class Step(NamedTuple):
    """The scheduled requests, packed into a batch, and what to sample for them."""

    scheduled_req_ids: list[str]  # In the scheduler's order, which is not that of the spans.
    batch: InputBatch
    requests: list[RequestState]  # The request of each of the batch's spans.
    draft_token_ids: DraftTokens  # These are the last rows of their request's span.
    # The first row of logits of each request that samples. Each of its drafts adds another.
    first_logits_row: dict[RequestState, int]
    sampling_states: list[SamplingState]  # One for each row of logits.
    sampled_positions: list[int]  # The position of the token that each row of logits gives.


class StepTimes(NamedTuple):
    """What a step of the model takes, as a multiple of a step of one row at a short context."""

    by_rows: dict[int, float]  # The time at a short context, for some numbers of rows from 1 up.
    # What a span adds for each `LONG_CONTEXT` tokens of its context, for some lengths from 1 up.
    by_query_len: dict[int, float]
    is_timed: bool = False  # Whether these were measured on this machine, or are estimates.


class EncoderInputs(NamedTuple):
    """What the scheduler asks of the multimodal encoder and its cache in one step."""

    scheduled: Mapping[str, Sequence[int]]  # For each request, the indices of items to encode.
    # For each request, the items whose data the scheduler releases (None) or gives back.
    updates: Mapping[str, Mapping[int, MultiModalKwargsItem | None]]
    free_mm_hashes: Sequence[str]  # The encoder outputs that no request needs any more.
