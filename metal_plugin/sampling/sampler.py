"""The sampler, which turns logits into tokens and log-probabilities in the same order as vLLM's."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput

from metal_plugin.sampling.custom import CustomProcessors
from metal_plugin.sampling.draw import draw
from metal_plugin.sampling.filters import DrawParams, apply_filters
from metal_plugin.sampling.logprobs import Logprobs, PromptLogprobs, compute_logprobs
from metal_plugin.sampling.processors import LogitsProcessor, build_processors, token_mask
from metal_plugin.sampling.thinking import ThinkingBudget

# A row whose logits have no finite maximum reports one of these in place of its token: the first if
# the model gave such logits, and the second if the request's own processors left them so.
MODEL_NOT_FINITE, NO_TOKEN_LEFT = -1, -2


@dataclass(slots=True)
class SamplingState:
    """Everything that the sampler needs to draw one request's next token."""

    req_id: str
    params: SamplingParams
    token_ids: list[int]  # The prompt and the output. The caller owns this list and extends it.
    prompt_len: int
    draw_params: DrawParams
    processors: list[LogitsProcessor]  # These run before the user's custom processors.
    final_processors: list[LogitsProcessor]  # These run after them, and so overrule them.
    prompt_logprobs: PromptLogprobs | None

    def with_drafts(self, drafts: mx.array) -> list["SamplingState"]:
        """Return one state for each of the 1 + len(drafts) rows that verify the draft tokens.

        The first is this state. State i is a copy whose processors have seen the first i drafts.
        """
        if not self.processors and not self.final_processors:
            return [self] * (1 + drafts.size)
        states = [self]
        for index in range(drafts.size):
            state = copy.copy(states[-1])
            state.processors = list(map(copy.copy, state.processors))
            state.final_processors = list(map(copy.copy, state.final_processors))
            for processor in (*state.processors, *state.final_processors):
                processor.observe(drafts[index])
            states.append(state)
        return states


class SamplerOutput(NamedTuple):
    """The result of sampling one step. Its arrays may not have been evaluated yet."""

    sampled_token_ids: mx.array  # [rows]. These are valid ids, and feed the next step.
    reported_token_ids: mx.array  # The same, but negative where the logits were not finite.
    logprob_rows: list[int]  # The rows whose requests asked for logprobs, in ascending order.
    logprobs: Logprobs | None  # It has one row for each of `logprob_rows`, or is None without any.

    @classmethod
    def empty(cls) -> "SamplerOutput":
        return cls(mx.zeros(0, mx.int32), mx.zeros(0, mx.int32), [], None)


