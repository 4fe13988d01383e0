"""A field that a vLLM upgrade adds to a request fails here, until it is honoured or refused."""

import dataclasses

import pytest
from vllm.sampling_params import BeamSearchParams, SamplingParams
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput

from metal_plugin.platform.requests import ENGINE, REFUSED, SAMPLED

# For each record that reaches the worker: the fields that it reads, and those that only matter to
# a feature which is refused at start-up, or to vLLM itself.
FIELDS = {
    NewRequestData: (
        "req_id prompt_token_ids prefill_token_ids sampling_params block_ids num_computed_tokens "
        "prompt_embeds prompt_is_token_ids mm_features pooling_params lora_request",
        "replay_start",
    ),
    CachedRequestData: (
        "req_ids new_block_ids",
        "num_computed_tokens new_token_ids num_output_tokens",
    ),
    SchedulerOutput: (
        "scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens total_num_scheduled_tokens "
        "finished_req_ids preempted_req_ids kv_cache_block_copies scheduled_spec_decode_tokens "
        "scheduled_encoder_inputs free_encoder_mm_hashes encoder_input_updates "
        "pending_structured_output_tokens",
        "num_spec_tokens_to_schedule skip_drafts "
        "encoder_cache_events encoder_cache_epoch iteration_details new_block_ids_to_zero "
        "has_structured_output_requests has_structured_output_spec_decode "
        "kv_connector_metadata has_sync_kv_loads "
        "has_pending_kv_transfers kv_connector_block_state aux_output_connector_metadata "
        "ec_connector_metadata",
    ),
}


def test_every_sampling_parameter_is_honoured_or_refused():
    public = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert sorted(REFUSED) == ["routed_experts_prompt_start", "watermarking"]
    assert SAMPLED | ENGINE | set(REFUSED) == public


def test_beam_search_adds_nothing_for_the_worker():
    front_end = {"beam_width", "length_penalty"}
    assert set(BeamSearchParams.__struct_fields__) <= SAMPLED | ENGINE | set(REFUSED) | front_end


@pytest.mark.parametrize("record", FIELDS, ids=lambda record: record.__name__)
def test_the_records_of_a_step_are_accounted_for(record):
    assert {field.name for field in dataclasses.fields(record)} == set(
        " ".join(FIELDS[record]).split()
    )
