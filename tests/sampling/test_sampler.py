"""Compares our processed logits with vLLM's CPU sampler, over several steps of random requests."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.v1.worker.cpu import logits_processors
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.states import CPURequestState

from metal_plugin.sampling.sampler import Sampler

VOCAB, ROWS, CPU = 12, 6, torch.device("cpu")
CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(
        get_vocab_size=lambda: VOCAB,
        seed=0,
        logprobs_mode="processed_logits",
        masked_token_ids=None,
        max_model_len=64,
        logits_processors=None,
    ),
    num_speculative_tokens=0,
    scheduler_config=SimpleNamespace(max_num_seqs=ROWS),
    reasoning_config=SimpleNamespace(
        reasoning_start_token_ids=[1],
        natural_reasoning_end_token_ids=[2, 3],
        reasoning_end_token_ids=[4, 2, 3],
    ),
)


def bias_op(logits, slots, positions, *tables):
    """Replaces vLLM's one compiled sampling operation, which a build with no device code lacks."""
    for row, slot in enumerate(slots.tolist()):
        allowed, ids, biased, bias_ids, bias, min_len, stops, _, stop_ids = (
            table[slot] for table in tables[:9]
        )
        if allowed:
            logits[row, ~torch.isin(torch.arange(VOCAB), ids[:allowed])] = -torch.inf
        logits[row, bias_ids[:biased]] += bias[:biased]
        if positions[row] + 1 < min_len:
            logits[row, stop_ids[:stops]] = -torch.inf


def random_params(rng):
    options = {
        "temperature": float(rng.choice([0, 0.5, 2])),
        "top_k": int(rng.integers(1, 9)),
        "top_p": float(rng.uniform(0.2, 1)),
        "min_p": float(rng.uniform(0, 0.2)),
        "presence_penalty": float(rng.uniform(-2, 2)),
        "frequency_penalty": float(rng.uniform(-2, 2)),
        "repetition_penalty": float(rng.uniform(0.5, 2)),
        "logit_bias": {int(token): float(rng.normal()) for token in rng.integers(VOCAB, size=3)},
        "allowed_token_ids": rng.permutation(VOCAB)[:9].tolist(),
        "min_tokens": int(rng.integers(8)),
        "thinking_token_budget": int(rng.integers(4)),
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.4}
    params = SamplingParams(logprobs=-1, stop_token_ids=[0, 5], **chosen)
    if rng.random() < 0.5:
        params._bad_words_token_ids = [
            rng.integers(VOCAB, size=n).tolist() for n in (1, 2, 2, 2, 3)
        ]
    return params


@pytest.mark.parametrize("seed", range(15))
@torch.compiler.set_stance("force_eager")
def test_processed_logits_match_vllm(monkeypatch, seed):
    monkeypatch.setattr(logits_processors.ops, "apply_logit_bias_cpu", bias_op)
    rng = np.random.default_rng(seed)
    states = CPURequestState(ROWS, 64, 64, VOCAB, CPU)
    sampler, reference = Sampler(CONFIG), CPUSampler(CONFIG, ROWS, VOCAB, CPU, states)
    rows = []
    for name in map(str, range(ROWS)):
        # Some requests have output already, as after a preemption.
        params, tokens = random_params(rng), rng.integers(VOCAB, size=rng.integers(5, 9)).tolist()
        rows.append(sampler.add_request(name, params, tokens, 5))
        states.add_request(name, 5, tokens, 0, 32)
        reference.add_request(states.req_id_to_index[name], params)
    slots = np.array([states.req_id_to_index[row.req_id] for row in rows])
    index = torch.tensor(slots)

    for _ in range(12):
        logits = rng.standard_normal((ROWS, VOCAB), np.float32)
        lengths = np.array([len(row.token_ids) for row in rows])
        last, zeros = (
            torch.tensor([row.token_ids[-1] for row in rows]),
            torch.zeros(ROWS, dtype=int),
        )
        expected = reference.apply_sampling_params(
            torch.tensor(logits),
            index,
            index,
            slots,
            torch.tensor(lengths - 1),
            last,
            zeros,
            lengths,
        ).numpy()
        sampled = sampler.sample(mx.array(logits), rows, lengths.tolist(), None)
        ids, values = np.array(sampled.logprobs.ids), np.array(sampled.logprobs.values)
        # Beside a forced token the others have no chance, and vLLM's top-p drops them at any p.
        for scores in (values, expected):
            scores[scores < scores.max(-1, keepdims=True) - 1e6] = -np.inf
        np.testing.assert_allclose(
            values, np.take_along_axis(expected, ids, -1), atol=1e-5, rtol=1e-5
        )
        assert (np.sort(ids[:, 1:]) == np.arange(VOCAB)).all()
        assert np.isfinite(values[:, 0]).all()
        for row, slot, token in zip(rows, slots, sampled.sampled_token_ids.tolist(), strict=True):
            states.all_token_ids[slot, len(row.token_ids)] = token
            states.total_len[slot] += 1
            row.token_ids.append(token)
