"""A hybrid model saves the state for the next turn in the middle of a step."""

import numpy as np
import pytest
from vllm import SamplingParams

from metal_plugin.kernels import pieces
from metal_plugin.layers import attention
from tests.support.backends import BACKENDS
from tests.support.engine import engine, prompt

# A state of 19 KiB against 256 bytes a token makes blocks of 80 tokens, with hits every 16.
HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2}
OPTIONS = {"block_size": 16, "prefix_match_unit": 16, "max_model_len": 1024}


def turn(running, tokens, max_tokens=2):
    """Check a request against mlx-lm. Return its cached tokens, and the chunks of its prompt."""
    running.steps.clear()
    (output,) = running.check([tokens], max_tokens)
    chunks = [step.total_num_scheduled_tokens for step in running.steps]
    return output.num_cached_tokens, [n for n in chunks if n][: 1 - max_tokens]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_turn_takes_one_pass_across_a_blocks_end_and_otherwise_two(checkpoint, backend):
    with engine(checkpoint("qwen3_5", **HYBRID), backend, **OPTIONS) as running:
        end, tokens = running.core.scheduler.block_size, prompt(0, 400)
        assert end >= 80
        assert turn(running, tokens[: end - 20]) == (0, [end - 32, 12])
        assert turn(running, tokens[: end + 21]) == (end - 32, [53])
        assert turn(running, tokens[: end + 55]) == (end + 16, [32, 7])
        assert turn(running, tokens[: 3 * end + 2]) == (end + 48, [2 * end - 46])
        assert turn(running, tokens[: 3 * end + 9]) == (3 * end, [9])
        # The states that earlier turns saved are still there, for a conversation that branches.
        assert turn(running, tokens[: end + 20] + prompt(1, 5))[0] == end + 16


def test_a_shared_system_prompt_hits_from_its_third_use(checkpoint):
    with engine(checkpoint("qwen3_5", **HYBRID), **OPTIONS) as running:
        end = running.core.scheduler.block_size
        system = prompt(0, end + 20)
        cached = [turn(running, system + prompt(seed, 40))[0] for seed in (1, 2, 3)]
    assert cached[0] == 0 and cached[2] >= end


@pytest.mark.parametrize(
    ("model_type", "backend"),
    [
        ("qwen3_5", "portable"),
        *(pytest.param("qwen3_5", name, marks=pytest.mark.slow) for name in BACKENDS[1:]),
        *(pytest.param(name, "portable", marks=pytest.mark.slow) for name in ("jamba", "mamba2")),
    ],
)
def test_conversations_that_grow_and_branch_at_random_match_mlx_lm(checkpoint, model_type, backend):
    changes, rng = HYBRID if model_type == "qwen3_5" else {}, np.random.default_rng(0)
    options = OPTIONS | {"max_num_batched_tokens": 200, "num_gpu_blocks_override": 30}
    options |= {"max_model_len": 400, "long_prefill_token_threshold": 120}
    with engine(checkpoint(model_type, **changes), backend, **options) as running:
        histories, num_cached = [prompt(0, 30)] * 3, 0
        for index in range(8):
            histories = [
                histories[rng.integers(3)][: rng.choice([250, rng.integers(20, 250)])]
                + prompt(10 * index + other, rng.integers(1, 130))
                for other in range(3)
            ]
            num_cached += sum(output.num_cached_tokens for output in running.check(histories, 2))
    assert num_cached > 500


def test_a_step_that_only_fills_the_caches_skips_the_last_attention(checkpoint, monkeypatch):
    lengths = []

    def counting(pages, queries, *arguments):
        lengths.append(len(queries))
        return pieces.attend_in_pieces(pages, queries, *arguments)

    with engine(checkpoint("llama", num_hidden_layers=3), max_num_batched_tokens=32) as running:
        monkeypatch.setattr(attention, "attend_in_pieces", counting)
        running.check([prompt(0, 40)], max_tokens=1)
        assert lengths == [32, 32, 8, 8, 8]
        lengths.clear()
        running.generate([prompt(1, 40)], SamplingParams(max_tokens=1, prompt_logprobs=0))
        assert lengths == [32, 32, 32, 8, 8, 8]
