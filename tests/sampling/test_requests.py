"""Tests the sampling parameters of vLLM's requests, through the real engine."""

import json
import re
import shutil

import jsonschema
import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from vllm import SamplingParams
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from tests.support import drafts
from tests.support.architectures import config_for
from tests.support.backends import BACKENDS
from tests.support.engine import engine, prompt
from tests.support.server import SMOL

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["S", "M", "L"]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}
OPTIONS = {
    "skip_tokenizer_init": False,
    "max_num_batched_tokens": 32,
    "block_size": 16,
    "max_logprobs": -1,
    "structured_outputs_config": {"disable_any_whitespace": True, "backend": "xgrammar"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint that transformers saved, with random weights and a real tokenizer."""
    source, target = (
        snapshot_download(SMOL, allow_patterns="tokenizer*"),
        tmp_path_factory.mktemp("m"),
    )
    sizes = config_for("llama", vocab_size=49152, num_hidden_layers=2, initializer_range=0.2)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**sizes, eos_token_id=2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(target)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{source}/{name}", target)
    return target


@pytest.fixture(scope="module")
def hf_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="module", params=BACKENDS)
def running(request, folder):
    with engine(folder, request.param, record=False, **OPTIONS) as running:
        yield running


def structured(**constraint):
    return {"structured_outputs": StructuredOutputsParams(**constraint)}


def tokens_of(output):
    return list(output.outputs[0].token_ids)


def test_a_mixed_batch_gives_every_request_its_solo_result(running):
    # The bias makes the model repeat itself, which gives the penalties something to change.
    nudged = {"temperature": 0, "logit_bias": dict.fromkeys(range(50, 58), 20.0)}
    options = [
        nudged,
        nudged | {"presence_penalty": 2},
        nudged | {"frequency_penalty": 0.5},
        nudged | {"repetition_penalty": 1.3},
        {"temperature": 0},
        {"seed": 1, "min_p": 0.2},
        {"seed": 1, "top_p": 0.9, "logprobs": 3},
        {"temperature": 0, "logit_bias": {2: 100}, "min_tokens": 5},
        {"seed": 2, "allowed_token_ids": [7, 8], "logprob_token_ids": [9, 7]},
        {"seed": 3, **structured(json=SCHEMA)},
    ]

    def params():
        return [SamplingParams(max_tokens=20, **option) for option in options]

    def result(output):
        logprobs = output.outputs[0].logprobs or []
        values = [entry.logprob for step in logprobs for entry in step.values()]
        return tokens_of(output), [list(step) for step in logprobs], values

    alone = [running.generate([prompt(0, 9)], solo)[0] for solo in params()]
    together = running.generate([prompt(0, 9)] * len(options), params())
    for one, many in zip(alone, together, strict=True):
        assert result(one)[:2] == result(many)[:2]
        assert result(one)[2] == pytest.approx(result(many)[2], abs=1e-3)
    assert len({tuple(tokens_of(output)) for output in alone}) == len(options)
    assert tokens_of(alone[7]).index(2) == 5
    assert all(set(step) - {8} == {9, 7} for step in alone[8].outputs[0].logprobs)


def test_the_choices_of_n_differ(running):
    (output,) = running.generate([prompt(0, 9)], SamplingParams(n=4, seed=1, max_tokens=5))
    assert len({tuple(choice.token_ids) for choice in output.outputs}) == 4


def test_constrained_replies_are_valid_beside_free_ones(running):
    constraints = [structured(json=SCHEMA) for _ in range(8)] + [
        structured(regex=r"[a-c]{3}-\d\d"),
        structured(choice=["north", "south"]),
        structured(grammar='root ::= "x" ("+x" | "-x")'),
        {},
    ]
    params = [
        SamplingParams(seed=i, max_tokens=40, **kwargs) for i, kwargs in enumerate(constraints)
    ]
    outputs = running.generate([[*prompt(i, 3 + 7 * i), 30] for i in range(len(params))], params)
    *objects, regex, choice, grammar, free = (output.outputs[0] for output in outputs)
    assert {reply.finish_reason for reply in (*objects, regex, choice, grammar)} == {"stop"}
    for reply in objects:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert re.fullmatch(r"[a-c]{3}-\d\d", regex.text)
    assert choice.text in ("north", "south")
    assert grammar.text in ("x+x", "x-x")
    assert len(free.token_ids) == 40


def test_min_tokens_yields_to_a_finished_grammar(running):
    params = SamplingParams(min_tokens=10, **structured(choice=["a"]))
    assert running.generate([prompt(0, 4)], params)[0].outputs[0].text == "a"


def assert_scores(steps, tokens, expected, count):
    assert len(steps) == len(tokens)
    for step, token, row in zip(steps, tokens, expected, strict=True):
        assert set(step) == {token, *row.topk(count).indices.tolist()}
        assert abs(step[token].rank - (row >= row[token]).sum()) <= 2
        for other, entry in step.items():
            assert entry.logprob == pytest.approx(row[other].item(), abs=1e-3)


def test_prompt_logprobs_over_three_chunks_match_transformers_cached_or_not(running, hf_model):
    tokens = prompt(7, 90)
    for _ in range(2):
        params = SamplingParams(temperature=0, max_tokens=3, logprobs=2, prompt_logprobs=3)
        _, output = running.generate([prompt(8, 5), tokens], [SamplingParams(), params])
        new = tokens_of(output)
        expected = hf_model(torch.tensor([tokens + new])).logits[0].log_softmax(-1)
        assert output.prompt_logprobs[0] is None
        assert_scores(output.prompt_logprobs[1:], tokens[1:], expected[:89], 3)
        assert_scores(output.outputs[0].logprobs, new, expected[89:-1], 2)
    assert running.generate([tokens])[0].num_cached_tokens == 80


def test_named_prompt_logprobs_from_a_later_start(running, hf_model):
    tokens, ids = prompt(9, 50), np.arange(58).reshape(29, 2)
    ids[3, 1] = -1
    params = SamplingParams(max_tokens=1, prompt_logprob_token_ids=ids, prompt_logprob_start=20)
    (output,) = running.generate([tokens], params)
    expected = hf_model(torch.tensor([tokens])).logits[0, 20:-1].log_softmax(-1).numpy()
    expected = np.where(ids < 0, -np.inf, np.take_along_axis(expected, ids, -1))
    np.testing.assert_allclose(output.prompt_token_id_logprobs, expected, atol=1e-3)


@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
)
def test_logprobs_modes_and_masked_ids(folder, hf_model, mode):
    expected = hf_model(torch.tensor([prompt(0, 9)])).logits[0, -1]
    best = expected.argmax().item()
    expected[best] = -torch.inf
    if mode.startswith("processed"):
        expected = expected.where(expected >= expected.topk(6).values[-1], -torch.inf) / 0.5
    if mode.endswith("logprobs"):
        expected = expected.log_softmax(-1)
    with engine(folder, logprobs_mode=mode, masked_token_ids=[best]) as running:
        params = SamplingParams(temperature=0.5, top_k=6, logprobs=4, max_tokens=1, seed=0)
        (output,) = running.generate([prompt(0, 9)], params)
    assert_scores(output.outputs[0].logprobs, tokens_of(output), [expected], 4)


def test_beam_search_matches_transformers(running, hf_model):
    tokens = prompt(3, 8)
    params = BeamSearchParams(beam_width=3, max_tokens=4)
    (output,) = running.llm.beam_search([{"prompt_token_ids": tokens}], params)
    expected = hf_model.generate(
        torch.tensor([tokens]), num_beams=3, num_return_sequences=3, max_new_tokens=4
    )
    assert [sequence.tokens for sequence in output.sequences] == expected.tolist()


def test_bad_words(running):
    options = {"temperature": 0, "max_tokens": 6, "logit_bias": {2606: 100}}
    word = running.generate([prompt(0, 4)], SamplingParams(**options))[0].outputs[0].text
    pair = word[: len(word) // 3]
    (output,) = running.generate([prompt(0, 4)], SamplingParams(bad_words=[pair], **options))
    assert [token == 2606 for token in tokens_of(output)] == [True, False] * 3


def test_a_thinking_budget_and_a_replayed_trace(folder):
    reasoning = {"reasoning_start_str": "<|im_start|>", "reasoning_end_str": "<file_sep>"}
    options = OPTIONS | {"reasoning_config": reasoning, "enable_trace_replay": True}
    with engine(folder, **options) as running:
        (end,) = running.llm.get_tokenizer().encode("<file_sep>")
        params = [
            SamplingParams(seed=0, thinking_token_budget=4, max_tokens=8),
            SamplingParams(trace_decode_token_ids=[40, 41, 42]),
        ]
        thinker, replay = running.generate([[30, 1, 31], [30]], params)
    assert [token == end for token in tokens_of(thinker)] == [False] * 3 + [True] + [False] * 4
    assert tokens_of(replay) == [40, 41, 42]


class CountUp(LogitsProcessor):
    """Forces the next token id to be the latest one plus the request's `step`."""

    def __init__(self, vllm_config, req_states):
        self.states, self.steps = req_states, {}

    def add_request(self, req_idx, sampling_params):
        self.steps[req_idx] = (sampling_params.extra_args or {}).get("step")
        return self.steps[req_idx] is not None

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.idx_mapping_np):
            if self.steps[slot]:
                latest = self.states.all_token_ids.gpu[slot, self.states.total_len.gpu[slot] - 1]
                assert latest == ctx.input_ids[row]
                logits[row, latest + self.steps[slot]] = 1e4
        return logits


def test_a_custom_torch_processor(checkpoint):
    with engine(checkpoint("llama"), logits_processors=[CountUp], max_num_seqs=3) as running:
        (plain,) = running.check([[5, 6]])
        steps = [1, None, 3, 5, None]
        params = [
            SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, extra_args={"step": s})
            for s in steps
        ]
        outputs = running.generate([[5, 6]] * 5, params)
    for step, output in zip(steps, outputs, strict=True):
        assert tokens_of(output) == (
            [6 + step * i for i in range(1, 5)] if step else tokens_of(plain)
        )