class Sampler:
    """Samples a token for each row of logits, with the parameters of that row's request."""

    def __init__(self, config: VllmConfig) -> None:
        model_config = config.model_config
        self._vocab_size = model_config.get_vocab_size()
        self._reasoning_config = config.reasoning_config
        seed = model_config.seed
        self._rng = np.random.default_rng(None if seed is None else seed % 2**64)
        self._normalize = model_config.logprobs_mode.endswith("logprobs")
        self._reports_processed = model_config.logprobs_mode.startswith("processed")
        self._num_bitmasks_per_req = 1 + config.num_speculative_tokens
        self._is_masked: mx.array | None = None
        if model_config.masked_token_ids:
            self._is_masked = token_mask(model_config.masked_token_ids, self._vocab_size)
        self.custom = CustomProcessors(config)

    def add_request(
        self, req_id: str, params: SamplingParams, tokens: list[int], prompt_len: int
    ) -> SamplingState:
        """Return the state of a new request, or of one that resumes after a preemption.

        `tokens` holds the prompt and any output so far. The state keeps that list and not a copy.
        """
        self.custom.add_request(req_id, params, tokens, prompt_len)
        prompt_logprobs = None
        wants_prompt_logprobs = (
            params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
        )
        # A request that already has output was given its prompt logprobs before it was preempted.
        if wants_prompt_logprobs and len(tokens) == prompt_len:
            prompt_logprobs = PromptLogprobs(params, tokens[:], self._normalize)
        final_processors: list[LogitsProcessor] = []
        if (budget := params.thinking_token_budget) is not None:
            final_processors.append(ThinkingBudget(budget, self._reasoning_config, tokens))
        return SamplingState(
            req_id=req_id,
            params=params,
            token_ids=tokens,
            prompt_len=prompt_len,
            draw_params=DrawParams.of(params, self._rng),
            processors=build_processors(params, tokens, prompt_len, self._vocab_size),
            final_processors=final_processors,
            prompt_logprobs=prompt_logprobs,
        )

    def remove_request(self, req_id: str) -> None:
        self.custom.remove_request(req_id)

    def needs_history(self, rows: Sequence[SamplingState]) -> bool:
        """Return whether `sample` will read these requests' `token_ids` for a custom processor.

        If so, the caller must first append every token that is still on the device.
        """
        req_ids = self.custom.active_req_ids
        return bool(req_ids) and any(state.req_id in req_ids for state in rows)

    def sample(
        self,
        logits: mx.array,
        rows: Sequence[SamplingState],
        positions: Sequence[int],
        grammar: GrammarOutput | None,
    ) -> SamplerOutput:
        """Sample a token from each row of [rows, vocab_size] logits, and update the row's state.

        `positions` says where in its sequence each new token goes. A request with draft tokens
        has several rows, which must be adjacent and in the order of their positions.
        """
        if not rows:
            return SamplerOutput.empty()
        if logits.shape[-1] > self._vocab_size:  # The output head can be padded.
            logits = logits[:, : self._vocab_size]
        model_logits = logits
        if self._is_masked is not None:
            logits = mx.where(self._is_masked, -mx.inf, logits)
        if grammar:
            logits = _apply_grammar_bitmask(logits, rows, grammar, self._num_bitmasks_per_req)
        raw_logits = logits

        output_lens = [pos - state.prompt_len for state, pos in zip(rows, positions, strict=True)]
        logits = _apply_processors(logits, [state.processors for state in rows], output_lens)
        if self.needs_history(rows):
            logits = self.custom.apply(logits, [(state.req_id, state.token_ids) for state in rows])
        logits = _apply_processors(logits, [state.final_processors for state in rows], output_lens)
        sampled_ids = draw(logits, [state.draw_params for state in rows], positions)

        # A request that replays a trace takes its tokens from the trace, whatever was drawn.
        for row, state in enumerate(rows):
            if output_lens[row] < len(state.params.trace_decode_token_ids or ()):
                sampled_ids[row] = state.params.trace_decode_token_ids[output_lens[row]]
        for row, state in enumerate(rows):
            for processor in (*state.processors, *state.final_processors):
                processor.observe(sampled_ids[row])
        reported_ids = sampled_ids
        if logits is not model_logits:
            reported_ids = mx.where(_has_finite_max(logits), reported_ids, NO_TOKEN_LEFT)
        reported_ids = mx.where(_has_finite_max(model_logits), reported_ids, MODEL_NOT_FINITE)

        logprob_rows = [
            row for row, state in enumerate(rows) if state.params.num_logprobs is not None
        ]
        if not logprob_rows:
            return SamplerOutput(sampled_ids, reported_ids, [], None)
        indices = mx.array(logprob_rows)
        if self._reports_processed:
            logits = apply_filters(logits[indices], [rows[row].draw_params for row in logprob_rows])
        else:
            logits = raw_logits[indices].astype(mx.float32)
        row_params = [rows[row].params for row in logprob_rows]
        logprobs = compute_logprobs(logits, sampled_ids[indices], row_params, self._normalize)
        return SamplerOutput(sampled_ids, reported_ids, logprob_rows, logprobs)


def _has_finite_max(logits: mx.array) -> mx.array:
    """Return a boolean for each row. MLX's maximum is NaN if any of the row's values is."""
    return mx.abs(logits.max(axis=-1)) < mx.inf


def _apply_processors(
    logits: mx.array, processors: Sequence[Sequence[LogitsProcessor]], output_lens: Sequence[int]
) -> mx.array:
    """Run each row's processors in turn. If no row has any, `logits` is returned as it is."""
    processed: dict[int, mx.array] = {}
    for row, row_processors in enumerate(processors):
        for processor in row_processors:
            row_logits = processed[row] if row in processed else logits[row].astype(mx.float32)
            processed[row] = processor.apply(row_logits, output_lens[row])
    if not processed:
        return logits
    return _replace_rows(logits, list(processed), mx.stack(list(processed.values())))


def _apply_grammar_bitmask(
    logits: mx.array, rows: Sequence[SamplingState], grammar: GrammarOutput, num_per_req: int
) -> mx.array:
    """Mask the tokens that the grammars of structured outputs forbid.

    Each constrained request has `num_per_req` adjacent bitmasks, which its rows of logits take in
    order. A bitmask allows token t if bit t % 32 of its word t // 32 is set.
    """
    req_ids = grammar.structured_output_request_ids
    bitmask_indices = {req_id: count(num_per_req * index) for index, req_id in enumerate(req_ids)}
    constrained = [row for row, state in enumerate(rows) if state.req_id in bitmask_indices]
    if not constrained:
        return logits
    indices = [next(bitmask_indices[rows[row].req_id]) for row in constrained]
    bitmasks = grammar.grammar_bitmask[indices].view(np.uint8)
    allowed: np.ndarray = np.unpackbits(
        bitmasks, axis=-1, count=logits.shape[-1], bitorder="little"
    ).view(bool)
    masked = mx.where(mx.array(allowed), logits[mx.array(constrained)], -mx.inf)
    return _replace_rows(logits, constrained, masked)


def _replace_rows(logits: mx.array, rows: list[int], new_logits: mx.array) -> mx.array:
    """Return a copy of `logits` in which the ascending `rows` hold `new_logits`, in its dtype."""
    if len(rows) == logits.shape[0]:
        return new_logits
    # Item assignment changes an array object in place, so it must not be the caller's object.
    result = mx.array(logits.astype(new_logits.dtype))
    result[mx.array(rows)] = new_logits
    return result
