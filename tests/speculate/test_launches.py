"""Packing and sampling take as many operations for many streams and drafts as for few."""

import mlx.core as mx
import numpy as np
import pytest
from vllm import SamplingParams

from metal_plugin.sampling.sampler import Sampler
from metal_plugin.step import RequestState
from metal_plugin.worker.packing import pack_step
from tests.sampling.test_sampler import CONFIG, VOCAB
from tests.support.dry import count_launches


def launches(settings, draft_counts):
    sampler, drafts = Sampler(CONFIG), {}
    for stream, count in enumerate(draft_counts):
        tokens = [1, 2, 3]
        sampling = sampler.add_request(str(stream), SamplingParams(**settings), tokens, 2)
        request = RequestState(str(stream), tokens, 2, 2, [np.zeros(1)], sampling, None, None)
        drafts[request] = mx.array([4] * count)
    step = pack_step(dict.fromkeys(drafts, 1), drafts, None, has_new=False)
    logits = mx.array(np.zeros((step.batch.num_tokens, VOCAB), np.float32))
    sampled = sampler.sample(logits, step.sampling_states, step.sampled_positions, None)
    return count_launches(step.batch.input_ids, sampled.reported_token_ids)


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {}, {"top_p": 0.95}, {"top_k": 5, "top_p": 0.8, "min_p": 0.1}]
)
def test_operations_do_not_grow_with_streams_or_drafts(settings):
    fewest = launches(settings, [1])
    assert fewest.total() > 3
    assert launches(settings, [15]) == launches(settings, [7, 7, 3, 15, 1]) == fewest