@pytest.mark.parametrize("backend", BACKENDS)
def test_prompt_embeddings_match_transformers(folder, hf_model, backend):
    embeds = 0.2 * torch.randn(50, 64, generator=torch.Generator().manual_seed(0))
    expected = hf_model.generate(inputs_embeds=embeds[None], max_new_tokens=5)[0].tolist()
    params = SamplingParams(temperature=0, max_tokens=5, repetition_penalty=1.0001)
    with engine(folder, backend, enable_prompt_embeds=True, **OPTIONS) as running:
        (plain,) = running.generate([prompt(0, 9)], params)
        inputs = [{"prompt_token_ids": prompt(0, 9)}, {"prompt_embeds": embeds}]
        for _ in range(2):  # The second pass hits the prefix cache.
            outputs = running.llm.generate(inputs, params, use_tqdm=False)
            assert list(map(tokens_of, outputs)) == [tokens_of(plain), expected]


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5", "llama4"])
def test_embeddings_stand_in_for_their_tokens(checkpoint, name):
    weights = mx.load(str(checkpoint(name) / "model.safetensors"))
    (table,) = (np.array(w) for key, w in weights.items() if key.endswith("embed_tokens.weight"))
    embeds = torch.tensor(table[prompt(0, 40)]) * (8 if name == "gemma3_text" else 1)
    with engine(checkpoint(name), enable_prompt_embeds=True, max_num_batched_tokens=32) as running:
        is_token = [index % 3 == 0 for index in range(40)]
        mixed = {
            "prompt_embeds": embeds * ~torch.tensor(is_token)[:, None],
            "prompt_token_ids": [
                t if keep else 0 for t, keep in zip(prompt(0, 40), is_token, strict=True)
            ],
            "prompt_is_token_ids": is_token,
        }
        inputs = [{"prompt_token_ids": prompt(0, 40)}, {"prompt_embeds": embeds}, mixed]
        params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
        by_token, by_embedding, by_both = running.llm.generate(inputs, params, use_tqdm=False)
    assert tokens_of(by_token) == tokens_of(by_embedding) == tokens_of(by_both)


