"""From logits to tokens and their log-probabilities, in vLLM's order."""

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
from metal_plugin.sampling.filters import DrawParams, shape_logits
from metal_plugin.sampling.logprobs import Logprobs, PromptLogprobs, score_sampled
from metal_plugin.sampling.processors import LogitsProcessor, processors_for
from metal_plugin.sampling.thinking import ThinkingBudget


@dataclass(slots=True)
class SamplingState:
    """One request's sampling state."""

    request_id: str
    params: SamplingParams
    tokens: list[int]  # the request's own list
    prompt_len: int
    draw_params: DrawParams
    processors: list[LogitsProcessor]
    final_processors: list[LogitsProcessor]  # which overrule users' processors
    prompt_logprobs: PromptLogprobs | None

    def with_drafts(self, drafts: mx.array) -> list["SamplingState"]:
        """Itself, and then what it would be had it sampled each draft in turn."""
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
    sampled_token_ids: mx.array  # [rows]
    logprob_rows: list[int]
    logprobs: Logprobs | None


class Sampler:
    def __init__(self, config: VllmConfig) -> None:
        model = config.model_config
        self._vocabulary, self._reasoning = model.get_vocab_size(), config.reasoning_config
        self._rng = np.random.default_rng(None if model.seed is None else model.seed % 2**64)
        self._normalize = model.logprobs_mode.endswith("logprobs")
        self._scores_processed = model.logprobs_mode.startswith("processed")
        self._masks_each = 1 + config.num_speculative_tokens  # that a grammar has for a request
        self._masked = None
        if model.masked_token_ids:
            self._masked = mx.array(np.isin(np.arange(self._vocabulary), model.masked_token_ids))
        self.custom = CustomProcessors(config)

    def add_request(
        self, request_id: str, params: SamplingParams, tokens: list[int], prompt_len: int
    ) -> SamplingState:
        """For a new request, or a resumed one whose `tokens` include its output so far."""
        self.custom.add(request_id, params, tokens, prompt_len)
        budget, scorer = params.thinking_token_budget, None
        scored = params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
        if scored and len(tokens) == prompt_len:
            scorer = PromptLogprobs(params, tokens[:], self._normalize)
        return SamplingState(
            request_id,
            params,
            tokens,
            prompt_len,
            DrawParams.of(params, self._rng),
            processors_for(params, tokens, prompt_len, self._vocabulary),
            [] if budget is None else [ThinkingBudget(budget, self._reasoning, tokens)],
            scorer,
        )

    def remove_request(self, request_id: str) -> None:
        self.custom.remove(request_id)

    def needs_history(self, rows: Sequence[SamplingState]) -> bool:
        """Whether `sample` will read these requests' `tokens`, which must then be complete."""
        wanted = self.custom.wanted_by
        return bool(wanted) and any(own.request_id in wanted for own in rows)

    def sample(
        self,
        logits: mx.array,
        rows: Sequence[SamplingState],
        positions: Sequence[int],
        grammar: GrammarOutput | None,
    ) -> SamplerOutput:
        """`positions` are those of the new tokens. A request's rows are neighbours, in order."""
        if not rows:
            return SamplerOutput(mx.zeros(0, mx.int32), [], None)
        if logits.shape[-1] > self._vocabulary:  # A head can be padded.
            logits = logits[:, : self._vocabulary]
        if self._masked is not None:
            logits = mx.where(self._masked, -mx.inf, logits)
        if grammar:
            logits = _apply_grammar(logits, rows, grammar, self._masks_each)
        raw = logits

        outputs = [position - own.prompt_len for own, position in zip(rows, positions, strict=True)]
        logits = _process(logits, [own.processors for own in rows], outputs)
        if self.needs_history(rows):
            logits = self.custom.apply(logits, [(own.request_id, own.tokens) for own in rows])
        logits = _process(logits, [own.final_processors for own in rows], outputs)
        tokens = draw(logits, [own.draw_params for own in rows], positions)

        for row, own in enumerate(rows):
            if outputs[row] < len(own.params.trace_decode_token_ids or ()):
                tokens[row] = own.params.trace_decode_token_ids[outputs[row]]
        for row, own in enumerate(rows):
            for processor in (*own.processors, *own.final_processors):
                processor.observe(tokens[row])

        scored = [row for row, own in enumerate(rows) if own.params.num_logprobs is not None]
        if not scored:
            return SamplerOutput(tokens, [], None)
        index = mx.array(scored)
        if self._scores_processed:
            basis = shape_logits(logits[index], [rows[row].draw_params for row in scored])
        else:
            basis = raw[index].astype(mx.float32)
        params = [rows[row].params for row in scored]
        return SamplerOutput(
            tokens, scored, score_sampled(basis, tokens[index], params, self._normalize)
        )


def _process(
    logits: mx.array, processors: Sequence[Sequence[LogitsProcessor]], num_outputs: Sequence[int]
) -> mx.array:
    changed: dict[int, mx.array] = {}
    for row, own in enumerate(processors):
        for processor in own:
            before = changed[row] if row in changed else logits[row].astype(mx.float32)
            changed[row] = processor.apply(before, num_outputs[row])
    return (
        _with_rows(logits, list(changed), mx.stack(list(changed.values()))) if changed else logits
    )


def _apply_grammar(
    logits: mx.array, rows: Sequence[SamplingState], grammar: GrammarOutput, masks_each: int
) -> mx.array:
    """Token t is allowed if bit t % 32 of word t // 32 is set."""
    ids = grammar.structured_output_request_ids
    masks = {request_id: count(masks_each * index) for index, request_id in enumerate(ids)}
    bound = [row for row, own in enumerate(rows) if own.request_id in masks]
    if not bound:
        return logits
    words = grammar.grammar_bitmask[[next(masks[rows[row].request_id]) for row in bound]]
    allowed = np.unpackbits(
        words.view(np.uint8), axis=-1, count=logits.shape[-1], bitorder="little"
    )
    masked = mx.where(mx.array(allowed.view(bool)), logits[mx.array(bound)], -mx.inf)
    return _with_rows(logits, bound, masked)


def _with_rows(logits: mx.array, rows: list[int], new: mx.array) -> mx.array:
    if len(rows) == logits.shape[0]:
        return new
    result = mx.array(logits.astype(new.dtype))  # its own array, since assignment rebinds it
    result[mx.array(rows)] = new
    return result
