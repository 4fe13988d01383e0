"""Every field of --speculative-config is honoured or refused by name."""

from dataclasses import fields

import pytest
from vllm import EngineArgs
from vllm.config import SpeculativeConfig

from metal_plugin.features.spec_decode.config import REFUSED_FIELDS
from tests.support import drafts
from tests.support.engine import DEFAULTS

HONOURED = """
    method model subfolder revision code_revision num_speculative_tokens draft_sample_method
    prompt_lookup_min prompt_lookup_max
"""
# vLLM applies these, works them out, or accepts them only beside an option that we refuse.
LEFT_TO_VLLM = """
    num_speculative_tokens_per_batch_size max_model_len enforce_eager custom_method
    target_model_config target_parallel_config draft_model_config draft_parallel_config
    tensor_parallel_size draft_tensor_parallel_size draft_decode_context_parallel_size
    draft_enable_eplb resolved_draft_num_redundant_experts parallel_drafting
    synthetic_acceptance_rates synthetic_acceptance_length
"""


def configure(checkpoint, **more):
    options = DEFAULTS | drafts.options("ngram", **more)
    return EngineArgs(str(checkpoint("llama")), **options).create_engine_config()


def test_every_field_is_accounted_for_once():
    accounted = [*HONOURED.split(), *LEFT_TO_VLLM.split(), *REFUSED_FIELDS]
    assert sorted(accounted) == sorted(field.name for field in fields(SpeculativeConfig))


def test_a_request_may_have_15_drafts(checkpoint):
    assert configure(checkpoint, num_speculative_tokens=15).num_speculative_tokens == 15


@pytest.mark.parametrize("name", ["fly_entropy_top_k", "suffix_decoding_max_tree_depth"])
def test_a_field_of_another_method_is_refused_by_name(checkpoint, name):
    with pytest.raises(ValueError, match=name):
        configure(checkpoint, **{name: 2})