@pytest.mark.parametrize("name", ["gpt2", "gemma4"])
def test_embeddings_are_refused_where_they_cannot_stand_in(checkpoint, name):
    with pytest.raises(ValueError, match="--enable-prompt-embeds for this model"):
        engine(checkpoint(name), enable_prompt_embeds=True).__enter__()


@pytest.mark.parametrize("asynchronous", [True, False])
def test_drafts_keep_to_a_grammar(folder, running, asynchronous):
    def generate(running):
        constraints = [
            {"structured_outputs": StructuredOutputsParams(json=SCHEMA)},
            {"structured_outputs": StructuredOutputsParams(regex="[a-f]{9}-[0-9]{9}")},
            {"allowed_token_ids": [100, 101], "min_tokens": 5},
        ]
        params = [SamplingParams(max_tokens=40, seed=1, **settings) for settings in constraints]
        outputs = running.generate([[5 + row] for row in range(3)], params)
        return [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]

    expected = generate(running)
    options = OPTIONS | drafts.options("ngram") | {"async_scheduling": asynchronous}
    with engine(folder, running.worker.backend, record=False, **options) as speculating:
        for accepted in (1, drafts.DRAFTS):
            with drafts.eager(
                speculating, drafts.oracle(expected, lambda _, n=accepted: n)
            ) as made:
                assert generate(speculating) == expected
            assert {tokens[0] for tokens, _ in made} == ({5, 6, 7} if asynchronous else {7})
